"""Times several functions in turn, round after round, so that all meet the same machine."""

from __future__ import annotations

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
    """Each step's median time in ms, after at least `seconds` and `fewest` calls of each.

    Under "over" are the quartiles of its time over each other step's. A ratio is taken within a round, since a shared
    host changes its speed from one second to the next.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    order, generator, end = list(steps), np.random.default_rng(0), time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[order[0]]) < fewest:
        generator.shuffle(order)
        for name in order:
            # The first call refills the caches that the previous contender emptied.
            times[name] += [seconds_of(steps[name]) for _ in range(1 + in_a_row)][1:]
    rounds = {name: np.median(np.reshape(each, (-1, in_a_row)), axis=1) for name, each in times.items()}
    return {
        name: {
            "ms": 1e3 * float(np.median(times[name])),
            "over": {other: np.quantile(rounds[name] / rounds[other], [0.25, 0.5, 0.75]).tolist() for other in steps},
        }
        for name in steps
    }
