"""When outputs differ although every node is right: is it rounding that no runtime could avoid?"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto

from onnx_mps.errors import ExecutionError
from onnx_mps.lowering.program import ANCHORS
from onnx_mps.nn.module import OnnxModule
from onnx_mps.tools.parity import tolerances
from onnx_mps.tools.parity.comparison import compare
from onnx_mps.tools.parity.reference import Reference, ReferenceFailure
from onnx_mps.tools.parity.report import ParityReport

# A runtime must differ from itself by at least this share of our difference.
_CHAOS_SHARE = 0.25
# onnxruntime's distance from float64 must explain at least this share of it.
_ROUNDING_SHARE = 0.75
# What a long float32 sum may be off by. Beyond it a node may hold a small fault, which our own variants would share.
_PURE_ROUNDING = 2e-5


def excuse(module: OnnxModule, reference: Reference, report: ParityReport, theirs: Mapping[str, Any]) -> str | None:
    failed = {output.name: output for output in report.outputs if not output.ok}
    if any(output.flaw for output in failed.values()):
        return None
    if all(output.largest <= tolerances.NOISE for output in failed.values()):
        return "The outputs differ only by rounding around zero."
    if reference.drawn:
        return None

    def explained(first: Mapping[str, Any], second: Mapping[str, Any], share: float) -> float:
        """How far two runs are apart, or 0 if that is too little."""
        spreads = {name: compare(first[name], second[name]).error for name in failed}
        return max(spreads.values()) * all(spreads[name] >= share * output.error for name, output in failed.items())

    def run(variant: OnnxModule) -> dict[str, Any]:
        return dict(zip(module.output_names, variant.run_numpy(report.inputs)))

    last_bit = torch.finfo(module.get_buffer(ANCHORS[TensorProto.FLOAT]).dtype).eps
    floats = [step for step in report.steps if step.tolerance < tolerances.QUANTIZED]
    with contextlib.suppress(ExecutionError, ReferenceFailure):
        if spread := explained(reference.session(failed, optimized=True).run(report.inputs), theirs, _CHAOS_SHARE):
            return f"The model amplifies rounding: onnxruntime differs from itself, optimised, by {spread:.1e}."
        if any(step.own.error > max(_PURE_ROUNDING, 2 * last_bit) for step in floats):
            return None
        if spread := explained(run(_nudged(module, last_bit)), run(module), _CHAOS_SHARE):
            return f"The model amplifies rounding: the last bit of its weights moves its outputs by {spread:.1e}."
        if spread := explained(run(copy.deepcopy(module).cpu().double()), theirs, _ROUNDING_SHARE):
            return f"The model amplifies rounding: onnxruntime is {spread:.1e} from the result in float64."
    return None


def _nudged(module: OnnxModule, amount: float) -> OnnxModule:
    nudged, generator = copy.deepcopy(module), torch.Generator().manual_seed(0)
    for weight in nudged.parameters():
        steps = torch.randint(-1, 2, weight.shape, generator=generator, device="cpu")
        weight.data *= (1 + amount * steps).to(weight)
    return nudged
