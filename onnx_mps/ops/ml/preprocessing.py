"""Scaling, filling in, choosing and joining features."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from onnx_mps.ir import Value, constant
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.shapes import first_shape
from onnx_mps.ops.ml.expansion import NodeAdder, cast, ml_op, require

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)


def _like(x: Value, numbers: Any) -> Value:
    return constant(numbers, helper.tensor_dtype_to_np_dtype(x.dtype or TensorProto.FLOAT))


@ml_op("Scaler")
def scaler(x: Value, *, offset: Sequence[float] = (), scale: Sequence[float] = (), graph: NodeAdder) -> Value:
    x = x if x.dtype == TensorProto.DOUBLE else cast(graph, x)
    return cast(graph, graph.add("Mul", graph.add("Sub", x, _like(x, offset or [0])), _like(x, scale or [1])))


@ml_op("Binarizer")
def binarizer(x: Value, *, threshold: float = 0.0, graph: NodeAdder) -> Value:
    compared = x if x.dtype == TensorProto.DOUBLE else cast(graph, x)
    return cast(graph, graph.add("Greater", compared, _like(compared, threshold)), x.dtype or TensorProto.FLOAT)


@ml_op("Imputer")
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
    graph: NodeAdder,
) -> Value:
    is_integer = x.dtype in _INTEGERS
    fills = imputed_value_int64s if is_integer else imputed_value_floats
    require(fills, "it has no imputed values of its input's type")
    if not is_integer and math.isnan(replaced_value_float):
        is_missing = graph.add("IsNaN", x)
    else:
        replaced = np.array(replaced_value_int64 if is_integer else replaced_value_float)
        is_missing = graph.add("Equal", x, _like(x, replaced))
    return graph.add("Where", is_missing, _like(x, np.array(fills)), x)


@ml_op("Normalizer", shapes=first_shape)
def normalizer(
    x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX", torch_types: Mapping[int, torch.dtype]
) -> Tensor:
    """Divide each row by its norm.

    MAX divides by the greatest element, not by the greatest magnitude. A row whose norm is 0 stays as it is.
    """
    x = x.float()
    if norm == "MAX":
        size = x.amax(-1, keepdim=True)
    else:
        size = torch.linalg.vector_norm(x, 1 if norm == "L1" else 2, -1, keepdim=True)
    return (x / size.masked_fill(size == 0, 1)).to(torch_types[TensorProto.FLOAT])


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Any, indices: Tensor) -> Any:
    """Pick columns by index. `x` may hold strings. A vector counts as one row."""
    flat = indices.flatten()
    return (x[None] if x.ndim == 1 else x)[..., flat.numpy() if isinstance(x, np.ndarray) else flat]


@ml_op("FeatureVectorizer")
def feature_vectorizer(
    *inputs: Tensor, inputdimensions: Sequence[int] = (), torch_types: Mapping[int, torch.dtype]
) -> Tensor:
    """Join the inputs into rows, each cut or padded with zeros to its width."""
    rows = [(x[None] if x.dim() == 1 else x).flatten(1).to(torch_types[TensorProto.FLOAT]) for x in inputs]
    widths = inputdimensions or [x.shape[1] for x in rows]
    return torch.cat([pad_constant(x, [0], [width - x.shape[1]]) for x, width in zip(rows, widths, strict=True)], 1)
