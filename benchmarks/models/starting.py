"""The time to a first result: `load`, and the first call, which compiles and probes the shaders."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F

from benchmarks.kernels import mac_path
from benchmarks.models.contenders import CONVERTERS
from benchmarks.models.timing import Row, Step, seconds_of

_LOADS = 3


def measure_start(path: Path, arrays: list[np.ndarray], contender: str, device: str) -> Iterator[Row]:
    """For a process that has compiled no shader yet."""
    load, session = partial(CONVERTERS[contender], path), partial(onnxruntime.InferenceSession, path)
    ours, theirs = map(statistics.median, zip(*[(_from_rest(load), _from_rest(session)) for _ in range(_LOADS)]))
    module, inputs = load().to(device), [torch.from_numpy(x).to(device) for x in arrays]
    with torch.no_grad():
        # The GPU's own libraries start at their first use, whichever model that is.
        square = torch.ones(8, 8, 8, 8, device=device)
        F.linear(F.conv2d(square, square, padding=4), torch.ones(9, 9, device=device), torch.ones(9, device=device))
        first_call = seconds_of(partial(module, *inputs))
    times = {"load_s": ours, "session_s": theirs, "first_call_s": first_call}
    yield {"task": "start", "contender": contender, "shaders": len(mac_path.compiled)} | times


def _from_rest(step: Step) -> float:
    """Without the garbage that the step before left."""
    gc.collect()
    return seconds_of(step)
