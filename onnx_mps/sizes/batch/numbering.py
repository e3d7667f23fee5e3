"""Indices that count the samples, in a file that was exported for several.

`x[torch.arange(2), last]` is stored with the constant `[0, 1]`, or after flattening with `[0, length]`. That differs
between the samples, yet it only tells each to stay in its own rows. So it is continued for as many as there are.
"""

from __future__ import annotations

import torch
from onnx import TensorProto

from onnx_mps.ir import Node, Value
from onnx_mps.sizes.batch.builder import HAS_RANGE, BatchBuilder
from onnx_mps.sizes.batch.copies import stand_in
from onnx_mps.sizes.batch.layout import BatchLayout
from onnx_mps.sizes.batch.plan import BatchPlan


def counts_samples(plan: BatchPlan, node: Node, position: int, layout: BatchLayout, rank: int) -> bool:
    """Whether an input holds indices that count the samples. If so, the plan notes the node that reads them."""
    value, is_part = node.inputs[position], node.kind in ("Add", "Concat")
    reader = _only_reader(node.output) if is_part else node
    if (
        value is None
        or reader is None
        or layout.axis is None
        or reader.input(1) is not (node.output if is_part else value)
    ):
        return False
    if plan.opset < HAS_RANGE or value.dtype != TensorProto.INT64 or reader in plan.numbered:
        return False
    numbers = stand_in(plan, value) if plan.dependence.is_measure(value) else None
    if numbers is None or numbers.shape[layout.axis - rank] != plan.size:
        return False
    samples = numbers.movedim(layout.axis - rank, 0)
    steps = _steps(plan, reader, node, position, numbers.shape[-1])
    if steps is None:
        return False
    # Each sample's indices are the first one's, moved on to its own rows.
    within_first = bool((((samples[0] >= 0) & (samples[0] < steps)) | (steps == 0)).all())
    if counts := within_first and all(torch.equal(row, samples[0] + n * steps) for n, row in enumerate(samples)):
        plan.numbered.add(reader)
    return counts


def _only_reader(value: Value) -> Node | None:
    """The one node that reads a value, apart from those that only take its shape."""
    readers = [user for user in value.users if not (isinstance(user, Node) and user.kind == "Shape")]
    return readers[0] if len(readers) == 1 and isinstance(readers[0], Node) else None


def _steps(plan: BatchPlan, reader: Node, node: Node, position: int, width: int) -> torch.Tensor | None:
    """How far the indices must move from one sample to the next."""
    data = reader.present_inputs[0]
    shape, layout = plan.example.shape(data), plan.layouts.get(data, BatchLayout(0))
    if not shape or layout.axis is None or layout.outer != 1 or not isinstance(extent := shape[layout.axis], int):
        return None
    if reader.kind == "Gather":
        is_indexed = reader.attributes.get("axis", 0) % len(shape) == layout.axis and node.kind != "Concat"
        return torch.tensor(extent // plan.size) if is_indexed else None
    if reader.kind not in ("GatherND", "ScatterND") or reader.attributes.get("batch_dims") or node.kind == "Add":
        return None
    # The batch's column must be among these, which for a part means that they are the first columns.
    if node is not reader and (position or node.attributes.get("axis") not in (-1, (node.output.rank or 0) - 1)):
        return None
    return (torch.arange(width) == layout.axis) * (extent // plan.size) if layout.axis < width else None


def continued(new: BatchBuilder, position: int, axis_from_end: int) -> None:
    value, shape, _ = new.operand(position)
    axis = len(shape) + axis_from_end
    first, second = (new.add("Gather", value, new.vector([number]), axis=axis) for number in (0, 1))
    steps = new.add("Mul", new.sample_numbers(len(shape), axis), new.add("Sub", second, first))
    new.set_input(position, new.add("Add", first, steps))
