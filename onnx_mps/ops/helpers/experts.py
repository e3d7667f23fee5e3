"""The matrix products of a mixture of experts, where the device alone knows which expert each token goes to.

A route is one token's way through one of its experts. A decoding step has few, and each reads its own matrix. Many are
sorted by expert, so that every matrix is read once.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows
from onnx_mps.mps.kernels.matmul_nbits import CHUNK, matmul_nbits
from onnx_mps.mps.workarounds.matmul import has_grouped_product, linear, matmul
from onnx_mps.ops.helpers.quantized_products import FEW_ROWS

# Larger quantised layers are dequantised an expert at a time. This many take 1 GB in half precision.
MOST_DEQUANTIZED = 2**29


class Experts(NamedTuple):
    """One linear layer of every expert.

    weights: [experts, features, columns], as floats or, with `scales`, as bytes that hold `bits` an element.
    scales, zeros, block: for all the experts' rows one below the other, as `dequantize_rows` takes them.
    """

    weights: Tensor
    bias: Tensor | None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    block: int = 0
    bits: int = 0

    def matrices(self, dtype: torch.dtype, start: int = 0, stop: int | None = None) -> Tensor:
        """The float weights of a range of experts."""
        if self.scales is None:
            return self.weights[start:stop].to(dtype)
        _, features, width = self.weights.shape
        rows, columns = slice(start * features, stop and stop * features), width * 8 // self.bits
        stored = self.weights.flatten(0, 1)[rows], self.scales[rows], None if self.zeros is None else self.zeros[rows]
        floats = dequantize_rows(
            *stored, None, None, columns, self.block, self.bits, False, 2 ** (self.bits - 1), dtype
        )
        return floats.view(-1, features, columns)

    def suits_each_route(self, routes: int) -> bool:
        """Whether reading a matrix for each of this many routes is cheaper than sorting them."""
        if self.scales is None:
            return routes <= len(self.weights) and not self.weights.is_cpu
        is_readable = self.weights.is_mps and self.weights.shape[2] * 8 // self.bits % CHUNK == 0
        return is_readable and routes <= FEW_ROWS * len(self.weights)


def product_by_route(layer: Experts, x: Tensor, chosen: Tensor) -> Tensor:
    """The layer's result for each route, [routes, features]. `x` has a row for each token, or one for each route."""
    chosen = chosen.view(len(x), -1)
    features = layer.weights.shape[1]
    if layer.scales is None:
        matrices = layer.weights.index_select(0, chosen.flatten()).view(len(x), -1, x.shape[1])
        y = matmul(x[:, None], matrices.mT).view(-1, features)
    else:
        zeros = layer.zeros.to(x.dtype) if layer.zeros is not None and layer.zeros.is_floating_point() else layer.zeros
        codes = layer.weights.flatten(0, 1)
        y = matmul_nbits(x, codes, layer.scales, zeros, None, layer.block, layer.bits, chosen, features)
    return _add_bias(layer, y, chosen.flatten())


class SortedRoutes:
    """The routes in the order of their experts.

    order: the route in each place. experts: the expert in each place. ends: where each expert's places end.
    """

    def __init__(self, chosen: Tensor, count: int) -> None:
        self.experts, self.order = chosen.flatten().sort(stable=True)
        self.ends = torch.searchsorted(self.experts, torch.arange(count, device=chosen.device), right=True).int()
        self._counts: list[int] | None = None

    def counts(self) -> list[int]:
        """How many routes each expert has. The first call waits for the device."""
        if self._counts is None:
            self._counts = [end - start for start, end in pairwise([0, *self.ends.tolist()])]
        return self._counts


def product_by_expert(layer: Experts, x: Tensor, routes: SortedRoutes) -> Tensor:
    """The layer's result for each row of `x`, which holds the routes in sorted order."""
    y = _grouped(layer, x, routes) if layer.scales is None else _PackedExperts.apply(x, layer, routes, False)
    return _add_bias(layer, y, routes.experts)


def _add_bias(layer: Experts, y: Tensor, experts: Tensor) -> Tensor:
    return y if layer.bias is None else y + layer.bias.index_select(0, experts).to(y.dtype)


def _grouped(layer: Experts, x: Tensor, routes: SortedRoutes, backward: bool = False) -> Tensor:
    """Each expert's rows of `x` times its matrix. `backward` maps features to columns, as the gradient does."""
    _, features, width = layer.weights.shape
    is_float = layer.scales is None
    columns = width if is_float else width * 8 // layer.bits
    fits_memory = is_float or len(layer.weights) * features * columns <= MOST_DEQUANTIZED
    if fits_memory and has_grouped_product(x, features, columns):
        matrices = layer.matrices(x.dtype)
        return F.grouped_mm(x.contiguous(), matrices if backward else matrices.mT, offs=routes.ends)
    # The gradient of `unbind` is one tensor, where that of each index would be as large.
    floats = layer.weights.unbind() if is_float else ()
    results = []
    for expert, rows in enumerate(x.split(routes.counts())):
        if len(rows):
            matrix = floats[expert].to(x.dtype) if is_float else layer.matrices(x.dtype, expert, expert + 1)[0]
            results.append(matmul(rows, matrix) if backward else linear(rows, matrix))
    return torch.cat(results)


class _PackedExperts(torch.autograd.Function):
    """The experts' products with quantised weights, which backward dequantises again, so that no floats are kept."""

    @staticmethod
    def forward(x: Tensor, layer: Experts, routes: SortedRoutes, backward: bool) -> Tensor:
        return _grouped(layer, x, routes, backward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.layer, ctx.routes, ctx.is_backward = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _PackedExperts.apply(gradient, ctx.layer, ctx.routes, not ctx.is_backward), None, None, None
