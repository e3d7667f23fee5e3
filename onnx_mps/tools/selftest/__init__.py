"""Check every Metal kernel and a sweep of operators on a device against the CPU."""

from onnx_mps.tools.selftest.report import Check, SelftestReport
from onnx_mps.tools.selftest.runner import run_selftest

__all__ = ["Check", "SelftestReport", "run_selftest"]
