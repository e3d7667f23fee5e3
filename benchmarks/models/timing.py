"""Times several functions in turn, round after round, so that all meet the same machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Step = Callable[[Any], object]


def seconds_of(step: Step, batch: Any) -> float:
    """The time until the device has finished too."""
    start = time.perf_counter()
    step(batch)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter() - start


def take_turns(steps: Mapping[str, Step], batches: Sequence[Any], fewest: int, seconds: float) -> dict[str, np.ndarray]:
    """Each step's times on the same batches, taken in a cycle: at least `fewest`, and for at least `seconds` in all.

    In its turn a step runs a few times, since the first call refills the caches that its rival emptied.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    order, generator, end = list(steps), np.random.default_rng(0), time.perf_counter() + seconds
    in_a_row = min(max(fewest // 6, 1), 8)
    while (done := len(times[order[0]])) < fewest or time.perf_counter() < end:
        generator.shuffle(order)
        for name in order:
            times[name] += [seconds_of(steps[name], batches[i % len(batches)]) for i in range(done, done + in_a_row)]
    return {name: np.array(each) for name, each in times.items()}
