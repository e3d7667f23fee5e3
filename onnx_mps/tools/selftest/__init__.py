"""Check every Metal kernel, a sweep of operators and a few whole models on a device against the CPU."""

from onnx_mps.tools.selftest.report import Check, SelftestReport
from onnx_mps.tools.selftest.runner import run_selftest

__all__ = ["Check", "SelftestReport", "run_selftest"]
