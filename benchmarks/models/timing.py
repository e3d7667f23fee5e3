"""Times several functions in turn, round after round, so that all meet the same machine."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Row = dict[str, Any]
Step = Callable[[], object]


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def take_turns(steps: Mapping[str, Step], seconds: float, in_a_row: int = 4, fewest: int = 12) -> dict[str, Row]:
    """The median and quartiles of each step's time in ms, after at least `seconds` and `fewest` calls of each."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    order, generator, end = list(steps), np.random.default_rng(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[order[0]]) < fewest:
        generator.shuffle(order)
        for name in order:
            # The first call refills the caches that the previous contender emptied.
            times[name] += [seconds_of(steps[name]) for _ in range(1 + in_a_row)][1:]
    return {name: _summary(each) for name, each in times.items()}


def _summary(times: list[float]) -> Row:
    low, median, high = (1e3 * seconds for seconds in statistics.quantiles(times, method="inclusive"))
    return {"ms": median, "quartiles": [low, high], "calls": len(times)}
