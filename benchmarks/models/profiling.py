"""Where a step's time goes, on the GPU and in Python."""

from __future__ import annotations

import cProfile
import pstats
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.models.timing import Step, seconds_of


class Kernels(NamedTuple):
    """By the kernel's name: its milliseconds and its launches in a mean step."""

    ms: Counter[str]
    launches: Counter[str]


def kernels_of(step: Step, batches: Sequence[Any], device: str) -> Kernels:
    """What the GPU runs. On the CPU these are torch's operators, each with those that it calls."""
    activity, kind = (
        (ProfilerActivity.CUDA, DeviceType.CUDA) if device == "cuda" else (ProfilerActivity.CPU, DeviceType.CPU)
    )
    with profile(activities=[activity]) as recorded:
        for batch in batches:
            seconds_of(step, batch)
    kernels = Kernels(Counter(), Counter())
    # The raw events, since torch takes many seconds to make its own objects of them.
    for event in recorded.profiler.kineto_results.events():
        if event.device_type() == kind and not event.is_user_annotation():
            kernels.ms[event.name()] += event.duration_ns() / 1e6 / len(batches)
            kernels.launches[event.name()] += 1 / len(batches)
    return kernels


def print_kernels(kernels: Kernels, lines: int) -> None:
    print("        µs  launches  kernel")
    for name, ms in kernels.ms.most_common(lines):
        short = name.replace("void ", "").replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"  {1e3 * ms:8.0f} {kernels.launches[name]:9.0f}  {short[:110]}")


def print_host(step: Step, batches: Sequence[Any], lines: int) -> None:
    """Python's own time in each function. The backward pass runs on this thread, so that it is seen."""
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as profiler:
        for batch in batches:
            step(batch)
    entries = pstats.Stats(profiler).stats.items()
    print("        µs     calls  function")
    for (file, line, name), (_, calls, own, *_) in sorted(entries, key=lambda entry: -entry[1][2])[:lines]:
        place = f" ({Path(file).name}:{line})" if line else ""
        print(f"  {1e6 * own / len(batches):8.0f} {calls / len(batches):9.0f}  {name[:70]}{place}")
