"""Where a step's time goes, on the GPU and in Python."""

from __future__ import annotations

import cProfile
import pstats
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.models.timing import Step, seconds_of

_CALLS, _LINES = 10, 18


def print_profile(title: str, step: Step, *, on_host: bool, calls: int = _CALLS) -> None:
    print(f"\n== {title}: µs and calls in one step")
    if torch.cuda.is_initialized():
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            seconds_of(step)
        kernels = [event for event in recorded.key_averages() if event.self_device_time_total]
        for event in sorted(kernels, key=lambda event: -event.self_device_time_total)[:_LINES]:
            print(f"GPU  {event.self_device_time_total:9.0f} {event.count:6}  {event.key[:100]}")
    if on_host:
        with cProfile.Profile() as profiler:
            for _ in range(calls):
                step()
        entries = pstats.Stats(profiler).stats.items()  # type: ignore[attr-defined]
        for (file, _, name), (count, _, own, *_) in sorted(entries, key=lambda entry: -entry[1][2])[: 2 * _LINES]:
            print(f"host {1e6 * own / calls:9.0f} {count // calls:6}  {Path(file).name} {name[:80]}")
