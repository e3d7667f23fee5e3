"""Inputs for a check: the user's, or seeded ones made up from the declared shapes, the names and what reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, TensorProto, helper

from onnx_mps.errors import InputError
from onnx_mps.importer.protos import walk
from onnx_mps.ir.arrays import to_numpy
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.nn.calling import Port, bind_inputs

# For open sizes, tried in turn: of a sequence or signal, of an image's side, and of an attention head.
_SIZES = [(16, 64, 64), (16, 224, 128), (512, 224, 96), (16, 640, 256), (3000, 32, 80), (1, 32, 32)]
_NAMES_SHOWN = 6
# Operator: the position of each index input, and of the table that it indexes.
_LOOKUPS = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 0}, "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3}}
_KEEP_VALUES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Expand"}


def as_feeds(ports: Sequence[Port], inputs: Any) -> dict[str, Any]:
    """NumPy values by name, in the declared dtypes."""
    named = dict(inputs) if isinstance(inputs, Mapping) else {}
    listed = [] if isinstance(inputs, Mapping) else list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    values = bind_inputs(ports, (listed + [None] * len(ports))[: len(ports)], listed[len(ports) :], named)

    def declared(value: Any, port: Port) -> Any:
        if isinstance(value, list):
            return [declared(item, port) for item in value]
        if isinstance(value, torch.Tensor):
            value = value.cpu().to(dtype=TORCH_TYPES.get(port.onnx_type or 0))
        return to_numpy(value, port.onnx_type)

    return {port.name: declared(value, port) for port, value in zip(ports, values)}


def made_up_inputs(
    ports: Sequence[Port], graph: GraphProto, dims: Mapping[str, int], seed: int
) -> Iterator[dict[str, Any]]:
    """Candidates at different sizes, the likeliest first."""
    named = {size for port in ports for size in port.shape or () if isinstance(size, str)} - {"?"}
    for name, size in dims.items():
        if name not in named or size < 0:
            raise InputError(f"Cannot set {name!r} to {size}. The model's named dimensions are: {sorted(named)}.")
    for port in ports:
        if "optional" not in port.containers and (
            port.onnx_type is None or (port.shape is None and not port.containers)
        ):
            raise InputError(
                f"The file does not declare the type and rank of input {port.name!r}. Pass a value for it."
            )
    tables, seen = _table_sizes(graph), []
    for sizes in _SIZES:
        chosen, rng = dict(dims), np.random.default_rng(seed)
        shapes = [_shape(port, chosen, *sizes) for port in ports]
        length = next((shape[-1] for shape in shapes if len(shape) > 1), 1)
        if shapes not in seen:
            seen.append(shapes)
            yield {
                port.name: _value(port, shape, tables.get(port.name), length, rng) for port, shape in zip(ports, shapes)
            }


def ask_for_inputs(ports: Sequence[Port]) -> str:
    """Names those whose made-up value is most likely at fault."""
    unsure = [
        p.name for p in ports if p.onnx_type != TensorProto.FLOAT or not all(isinstance(n, int) for n in p.shape or ())
    ]
    names = unsure or [port.name for port in ports]
    needed = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
    return f"Made-up inputs do not fit this model; pass real values for {needed}."


def _shape(port: Port, chosen: dict[str, int], length: int, side: int, head: int) -> tuple[int, ...]:
    declared = port.shape if port.shape is not None else (None,)
    rank = len(declared)

    def open_size(name: str, axis: int) -> int:
        if re.search(r"(?i)head_?(size|dim)|cache_dim", name):
            return head
        if re.search(r"(?i)past|cache", name) and not re.search(r"(?i)total|\+", name):
            return 0
        if re.search(r"(?i)seq|len|time|frame|token|sample", name):
            return length
        if axis == 0 or re.search(r"(?i)batch", name):
            return 1
        if rank >= 4:
            return 3 if axis == 1 and declared[-1] not in (1, 3) else side
        return length if axis == rank - 1 or (port.onnx_type == TensorProto.FLOAT and not _is_state(port)) else 1

    return tuple(
        size
        if isinstance(size, int)
        else chosen.setdefault(size, open_size(size, axis))
        if size not in (None, "?")
        else open_size("", axis)
        for axis, size in enumerate(declared)
    )


def _is_state(port: Port) -> bool:
    return bool(re.fullmatch(r"(?i).*state.*|[hc]\d?", port.name))


def _value(port: Port, shape: tuple[int, ...], table: int | None, length: int, rng: np.random.Generator) -> Any:
    if "optional" in port.containers:
        return None
    if port.onnx_type == TensorProto.STRING:
        array = rng.choice(["one", "two words", "Three"], shape).astype(object)
    else:
        dtype = helper.tensor_dtype_to_np_dtype(port.onnx_type or 0)
        array = np.asarray(_numbers(port.name.lower(), dtype, shape, table, length, rng)).astype(dtype)
    array = np.broadcast_to(array, shape).copy()
    return [array] if port.containers else array


def _numbers(
    name: str, dtype: np.dtype, shape: tuple[int, ...], table: int | None, length: int, rng: np.random.Generator
) -> Any:
    if "mask" in name:
        return 1
    if dtype.kind == "b":
        return "cache" not in name and rng.integers(0, 2, shape)
    if dtype.kind not in "iu":
        # Scalars tend to be speeds, scales and temperatures.
        return rng.uniform(0.9, 1, shape) if len(shape) <= 1 else rng.normal(0, 0.25, shape)
    if "position" in name and shape:
        return np.arange(shape[-1]) % (table or shape[-1] or 1)
    if table:
        return rng.integers(0, min(table, np.iinfo(dtype).max), shape)
    if re.fullmatch(r"sr|.*rate", name):
        return 16000
    if "len" in name and len(shape) <= 1:
        return length
    return rng.integers(0, 128 if dtype.itemsize == 1 else 2, shape) if shape else 1


def _table_sizes(graph: GraphProto) -> dict[str, int]:
    """For each value that indexes stored tables, the rows of the smallest."""
    nodes = list(walk(graph.node))
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    sources: dict[str, str] = {}
    sizes: dict[str, int] = {}
    for node in nodes:
        if node.op_type == "Constant":
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        elif node.op_type in ("DequantizeLinear", "Cast", "Identity") and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
        elif node.op_type in _KEEP_VALUES:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
        for index, table in _LOOKUPS.get(node.op_type, {}).items():
            if max(index, table) < len(node.input) and (shape := shapes.get(node.input[table])):
                rows = shape[next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)]
                source = sources.get(node.input[index], node.input[index])
                sizes[source] = min(rows, sizes.get(source, rows))
    return sizes
