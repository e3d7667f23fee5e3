"""The selftest, from Python."""

from onnx_mps.tools.selftest import Check, SelftestReport, run_selftest

__all__ = ["Check", "SelftestReport", "run_selftest"]
