"""Translates one node: as a layer, as Python ints, or as a call of its operator's function."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from onnx_mps.analysis import symbols
from onnx_mps.analysis.binding import bind
from onnx_mps.analysis.kinds import GROWING, SIZE_KEEPING
from onnx_mps.analysis.placement import METADATA, Location, host_only_reason
from onnx_mps.analysis.support import converted_module, needs_reference
from onnx_mps.importer.converters import CONVERTED
from onnx_mps.ir import INTERNAL, Node, Value
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.operators import Form, Operator, find
from onnx_mps.ir.schemas import find_schema, node_proto
from onnx_mps.ir.sizes import constant_contents
from onnx_mps.lowering import program
from onnx_mps.lowering.builder import DEVICE, HOST, INT_KEYS, SHAPE_WORK, STACK, WIDE, GraphBuilder, side_for
from onnx_mps.ops import runtime

_NUMBER_TYPES = {*CONVERTIBLE_FLOATS, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.INT32}
_SCALAR_METADATA = {
    "Size": runtime.element_count,
    "SequenceLength": runtime.length,
    "OptionalHasElement": runtime.is_present,
}


def translate_node(builder: GraphBuilder, node: Node) -> None:
    placement = builder.shared.placement
    if node.kind in METADATA:
        _metadata(builder, node)
    elif results := symbols.evaluate(node, builder.contents) or _sizes_at_unknown_rank(builder, node):
        for value, contents in zip(node.outputs, results):
            builder.shared.contents[value] = contents
            # Made now, so that a long chain needs no deep recursion later. Sizes are made when read.
            for item in contents.flat:
                if isinstance(item, Symbol) and item.operation is not operator.getitem:
                    builder.item(item)
            _note_symbols(builder, value, contents)
    elif needs_reference(node):
        _reference(builder, node)
    elif node.kind == "onnx_mps.Recurrent" and node in builder.shared.tree.calls:
        _recurrent_layer(builder, node)
    elif node in builder.shared.tree.calls:
        path, operand = builder.shared.tree.calls[node]
        side = HOST if host_only_reason(node) else DEVICE
        argument = builder.tensor(node.present_inputs[operand], side)
        builder.hold(node.output, side, _call_module(builder, node, path, [argument], side))
    elif (module := converted_module(node)) is not None:
        _converted(builder, node, module)
    elif found := node.operator:
        device_side = WIDE if node in builder.shared.precision.wide else DEVICE
        for side, runs_there in ((HOST, placement.on_host), (device_side, placement.on_device)):
            if runs_there(node):
                arguments, keywords = _bind(builder, node, found, side)
                _call(builder, node, found, arguments, keywords, side)


def _note_symbols(builder: GraphBuilder, value: Value, contents: np.ndarray) -> None:
    """Tell outlining which inferred size each computed int is, so that a block can read it from a tensor instead."""
    inferred = value.facts.contents
    for item, symbol in zip(contents.flat, inferred.flat) if inferred is not None else ():
        is_computed = isinstance(item, Symbol) and item.operation not in (None, operator.getitem)
        if is_computed and isinstance(symbol, Symbol):
            meta = builder.item(item).meta
            meta[INT_KEYS] = (*meta.get(INT_KEYS, ()), symbol)


def _call_module(builder: GraphBuilder, node: Node, path: str, arguments: list[Any], side: str) -> fx.Node:
    meta = {
        program.PATH: path,
        program.READS: tuple(argument.meta.get(program.VALUE, "") if argument else "" for argument in arguments),
        program.GIVES: tuple(value.name for value in node.outputs),
    }
    return builder.emit("call_module", path, arguments, **meta, **_place(node, side), **builder.work_of(node))


def _recurrent_layer(builder: GraphBuilder, node: Node) -> None:
    """Call the layer as torch does: with an LSTM's two states as a pair, in the arguments and in the results."""
    x, *states = (builder.tensor(value, DEVICE) for value in node.inputs[:3] if value)
    call = _call_module(builder, node, builder.shared.tree.calls[node][0], [x, *states], DEVICE)
    call.args = (call.args[0], call.args[1:]) if len(states) == 2 else call.args
    used = [position for position, value in enumerate(node.outputs) if value.users]
    call.meta |= {program.GIVES: tuple(node.outputs[at].name for at in used), program.USED: tuple(used)}
    last = builder.part(call, 1)
    finals = [builder.part(last, 0), builder.part(last, 1)] if len(node.outputs) == 3 else [last]
    for value, result in zip(node.outputs, [builder.part(call, 0), *finals]):
        builder.hold(value, DEVICE, result)


def _place(node: Node, side: str) -> dict[str, str]:
    if side != HOST:
        return {program.PLACE: DEVICE}
    return {program.PLACE: HOST, program.REASON: host_only_reason(node) or "shape arithmetic"}


def _bind(builder: GraphBuilder, node: Node, found: Operator, side: str) -> tuple[list[Any], dict[str, Any]]:
    inputs = _arguments(builder, node, node.input_forms, side)
    return bind(
        node, found, inputs, lambda name: builder.context(name, side), lambda data: builder.constant(data, HOST)
    )


def _call(
    builder: GraphBuilder, node: Node, found: Operator, arguments: list[Any], keywords: dict[str, Any], side: str
) -> None:
    meta: dict[str, Any] = {**_place(node, side), program.OPERATOR: (found.domain, found.name, found.since)}
    if side == WIDE and node.kind not in SIZE_KEEPING and node.kind not in GROWING:
        meta[program.NO_AUTOCAST] = True
    result = builder.emit("call_function", found.function, arguments, keywords, **meta, **builder.work_of(node))
    for index, value in enumerate(node.outputs):
        if value.users:
            builder.hold(
                value,
                side_for(value, side) if side == WIDE else side,
                result if found.outputs == 1 else builder.part(result, index),
            )


def _metadata(builder: GraphBuilder, node: Node) -> None:
    source, contents = node.input(0), builder.shared.contents
    subject = source and builder.anywhere(source)
    start, end = node.attributes.get("start"), node.attributes.get("end")
    if node.op != "Shape":
        contents[node.output] = symbols.objects(
            Symbol(None, builder.call(_SCALAR_METADATA[node.op], subject, **SHAPE_WORK))
        )
    elif source is None or source.rank is None:
        whole = builder.shared.whole_shapes[node.output] = builder.call(
            runtime.sizes, subject, start, end, **SHAPE_WORK
        )
        builder.hold(node.output, HOST, builder.call(runtime.size_tensor, whole, **SHAPE_WORK))
    else:
        shape = builder.once((subject, "shape"), lambda: builder.call(getattr, subject, "shape", **SHAPE_WORK))
        sizes = builder.once(
            (subject, "sizes"), lambda: [Symbol(operator.getitem, shape, i) for i in range(source.rank or 0)]
        )
        contents[node.output] = symbols.objects(sizes[start:end])


def _sizes_at_unknown_rank(builder: GraphBuilder, node: Node) -> list[np.ndarray] | None:
    """The sizes that a Gather picks from a shape of unknown length, as Python ints. None for any other node."""
    if node.kind != "Gather" or (sizes := builder.shared.whole_shapes.get(node.present_inputs[0])) is None:
        return None
    axes = constant_contents(node.present_inputs[1])
    if axes is None:
        return None
    return [symbols.objects([Symbol(operator.getitem, sizes, axis) for axis in axes.flat], axes.shape)]


def _converted(builder: GraphBuilder, node: Node, module: torch.nn.Module) -> None:
    side = HOST if host_only_reason(node) else DEVICE
    path = f"{CONVERTED}.{len(builder.shared.tree.converted)}"
    builder.shared.tree.converted.append(module)
    arguments = [value and builder.tensor(value, side) for value in node.inputs]
    result = _call_module(builder, node, path, arguments, side)
    result.meta[STACK] = ()  # the root holds the module
    for index, value in enumerate(node.outputs):
        builder.hold(value, side, result if len(node.outputs) == 1 else builder.part(result, index))


def _reference(builder: GraphBuilder, node: Node) -> None:
    schema, found = find_schema(node.domain, node.op, node.opset), find(INTERNAL, "Reference", 1)
    assert schema and found
    keywords = {
        "node": builder.constant(node_proto(node, schema).SerializeToString(), HOST),
        "version": node.opset,
        "input_types": node.input_types,
        "output_types": [value.dtype for value in node.outputs],
    }
    _call(builder, node, found, [value and builder.tensor(value, HOST) for value in node.inputs], keywords, HOST)


def _arguments(builder: GraphBuilder, node: Node, wanted: list[Form], side: str) -> list[Any]:
    as_numbers = _numbers(builder, node, wanted)
    arguments: list[Any] = []
    for index, (value, form) in enumerate(zip(node.inputs, wanted)):
        if value is None:
            arguments.append(None)
        elif form is Form.LIST:
            arguments.append(builder.items(value))
        elif form is Form.NUMBER or (index in as_numbers and (value.is_constant or value in builder.shared.contents)):
            arguments.append(builder.number(value))
        elif index in as_numbers and side != HOST:
            place = builder.device(), builder.dtype(value.dtype, side_for(value, side))
            arguments.append(builder.call(runtime.host_operand, builder.tensor(value, HOST), *place))
        elif form is Form.PACKED and side == DEVICE and value.data and value.data.read_packed and not value.is_constant:
            arguments.append(builder.packed(value))
        else:
            arguments.append(builder.tensor(value, HOST if form is Form.HOST_TENSOR else side))
    return arguments


def _numbers(builder: GraphBuilder, node: Node, wanted: list[Form]) -> set[int]:
    """The positions of the scalars that can enter as Python numbers, which saves a launch or a buffer."""
    operands = [index for index, form in enumerate(wanted) if form is Form.OPERAND and node.inputs[index]]
    optional = [index for index, form in enumerate(wanted) if form is Form.TENSOR_OR_NUMBER and node.inputs[index]]
    scalars = {index for index in operands + optional if _is_host_scalar(builder, node.inputs[index])}
    if operands and scalars.issuperset(operands):
        scalars.remove(operands[0])
    # A scalar of rank 1 or more adds to the result's rank, unless broadcasting hides that.
    others = [value.rank or 0 for index, value in enumerate(node.inputs) if value and index not in scalars]
    broadcast_rank = 0 if node.op.startswith("Gather") else max(others, default=0)
    return {index for index in scalars if (value := node.inputs[index]) and (value.rank or 0) <= broadcast_rank}


def _is_host_scalar(builder: GraphBuilder, value: Value | None) -> bool:
    if value is None or value.dtype not in _NUMBER_TYPES:
        return False
    if value.data is not None:
        # A mask constant stays a buffer, where `.half()` can keep it finite.
        if not value.is_constant or value.data.size != 1:
            return False
        number = abs(value.data.array.item())
        return (
            value.dtype not in CONVERTIBLE_FLOATS
            or number <= torch.finfo(torch.float16).max
            or not math.isfinite(number)
        )
    if value in builder.shared.contents:
        return builder.shared.contents[value].size == 1
    return (
        builder.shared.placement.location(value) is Location.HOST
        and value.shape is not None
        and set(value.shape) <= {1}
    )
