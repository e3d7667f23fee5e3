"""Decides whether outputs that differ, although every node is right, do so only by unavoidable rounding.

How much may be allowed is fixed here or measured on the reference alone. It never comes from the module, because a
wrong module differs from its own variants too.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from onnx_mps.tools.parity.comparison import NOISE, Difference, Measure, compare, is_float
from onnx_mps.tools.parity.reference import Reference, ReferenceFailure
from onnx_mps.tools.parity.tolerances import NodeComparison

# We may be this many times as far from onnxruntime as it is from itself.
_MARGIN = 4
_NUDGES = 8  # at most; a length that depends on a rounding changes only in some of them
# An output that rounding moves by this share of its norm is chaotic.
_CHAOTIC = 0.25
# A long float32 sum is off by several last bits. Half precision sums in float32, and loses only its own last bit.
_SUM_BITS = 8


def fixed_allowance(difference: Difference, steps: Sequence[NodeComparison]) -> str | None:
    """The reason why a difference is rounding on any model whose nodes all agree, or None."""
    if difference.flaw is None and difference.largest <= NOISE:
        return f"is off by no more than {difference.largest:.1e}, which is rounding around zero"
    first = next((step for step in steps if not step.inherited.within(step.standard.tolerance)), None)
    # Everything before that node is within the tolerance, so only a value on a boundary can have crossed it.
    is_boundary = (
        first.standard.jumps if first else any(step.standard.jumps and step.inherited.flipped for step in steps)
    )
    if difference.is_one_step and is_boundary:
        return f"is one step off in {difference.flipped:.2%} of its elements, which lie on a rounding boundary"
    return None


def measured_allowances(
    reference: Reference,
    feeds: Mapping[str, Any],
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    measure: Measure,
    dtype: torch.dtype,
) -> dict[str, str]:
    """For each of our outputs that onnxruntime's own rounding explains, a sentence with the figures."""
    found: dict[str, str] = {}
    for cause, run in _variants(reference, feeds, dtype):
        unexplained = [name for name in ours if name not in found]
        if not unexplained:
            break
        with contextlib.suppress(ReferenceFailure):
            for name, variant in run(unexplained).items():
                if figures := _explained(ours[name], variant, theirs[name], measure):
                    found[name] = f"{figures} when {cause}"
    return found


def _variants(
    reference: Reference, feeds: Mapping[str, Any], dtype: torch.dtype
) -> Iterator[tuple[str, Callable[[list[str]], dict[str, Any]]]]:
    """Runs of onnxruntime that differ from the reference only by rounding."""
    yield "its optimisations are on", partial(reference.run, feeds=feeds, optimized=True)
    amount = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else _SUM_BITS)

    def run_nudged(seed: int, names: list[str]) -> dict[str, Any]:
        nudge = partial(_nudged, amount=amount, rng=np.random.default_rng(seed))
        return reference.with_floats_changed(nudge).run(names, {name: nudge(x) for name, x in feeds.items()})

    for seed in range(_NUDGES):
        yield f"its weights and inputs move by {amount:.0e}", partial(run_nudged, seed)


def _nudged(value: Any, amount: float, rng: np.random.Generator) -> Any:
    """Round numbers are left alone: they are exponents, scales of sizes, indices and masks."""
    if not (isinstance(value, np.ndarray) and is_float(value) and value.dtype.kind != "c"):
        return value
    wide = value if value.dtype == np.float64 else value.astype(np.float32)
    with np.errstate(all="ignore"):
        may_move = wide % (1 / 256) > 0
        if value.ndim == 1 and (value[:1] == 1).all():  # as a Resize's scales are, which may shrink by 1 / 300
            may_move &= ~np.isclose(1 / wide, np.round(1 / wide), 1e-6, 0)
        moved = wide + wide * wide.dtype.type(amount) * rng.integers(-1, 2, value.shape, np.int8)
        return np.where(may_move, moved, wide).astype(value.dtype)


def _explained(ours: Any, variant: Any, theirs: Any, measure: Measure) -> str | None:
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray) and ours.shape != theirs.shape:
        spreads = [abs(size - expected) for size, expected in zip(variant.shape, theirs.shape)]
        gaps = [abs(size - expected) for size, expected in zip(ours.shape, theirs.shape)]
        if ours.ndim != theirs.ndim or any(gap > _MARGIN * spread for gap, spread in zip(gaps, spreads)):
            return None
        return (
            f"has shape {list(ours.shape)}, and onnxruntime's goes from {list(theirs.shape)} to {list(variant.shape)}"
        )
    mine, spread = compare(ours, theirs, measure), compare(variant, theirs, measure)
    if mine.flaw and mine.flipped and mine.flipped <= _MARGIN * spread.flipped:
        return f"differs in {mine.flipped:.2%} of its elements, and onnxruntime from itself in {spread.flipped:.2%}"
    if mine.flaw is None and mine.error <= _MARGIN * spread.error and math.isfinite(mine.error):
        how = f"({spread.flaw})" if spread.flaw else f"by {spread.error:.1e}"
        return f"differs by {mine.error:.1e}, and onnxruntime from itself {how}"
    if mine.flaw is None and spread.flaw is None and isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
        # Where rounding changes the whole output, which element is worst, and by how much, is chance.
        size, gap, own_gap = (float(np.linalg.norm(x.astype(float))) for x in (theirs, ours - theirs, variant - theirs))
        if 0 < _CHAOTIC * size <= own_gap < math.inf and gap <= _MARGIN * own_gap:
            return f"differs by {gap / size:.0%} of its norm, and onnxruntime from itself by {own_gap / size:.0%}"
    return None
