"""Tells whether a value that does not depend on the inputs is the same for all samples, or only counts them.

A class token that is expanded to two samples is, and a table with two rows is not. The value is computed with random
numbers in the place of the weights, so the answer holds however they are trained, and none of them is read.

The dynamo exporter stores such a token already expanded, as a weight with a row for each sample. Only its values show
that, so this is the one case in which a small weight is read. The samples then take its rows in turn, which stays the
file's result if training moves the rows apart.
"""

from __future__ import annotations

import math
from typing import cast

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.analysis.binding import run_on_host
from onnx_mps.analysis.kinds import FLOATS, MOVING
from onnx_mps.ir import Node, Value
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.sizes import static_size
from onnx_mps.sizes.batch.builder import HAS_RANGE, BatchBuilder
from onnx_mps.sizes.batch.layout import BatchLayout
from onnx_mps.sizes.batch.plan import BatchPlan

_MOST_ELEMENTS = 1 << 24
_MOST_READ = 1 << 20
_MOST_NODES = 300


def same_for_all_samples(
    plan: BatchPlan, value: Value, layout: BatchLayout, rank: int, as_stored: bool = False
) -> bool:
    """Whether a value without a batch has equal parts for each of the file's samples.

    `layout` counts the axes of the value as broadcast to `rank`. With `as_stored`, weights are read.
    """
    assert layout.axis is not None
    node, from_end = value.producer, layout.axis - rank
    if node and node.kind in ("ConstantOfShape", "Expand"):
        source = plan.shape(node.present_inputs[0]) if node.kind == "Expand" else ()
        if source is not None and (len(source) < -from_end or source[from_end] == 1):
            return True
    tensor = _stand_in(plan, value, as_stored)
    if tensor is None or not isinstance(layout.outer, int):
        return False
    samples = tensor.reshape(math.prod(tensor.shape[:from_end]) * layout.outer, plan.size, -1)
    if not tensor.is_floating_point():
        return bool((samples == samples[:, :1]).all())
    # A product may round each of its rows in its own way.
    tolerance, scale = 0 if value.data else 1e-5, float(samples.nan_to_num(0, 0, 0).abs().median())
    return torch.allclose(samples.float(), samples[:, :1].float(), tolerance, tolerance * scale, equal_nan=True)


def _stand_in(plan: BatchPlan, value: Value, as_stored: bool = False) -> Tensor | None:
    """The value in the example, with random weights and inputs. None if that is too much work, or no proof."""
    generator = torch.Generator().manual_seed(0)
    known: dict[Value | None, Tensor | None] = {None: None}
    drawn: set[Value] = set()
    pending = [value]
    while pending:
        current = pending[-1]
        node, twin = current.producer, plan.example.value(current)
        if not (size := static_size(twin.shape)) or len(known) > _MOST_NODES or current in plan.layouts:
            return None
        if twin.data and (twin.is_constant or (as_stored and size <= _MOST_READ)):
            known[pending.pop()] = twin.data.read()
        elif node is None and twin.dtype in TORCH_TYPES:
            drawn.add(current)
            known[pending.pop()] = _random(cast(tuple[int, ...], twin.shape), TORCH_TYPES[twin.dtype], generator)
        elif node is None or size > _MOST_ELEMENTS or node.subgraphs or (node.operator and node.operator.random):
            return None
        elif missing := [each for each in node.present_inputs if each not in known]:
            pending += missing
        else:
            if not drawn.isdisjoint(node.inputs):
                # Truth values and positions are often equal by chance.
                is_same = node.kind in MOVING or (node.kind == "Cast" and node.input_types[0] == current.dtype)
                if current.dtype not in FLOATS and not is_same:
                    return None
                drawn.update(node.outputs)
            try:
                known.update(zip(node.outputs, run_on_host(node, [known[each] for each in node.inputs])))
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
                return None
            pending.pop()
    return known[value]


def _random(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Random numbers that stand in for a weight.

    A big table varies along its rows only, which takes no memory. Small floats saturate no activation.
    """
    varying = shape if math.prod(shape) <= _MOST_ELEMENTS // 16 else (shape[0], *[1] * (len(shape) - 1))
    if dtype.is_floating_point:
        return (0.1 * torch.randn(varying, generator=generator, device="cpu")).to(dtype).expand(shape)
    return (
        torch.randperm(math.prod(varying), generator=generator, device="cpu").reshape(varying).to(dtype).expand(shape)
    )


def counts_samples(plan: BatchPlan, node: Node, position: int, layout: BatchLayout, rank: int) -> bool:
    """Whether an input holds indices that count the samples. If so, the plan notes the node that reads them.

    `x[torch.arange(2), last]` is stored with the constant `[0, 1]`, or after flattening with `[0, length]`. That
    differs between samples, yet it only tells each to stay in its own rows. So it is continued for as many as
    there are.
    """
    value, is_part = node.inputs[position], node.kind in ("Add", "Concat")
    reader = node.output.only_reader if is_part else node
    indices = node.output if is_part else value
    if value is None or reader is None or layout.axis is None or reader.input(1) is not indices:
        return False
    if plan.opset < HAS_RANGE or value.dtype != TensorProto.INT64 or reader in plan.numbered:
        return False
    numbers = _stand_in(plan, value) if plan.dependence.is_measure(value) else None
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


def _steps(plan: BatchPlan, reader: Node, node: Node, position: int, width: int) -> Tensor | None:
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
