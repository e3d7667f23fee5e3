"""What one launch costs the host: a generated shader's, beside torch's own operators."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.models.timing import Row, take_turns
from onnx_mps.mps.kernels.generated.chain import Chain, Slot, Step
from onnx_mps.mps.kernels.generated.pointwise import fuse_pointwise
from onnx_mps.mps.kernels.lighten_mask import lighten_mask
from onnx_mps.nn.code import Code
from onnx_mps.nn.replay.recorder import Recorder

CALLS = 200


def measure_launches(device: str, seconds: float) -> Iterator[Row]:
    x, y = torch.randn(2, 8, 64, device=device)
    added = Step(torch.add, (Slot(0), Slot(1)), {}, "a + b", {"a": Slot(0), "b": Slot(1)})
    rectified = Step(torch.relu, (Slot(2),), {}, "larger(x, 0.0f)", {"x": Slot(2)})
    calls = {
        "torch.add": partial(torch.add, x, y),
        "torch.layer_norm": partial(torch.layer_norm, x, (64,), y[0], y[1]),
        "a generated shader": partial(fuse_pointwise(Chain(2, [added, rectified])), x, y),
        "a MetalKernel": partial(lighten_mask, x, False),
    }
    # In a replay, a launch of either kind is one allocation and one native call.
    with torch.no_grad():
        calls["a generated shader"]()
        with Recorder([x, y], []) as recorder:
            result = calls["a generated shader"]()
    if graph := recorder.finish(result):  # there is none on the CPU
        calls["a shader in a replay"] = partial(Code(graph).function, None, x, y)

    def repeat(name: str) -> None:
        call = calls[name]
        for _ in range(CALLS):
            call()

    with torch.no_grad():
        for name, times in take_turns({name: partial(repeat, name) for name in calls}, seconds).items():
            yield {"task": "launch", "contender": name, "us": 1e3 * times["ms"] / CALLS} | times
