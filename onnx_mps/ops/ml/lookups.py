"""Categories: tables from keys to values, and one-hot rows. Only strings are looked up on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir import Data, Value, constant
from onnx_mps.ir.arrays import onnx_type_of
from onnx_mps.ir.dtypes import type_name
from onnx_mps.ops.helpers.shapes import always, like
from onnx_mps.ops.ml.expansion import NodeAdder, cast, ml_op, require, step
from onnx_mps.ops.ml.order import order_keys

_LIST_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32}


@step("FindKeys", types=always(TensorProto.INT64), ranks=like(0), axes="broadcast")
def find_keys(x: Any, keys: Any) -> Tensor:
    """The position of each element among the sorted keys, or their count where it is none of them."""
    if isinstance(x, np.ndarray):
        nearest = np.searchsorted(keys, x).clip(max=len(keys) - 1)
        return torch.from_numpy(np.where(keys[nearest] == x, nearest, len(keys)))
    wanted = (order_keys(x) if x.is_floating_point() else x).long().flatten()
    places = torch.searchsorted(keys, wanted.contiguous()).clamp(max=len(keys) - 1)
    return places.masked_fill(keys[places] != wanted, len(keys)).reshape(x.shape)


@step("TakeEntries", ranks=like(1), axes="broadcast", operands=("positions",))
def take_entries(table: Any, positions: Tensor) -> Any:
    """The entries of a table, which may hold strings, at these positions."""
    flat = positions.flatten()
    return table[flat.numpy() if isinstance(table, np.ndarray) else flat].reshape(positions.shape)


def _look_up(graph: NodeAdder, x: Value, keys: np.ndarray, values: np.ndarray, default: Any, last_wins: bool) -> Value:
    require(len(keys) == len(values) > 0, f"it has {len(keys)} keys and {len(values)} values")
    if x.dtype is not None:
        kinds = [
            "string" if t == TensorProto.STRING else type_name(t).rstrip("1234567890")
            for t in (x.dtype, onnx_type_of(keys))
        ]
        require(kinds[0] == kinds[1], f"its input holds {kinds[0]}s and its keys are {kinds[1]}s")
    if keys.dtype.kind == "f":
        keys = order_keys(
            torch.from_numpy(keys.astype(np.float64 if x.dtype == TensorProto.DOUBLE else np.float32))
        ).numpy()
    order = slice(None, None, -1 if last_wins else 1)
    keys, chosen = np.unique(keys[order], return_index=True)
    places = graph.add("onnx_mps.FindKeys", x, constant(keys, object if keys.dtype == object else np.int64))
    return graph.add("onnx_mps.TakeEntries", constant([*values[order][chosen], default], values.dtype), places)


def _between_strings_and_integers(
    graph: NodeAdder, x: Value, strings: Sequence[str], numbers: Sequence[int], default_string: str, default_int64: int
) -> Value:
    texts, codes = np.array(strings, object), np.array(numbers, np.int64)
    if x.dtype == TensorProto.STRING:
        return _look_up(graph, x, texts, codes, default_int64, last_wins=True)
    return _look_up(graph, x, codes, texts, default_string, last_wins=True)


@ml_op("CategoryMapper")
def category_mapper(
    x: Value,
    *,
    cats_strings: Sequence[str] = (),
    cats_int64s: Sequence[int] = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
    graph: NodeAdder,
) -> Value:
    return _between_strings_and_integers(graph, x, cats_strings, cats_int64s, default_string, default_int64)


@ml_op("LabelEncoder")
def label_encoder_1(
    x: Value,
    *,
    classes_strings: Sequence[str] = (),
    default_string: str = "_Unused",
    default_int64: int = -1,
    graph: NodeAdder,
) -> Value:
    positions = range(len(classes_strings))
    return _between_strings_and_integers(graph, x, classes_strings, positions, default_string, default_int64)


@ml_op("LabelEncoder", since=2)
def label_encoder(
    x: Value,
    *,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Data | None = None,
    graph: NodeAdder,
    opset: int,
    **lists: Any,
) -> Value:
    """Expand LabelEncoder into a look-up.

    A NaN key matches every NaN. From version 4 the specification lets the last of equal keys win.
    """
    keys, values = _table(lists, "keys"), _table(lists, "values")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        fits = default_tensor.size == 1 and default_tensor.array.dtype.kind == values.dtype.kind
        require(fits, "default_tensor is not one element of the values' type")
        default = default_tensor.array.item()
    return _look_up(graph, x, keys, values, default, last_wins=opset >= 4)


def _table(lists: Mapping[str, Any], name: str) -> np.ndarray:
    given = [np.array(lists[key], dtype) for end, dtype in _LIST_TYPES.items() if lists.get(key := f"{name}_{end}")]
    given += [lists[f"{name}_tensor"].array.ravel()] if f"{name}_tensor" in lists else []
    require(len(given) == 1, f"it has {len(given)} lists of {name}")
    return given[0]


@ml_op("OneHotEncoder")
def one_hot_encoder(
    x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1, graph: NodeAdder
) -> Value:
    categories = np.array(cats_strings, object) if cats_strings else np.array(cats_int64s, np.int64)
    count = len(categories)
    x = x if cats_strings or x.dtype == TensorProto.STRING else cast(graph, x, TensorProto.INT64)
    positions = _look_up(graph, x, categories, np.arange(count), count, last_wins=True)
    if not zeros:
        positions = graph.add("onnx_mps.RequireCategory", positions, count=count)
    column = graph.add("Unsqueeze", positions, constant([-1], np.int64))
    return cast(graph, graph.add("Equal", column, constant(range(count), np.int64)))


@step("RequireCategory", ranks=like(0), waits="with zeros=0, an unknown category is an error", axes="broadcast")
def require_category(positions: Tensor, *, count: int) -> Tensor:
    if (positions == count).any():
        raise ValueError("the input holds a category that the model does not know")
    return positions
