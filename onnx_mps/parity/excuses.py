"""When outputs differ although every node is right: is it rounding that no runtime could avoid?"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from onnx_mps.errors import ExecutionError
from onnx_mps.module import OnnxModule
from onnx_mps.parity import tolerances
from onnx_mps.parity.comparison import compare
from onnx_mps.parity.reference import Reference, ReferenceFailure
from onnx_mps.parity.report import ParityReport

# onnxruntime must differ from itself by at least this share of our difference.
_CHAOS_SHARE = 0.25
# onnxruntime's distance from float64 must explain at least this share of it.
_ROUNDING_SHARE = 0.75
# What a long float32 sum may be off by. Beyond it a node may hold a small fault, which float64 would share.
_PURE_ROUNDING = 2e-5


def excuse(module: OnnxModule, reference: Reference, report: ParityReport, theirs: Mapping[str, Any]) -> str | None:
    failed = {output.name: output for output in report.outputs if not output.ok}
    if any(output.flaw for output in failed.values()):
        return None
    if all(output.largest <= tolerances.NOISE for output in failed.values()):
        return "The outputs differ only by rounding around zero."
    if reference.drawn:
        return None

    def explained(others: Mapping[str, Any], share: float) -> float:
        """How far `others` are from the reference, or 0 if that is too little."""
        spreads = {name: compare(others[name], theirs[name]).error for name in failed}
        return max(spreads.values()) * all(spreads[name] >= share * output.error for name, output in failed.items())

    try:
        if spread := explained(reference.session(failed, optimized=True).run(report.inputs), _CHAOS_SHARE):
            return f"The model amplifies rounding: onnxruntime differs from itself, optimised, by {spread:.1e}."
        if any(step.own.error > _PURE_ROUNDING for step in report.steps):
            return None
        exact = dict(zip(module.output_names, copy.deepcopy(module).cpu().double().run_numpy(report.inputs)))
    except (ExecutionError, ReferenceFailure):
        return None
    spread = explained(exact, _ROUNDING_SHARE)
    return f"The model amplifies rounding: onnxruntime is {spread:.1e} from the result in float64." if spread else None
