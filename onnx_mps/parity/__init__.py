"""Holds a module against onnxruntime's CPU provider, and finds the node where they part."""

from onnx_mps.parity.check import check_parity
from onnx_mps.parity.report import Divergence, ParityReport

__all__ = ["Divergence", "ParityReport", "check_parity"]
