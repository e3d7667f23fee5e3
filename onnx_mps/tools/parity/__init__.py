"""Compares a module with onnxruntime's CPU provider, and finds the node where their results part."""

from onnx_mps.tools.parity.check import check_parity
from onnx_mps.tools.parity.report import Divergence, ParityReport

__all__ = ["Divergence", "ParityReport", "check_parity"]
