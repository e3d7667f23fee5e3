"""`run_selftest`, which does from Python what `onnx-mps selftest` does."""

from onnx_mps.tools.selftest import Check, SelftestReport, run_selftest

__all__ = ["Check", "SelftestReport", "run_selftest"]
