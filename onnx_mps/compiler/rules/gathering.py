"""Rules for reading by index: embeddings, Gather and GatherElements.

torch does the reading, since it reports an index that is out of range and a shader cannot.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.compiler.rules.counting import consecutive_rows, without_repeats
from onnx_mps.compiler.rules.shapes import axis_of, viewed
from onnx_mps.compiler.symbols import Size, Unsupported
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Opaque, Value, zeros
from onnx_mps.compiler.views import Views
from onnx_mps.ops.standard import gather

_INDEX_TYPES = (torch.int64, torch.int32)


def _from_the_front(views: Views, indices: Value, length: Size) -> Value:
    return views.formula("i < zero ? i + length : i", torch.int64, i=indices, zero=0, length=length)


def embed(indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """Look rows up in an embedding, with negative indices counted from the end as in ONNX.

    Indexing does so in one launch, but its backward pass is slow.
    """
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return weight[indices] if indices.dim() else weight[indices[None]][0]
    return F.embedding(indices.add(indices < 0, alpha=weight.shape[0]), weight, padding)


@rule(embed)
def _embed(t: Translation, indices: Any, weight: Any, padding: int | None) -> Value:
    indices, weight = t.tensor(indices), t.floats(weight)
    if not indices.shape or indices.dtype not in _INDEX_TYPES or len(weight.shape) != 2:
        raise Unsupported
    # The row for padding gets no gradient.
    if (padding is None or not t.needs_gradient(weight)) and (run := consecutive_rows(t, weight, indices)):
        return run
    rows, shape = weight.shape[0], (*indices.shape, weight.shape[1])
    result = t.forward.call_dense(operator.getitem, weight, indices, like=Value(shape, weight.dtype))

    def pullback(backward: Backward, upstream: Value) -> None:
        wrapped = backward.dense(_from_the_front(backward, indices, rows))
        arguments = backward.dense(upstream), wrapped, rows, -1 if padding is None else padding % rows, False
        backward.catch_up()
        gradient = backward.new(weight.shape, weight.dtype)
        backward.call(torch.ops.aten.embedding_dense_backward.default, *arguments, gives=gradient)
        backward.send(weight, gradient)

    if t.needs_gradient(weight):
        t.keep(indices, itself=True)
    t.work += 1
    t.record([result], [weight], pullback)
    return result


@rule(gather.gather)
def _gather(t: Translation, data: Any, indices: Any, *, axis: int = 0) -> Value:
    x = viewed(t, data)
    axis = axis_of(x, axis)
    if isinstance(indices, Value | Opaque):
        if (indices := viewed(t, indices)).dtype not in _INDEX_TYPES:
            raise Unsupported
        if axis == 0 and (run := consecutive_rows(t, x, indices)):
            return run
        if not t.needs_gradient(x):
            result = Value((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
            return t.forward.call_dense(gather.gather, x, indices, like=result, axis=axis)
        if axis != 0:
            raise Unsupported
        rows = _embed(t, indices, t.reshape(x, [x.shape[0], math.prod(x.shape[1:])]), None)
        return t.reshape(rows, [*rows.shape[:-1], *x.shape[1:]])
    index = t.size(indices)
    index = index + x.shape[axis] if t.symbols.holds(index, "<", 0) else index
    if not (t.symbols.holds(index, ">=", 0) and t.symbols.holds(index, "<", x.shape[axis])):
        raise Unsupported
    return t.reshape(t.narrow(x, axis, index, 1), [*x.shape[:axis], *x.shape[axis + 1 :]])


@rule(gather.gather_elements)
def _gather_elements(t: Translation, data: Any, indices: Any, *, axis: int = 0) -> Value:
    x, indices, forward = viewed(t, data), t.tensor(indices), t.forward
    axis = axis_of(x, axis)
    if indices.dtype not in _INDEX_TYPES or len(indices.shape) != len(x.shape):
        raise Unsupported
    distinct = forward.store(_from_the_front(forward, without_repeats(indices), x.shape[axis]))
    places = forward.broadcast(distinct, indices.shape)
    result = forward.call_dense(torch.gather, x, axis, places, like=Value(indices.shape, x.dtype))

    def pullback(backward: Backward, upstream: Value) -> None:
        gradient = backward.copy(zeros(x.shape, x.dtype))
        backward.call(Tensor.scatter_add_, gradient, axis, places, upstream)
        backward.send(x, gradient)

    if t.needs_gradient(x):
        t.keep(distinct, itself=True)
    t.work += 1
    t.record([result], [x], pullback)
    return result
