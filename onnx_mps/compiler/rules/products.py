"""Rules for linear layers, float or quantised and with or without LoRA, and for products of batches.

The products themselves are torch's. What is compiled is all around them: layers that read one input become one
product, weights are cast or unpacked by the launch before it, and an adapter's result is added inside a product.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.compiler.rules.elementwise import drop, dropout
from onnx_mps.compiler.rules.quantized import product_of_packed, quantized_weight, reads_packed, rounding_product
from onnx_mps.compiler.rules.shapes import cut
from onnx_mps.compiler.schedule import Schedule
from onnx_mps.compiler.symbols import Shape, Unsupported, example
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, is_formula, rule
from onnx_mps.compiler.values import Called, Stored, Value, zeros
from onnx_mps.mps.kernels.attention_gradients import padded_length
from onnx_mps.mps.workarounds.matmul import LONG_SUM, linear, matmul
from onnx_mps.ops.helpers.quantized_products import Product, quantized_product
from onnx_mps.ops.standard.matmul import mat_mul

# Joining float weights copies them, which pays if they are this small or are multiplied with this many rows.
_SMALL_WEIGHTS, _MANY_ROWS = 1 << 20, 512


class Adapter(NamedTuple):
    """A LoRA adapter: `dropout(x) @ down.T @ up.T * scale`."""

    down: Any
    up: Any
    scale: float
    dropout: float


class Projection(NamedTuple):
    """A linear layer. If it is quantised, it has a `product`, and `weights` are all that `quantized_product` takes."""

    weights: tuple[Any, ...]
    product: Product | None = None
    adapter: Adapter | None = None

    @property
    def bias(self) -> Any:
        return self.weights[3 if self.product else 1]

    def without_bias(self) -> Projection:
        place = 3 if self.product else 1
        return self._replace(weights=(*self.weights[:place], None, *self.weights[place + 1 :]))


def project(x: Tensor, *layers: Projection) -> list[Tensor]:
    """The results of linear layers that read the same input."""
    results = []
    for weights, product, adapter in layers:
        y = quantized_product(product, x, *weights) if product else linear(x, *weights)
        if adapter:
            thin = linear(drop(x.to(adapter.down.dtype), adapter.dropout), adapter.down)
            y = (y + linear(thin, adapter.up) * adapter.scale).to(y.dtype)
        results.append(y)
    return results


def multiply(
    t: Translation, pairs: Sequence[tuple[Value, Value]], bias: Value | None = None, first: Stored | None = None
) -> Value:
    """The sum of `x @ weight.T` over the pairs, and the bias. `first` is the first of them with the bias, if made."""
    forward, operands = t.forward, [each for pair in pairs for each in pair]
    learns = t.needs_gradient(*operands, bias)
    leading, features, dtype = pairs[0][0].shape[:-1], pairs[0][1].shape[0], pairs[0][1].dtype
    # The backward pass multiplies through MPSGraph, which is spared most shapes if the rows are rounded up.
    is_padded = learns and first is None
    rest = pairs if first is None else pairs[1:]
    matrices = [(forward.matrix(x, padded=is_padded), forward.store(weight)) for x, weight in rest]
    if first is None:
        (rows, matrix), *matrices = matrices
        first = forward.new((rows.shape[0], features), dtype)
        forward.call(F.linear, rows, matrix, bias, gives=first)
        assert first.buffer
        first.buffer.rows = (math.prod(leading), features) if is_padded else None
    for rows, matrix in matrices:
        forward.call(Tensor.addmm_, first.viewed((rows.shape[0], features)), rows, _transposed(matrix))
    result = first.viewed((*leading, features))

    for x, weight in pairs:
        if t.needs_gradient(weight):
            t.keep(x)
        if t.needs_gradient(x):
            t.keep(weight)
    has_long_sums = learns and (
        features >= LONG_SUM or t.symbols.holds(forward.padded(math.prod(leading)), ">=", LONG_SUM)
    )
    t.record([result], [*operands, bias], partial(_pullback, t, pairs, bias, matmul if has_long_sums else torch.mm))
    return result


def _transposed(x: Stored) -> Stored:
    return x.viewed(*((*each[:-2], each[-1], each[-2]) for each in (x.shape, x.strides)))


def _pullback(
    t: Translation, pairs: Sequence[tuple[Value, Value]], bias: Any, product: Any, backward: Backward, upstream: Value
) -> None:
    rows = backward.matrix(upstream, padded=True)
    weights = {x: backward.store(weight) for x, weight in pairs if t.needs_gradient(x)}
    backward.catch_up()
    if t.needs_gradient(bias):
        backward.soon(bias, lambda: backward.send(bias, upstream))
    for x, matrix in weights.items():
        if x in backward.products and product is torch.mm:
            backward.call(Tensor.addmm_, backward.products[x], rows, matrix)
            continue
        gradient = backward.call(product, rows, matrix, gives=backward.new((rows.shape[0], x.shape[-1]), rows.dtype))
        gradient.buffer.rows = math.prod(x.shape[:-1]), x.shape[-1]
        backward.products[x] = gradient
        backward.send(x, gradient.viewed(x.shape))

    def send_to_weight(x: Value, weight: Value) -> None:
        operands = _transposed(rows), backward.matrix(x, padded=True)
        backward.send(weight, backward.call(product, *operands, gives=backward.new(weight.shape, rows.dtype)))

    for x, weight in pairs:
        if t.needs_gradient(weight):
            backward.soon(weight, partial(send_to_weight, x, weight), x)


@rule(project)
def _project(t: Translation, x: Any, *layers: Projection) -> list[Value]:
    x = t.floats(x)
    if len(x.shape) < 2 or (t.autocast and t.node.keeps_precision) or t.fixed(x.shape[-1]) >= LONG_SUM:
        raise Unsupported
    dtype = t.autocast or x.dtype
    weights = [_weight(t, layer, x, dtype) for layer in layers]
    if _can_join(layers) and _is_worth_joining(t, x, layers, weights):
        groups = [list(range(len(layers)))]
    else:
        groups = [[index] for index in range(len(layers))]
    t.work += len(layers) + sum(2 for layer in layers if layer.adapter) + any(layer.product for layer in layers)
    x, results = t.cast(x, dtype), []
    for group in groups:
        y = _project_together(t, x, [layers[i] for i in group], [weights[i] for i in group], _feeds_formulas(t, group))
        for index, part in zip(group, cut(t, y, len(y.shape) - 1, [weights[i].shape[0] for i in group])):
            # A frozen layer's result needs no gradient just because it shares a product with one that learns.
            results.append(part if t.any_needs_gradient((x, layers[index])) else replace(part))
    return results


def _weight(t: Translation, layer: Projection, x: Value, dtype: torch.dtype) -> Value:
    """The layer's matrix. All that could keep the layer from being compiled is found here."""
    weight = quantized_weight(t, layer.product, layer.weights, dtype) if layer.product else t.floats(layer.weights[0])
    bias, (down, up) = t.optional(layer.bias), map(t.floats, layer.adapter[:2]) if layer.adapter else (None, None)
    if len(weight.shape) != 2 or not (t.autocast or weight.dtype == dtype):
        raise Unsupported
    features, terms = map(t.fixed, weight.shape)
    if terms != t.fixed(x.shape[-1]) or (bias and bias.shape != (features,)):
        raise Unsupported
    if bias and not (layer.product or t.autocast or bias.dtype == dtype):
        raise Unsupported
    if down and up and (down.shape, up.shape) != ((down.shape[0], terms), (features, down.shape[0])):
        raise Unsupported
    return t.cast(weight, dtype)


def _rounds_input(layer: Projection) -> bool:
    return bool(layer.product and layer.product.rounds_input)


def _can_join(layers: Sequence[Projection]) -> bool:
    """Whether the layers are all float, or all quantised in their weights alone."""
    return len({layer.product is None for layer in layers}) == 1 and not any(map(_rounds_input, layers))


def _is_worth_joining(t: Translation, x: Value, layers: Sequence[Projection], weights: Sequence[Value]) -> bool:
    if not any(isinstance(weight, Stored) for weight in weights):  # they are written to a new tensor anyway
        return True
    is_small = sum(weight.example_size for weight in weights) <= _SMALL_WEIGHTS
    return is_small or (t.any_needs_gradient((x, layers)) and math.prod(map(example, x.shape[:-1])) >= _MANY_ROWS)


def _feeds_formulas(t: Translation, group: Sequence[int]) -> bool:
    """Whether a shader reads the results anyway. It can add the bias, and a product without one costs the host less."""
    results = [user for user in t.node.users if user.function is operator.getitem and user.arguments[1] in group]
    readers = [reader for result in results for reader in result.users]
    return len(group) == 1 and bool(readers) and all(map(is_formula, readers))


def _project_together(
    t: Translation, x: Value, layers: Sequence[Projection], weights: Sequence[Value], leaves_bias: bool
) -> Value:
    """The results of layers side by side, from one product. With `leaves_bias`, the shader that follows adds that."""
    dtype, weight, rounds = x.dtype, t.join(weights, 0), _rounds_input(layers[0])
    bias = t.optional(layers[0].bias) if rounds else _joined_biases(t, layers, weights)
    inner_bias, outer_bias = (None, bias) if leaves_bias and not rounds else (bias, None)
    is_packed = not t.any_needs_gradient((x, layers)) and reads_packed(t, x, layers)

    adapters = [layer.adapter for layer in layers if layer.adapter]
    # In float16 an adapter's gradients could underflow, so there one in float32 keeps to it.
    is_half = dtype == torch.float16 and not t.autocast
    is_apart = is_half and bool(adapters) and t.floats(adapters[0].down).dtype != dtype
    thin_dtype = torch.float32 if is_apart else dtype
    up = _joined_ups(t, layers, weights, thin_dtype) if adapters else None
    # Stored before any product, so that they share a launch.
    for each in filter(None, [up] if rounds or is_packed else [up, weight, inner_bias]):
        t.forward.store(each)
    adapted = [(_thin(t, t.cast(x, thin_dtype), adapters), up)] if up else []

    first = None
    if rounds:
        first = rounding_product(t, x, layers[0].product, layers[0].weights, weight.shape[0])
    elif is_packed:
        first = product_of_packed(t, x, layers, inner_bias)
    y = multiply(t, [(x, weight), *([] if is_apart else adapted)], inner_bias, first)
    if is_apart:
        y = t.formula("a + b", dtype, a=y, b=multiply(t, adapted))
    return t.formula("a + b", dtype, a=y, b=outer_bias) if outer_bias else y


def _joined_biases(t: Translation, layers: Sequence[Projection], weights: Sequence[Value]) -> Value | None:
    """The layers' biases end to end, with zeros for a layer that has none. None if no layer has one."""
    biases = [t.optional(layer.bias) and t.floats(layer.bias) for layer in layers]
    if not any(biases):
        return None
    parts = [bias or zeros(weight.shape[:1], weight.dtype) for bias, weight in zip(biases, weights)]
    return t.join([t.cast(part, weights[0].dtype) for part in parts], 0)


def _joined_ups(t: Translation, layers: Sequence[Projection], weights: Sequence[Value], dtype: torch.dtype) -> Value:
    """The adapters' second matrices on the diagonal of one, with their scales."""
    ranks = [t.floats(layer.adapter.down).shape[0] if layer.adapter else 0 for layer in layers]
    rows = []
    for index, (layer, weight) in enumerate(zip(layers, weights)):
        if layer.adapter:
            scaled = t.formula("x * scale", dtype, x=t.floats(layer.adapter.up), scale=float(layer.adapter.scale))
            rows.append(t.pad(scaled, 1, sum(ranks[:index]), sum(ranks[index + 1 :])))
        else:
            rows.append(zeros((weight.shape[0], sum(ranks)), dtype))
    return t.join(rows, 0)


def _thin(t: Translation, x: Value, adapters: Sequence[Adapter]) -> Value:
    """The input times the adapters' first matrices, side by side. Without dropout that is one product."""
    downs = [t.cast(t.floats(adapter.down), x.dtype) for adapter in adapters]
    if any(adapter.dropout for adapter in adapters):
        pairs = [(dropout(t, x, each.dropout) if each.dropout else x, down) for each, down in zip(adapters, downs)]
    else:
        pairs = [(x, t.join(downs, 0))]
    for operand, down in pairs:
        t.forward.store(operand)
        t.forward.store(down)
        if t.needs_gradient(operand):
            t.keep(down, itself=True)
    return t.join([multiply(t, [pair]) for pair in pairs], len(x.shape) - 1)


def multiply_batches(t: Translation, a: Value, b: Value) -> Value:
    """`a @ b` for operands with the same leading axes."""
    if t.needs_gradient(a):
        t.keep(b)
    if t.needs_gradient(b):
        t.keep(a)

    def emit(schedule: Schedule) -> Stored:
        return _product_of_batches(schedule, _batch(schedule, a), _batch(schedule, b), (*a.shape[:-1], b.shape[-1]))

    def pullback(backward: Backward, upstream: Value) -> None:
        gradient = _batch(backward, upstream)
        others = [_transposed(_batch(backward, y)) if t.needs_gradient(x) else None for x, y in ((a, b), (b, a))]
        backward.catch_up()
        for x, left, right in ((a, gradient, others[0]), (b, others[1], gradient)):
            if t.needs_gradient(x):
                backward.send(x, _product_of_batches(backward, left, right, x.shape))

    t.work += 1
    result = emit(t.forward)
    # Scores of tokens by tokens come from much smaller operands, so a backward pass multiplies those again.
    inner, *sides = map(t.symbols.resolve, (a.shape[-1], *result.shape[-2:]))
    if result.buffer and type(inner) is int and all(type(side) is not int or side > 2 * inner for side in sides):
        result.buffer.recipe = Called(result.shape, result.dtype, emit, [a, b])
    t.record([result], [a, b], pullback)
    return result


def _batch(schedule: Schedule, x: Value) -> Stored:
    """The value with one leading axis. Its matrices are contiguous, or the transposes of contiguous ones."""
    stored, count = schedule.store(x), math.prod(x.shape[:-2])
    if schedule.is_dense(_transposed(stored)):
        return _transposed(stored.viewed((count, x.shape[-1], x.shape[-2])))
    return schedule.dense(stored).viewed((count, *x.shape[-2:]))


def _product_of_batches(schedule: Schedule, a: Any, b: Any, shape: Shape) -> Stored:
    return schedule.call(torch.bmm, a, b, gives=schedule.new((*a.shape[:2], b.shape[2]), a.dtype)).viewed(shape)


@rule(mat_mul)
def _mat_mul(t: Translation, a: Any, b: Any) -> Value:
    a, b = t.floats(a), t.floats(b)
    has_one_type = not t.node.keeps_precision if t.autocast else a.dtype == b.dtype
    if not (len(a.shape) == len(b.shape) > 2 and has_one_type):
        raise Unsupported
    for ours, theirs in (*zip(a.shape[:-2], b.shape), (a.shape[-1], b.shape[-2])):
        t.symbols.require(ours, theirs)
    rows, columns, axis = a.shape[-2], b.shape[-1], len(a.shape) - 2
    if not all(t.symbols.holds(size, "<", LONG_SUM - 512) for size in (rows, columns, a.shape[-1])):
        raise Unsupported
    a, b = (t.cast(x, t.autocast or a.dtype) for x in (a, b))
    if not t.needs_gradient(a, b):
        return multiply_batches(t, a, b)
    # Lengths change all through a training, and MPSGraph would keep a product for each.
    a, b = (_rounded_up(t, _rounded_up(t, x, axis), axis + 1) for x in (a, b))
    return t.narrow(t.narrow(multiply_batches(t, a, b), axis, 0, rows), axis + 1, 0, columns)


def _rounded_up(t: Translation, x: Value, axis: int) -> Value:
    """The value with zeros added along an axis whose size can change, so that it has one of few sizes."""
    size = t.symbols.resolve(x.shape[axis])
    return x if type(size) is int else t.pad(x, axis, 0, t.symbols.compute(padded_length, size) - size)
