"""What `inspect` says about the sizes that a model takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from onnx_mps.nn.calling import Port
from onnx_mps.sizes.rules import BakedSize, SizeRules
from onnx_mps.tools.reports import Grid, Line


def sizes_as_dict(rules: SizeRules, inputs: Sequence[Port]) -> dict[str, Any]:
    batch = rules.batch
    return {
        "batch_axes": {inputs[position].name: axis for position, axis in batch.axes.items()} if batch else {},
        "sample_by_sample": batch.obstacle if batch and batch.apart is None else None,
        "baked": [each._asdict() | {"input": inputs[each.input].name} for each in rules.baked],
    }


def _sizes(baked: BakedSize) -> str:
    return f"{baked.size} ± multiples of {baked.period}" if baked.period else str(baked.size)


def describe_sizes(rules: SizeRules, inputs: Sequence[Port]) -> Iterator[Line | Grid]:
    if batch := rules.batch:
        opening = f"Exported for a batch of {batch.size}, and takes any"
        if not batch.obstacle:
            yield Line(f"{opening} in one pass.", "green")
        elif batch.apart is None:
            yield Line(f"{opening}, but runs sample by sample, because {batch.obstacle}.", "yellow")
        else:
            names = " or ".join(repr(inputs[position].name) for position in batch.apart)
            yield Line(f"{opening} in one pass. Given one {names} for each sample, it runs them in turn.", "green")
    if rules.baked:
        rows = [(inputs[each.input].name, str(each.axis), _sizes(each), each.node) for each in rules.baked]
        yield Grid(("input", "axis", "must be", "baked into"), rows)
