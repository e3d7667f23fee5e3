"""Operators that read or write maps, which are Python dictionaries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from onnx_mps.ir import Value
from onnx_mps.ir.arrays import from_numpy
from onnx_mps.ops.helpers.shapes import always
from onnx_mps.ops.ml.expansion import NodeAdder, ml_op, step
from onnx_mps.ops.runtime import move

_CAST_TYPES = {"TO_FLOAT": TensorProto.FLOAT, "TO_INT64": TensorProto.INT64, "TO_STRING": TensorProto.STRING}


@ml_op("ZipMap", waits="its result is a list of Python dictionaries")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row, strict=True)) for row in torch.atleast_2d(x).tolist()]


@ml_op("DictVectorizer")
def dict_vectorizer(
    x: Value, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = (), graph: NodeAdder
) -> Value:
    """Expand DictVectorizer into a row of the type that the graph declares for the map's values."""
    declared = x.declared.type.map_type.value_type.tensor_type.elem_type if x.declared else None
    to = declared or TensorProto.FLOAT
    keys, absent = string_vocabulary or int64_vocabulary, "" if to == TensorProto.STRING else 0
    return graph.add("onnx_mps.MapToRow", x, keys=keys, absent=absent, to=to)


@ml_op("CastMap")
def cast_map(
    x: Value,
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
    graph: NodeAdder,
) -> Value:
    size = {"size": max_map} if map_form == "SPARSE" else {}
    return graph.add(
        "onnx_mps.MapToRow", x, absent="0.f" if cast_to == "TO_STRING" else 0, to=_CAST_TYPES[cast_to], **size
    )


@step("MapToRow", types=lambda types, attributes: [attributes["to"]], ranks=always(2))
def map_to_row(
    entries: Mapping[Any, Any],
    *,
    keys: Sequence[Any] | None = None,
    size: int | None = None,
    absent: Any,
    to: int,
    device: torch.device,
    torch_types: Mapping[int, torch.dtype],
) -> Any:
    """The values under `keys`, or under the first `size` integers, or else all of them in the order of their keys."""
    if keys is None:
        keys = sorted(entries) if size is None else range(size)
    values = [entries.get(key, absent) for key in keys]
    if to == TensorProto.STRING:
        return np.array([[value if isinstance(value, str) else f"{value:f}" for value in values]], object)
    numbers = [float(value) if isinstance(value, str) else value for value in values]
    return move(from_numpy(np.array([numbers]).astype(helper.tensor_dtype_to_np_dtype(to))), device, torch_types[to])
