"""Matrix products and convolutions fused with a transpose, a sum or an activation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.workarounds.matmul import linear, matmul
from onnx_mps.ops.contrib.activations import fast_gelu, parametric_softplus, scaled_tanh
from onnx_mps.ops.helpers.shapes import InputFacts, always, keeping, like, product_rank
from onnx_mps.ops.registry import contrib_op, with_attributes_of
from onnx_mps.ops.standard import activations
from onnx_mps.ops.standard.conv import conv
from onnx_mps.ops.standard.matmul import gemm

# Each with the names of its parameters, in the order of `activation_params`.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "Clip": (torch.clamp, ("min", "max")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (parametric_softplus, ("alpha", "beta")),
    "Relu": (torch.relu, ()),
    "ScaledTanh": (scaled_tanh, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (torch.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (torch.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def _refuse_activation(attributes: Attributes, input_types: InputFacts) -> str | None:
    name = attributes.get("activation")
    return f"{name!r} is not an activation that can be fused" if name and name not in _ACTIVATIONS else None


@contrib_op("FusedActivation", domain="onnx_mps", axes="broadcast")
def fused_activation(
    y: Tensor,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    activation_params: Sequence[float] = (),
) -> Tensor:
    if not activation:
        return y
    function, names = _ACTIVATIONS[activation]
    if not names:
        return function(y)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    # An open end of a Clip is written as float32's limit.
    limit = torch.finfo(y.dtype).max
    given.update({name: max(-limit, min(value, limit)) for name, value in zip(names, activation_params)})
    return function(y, **{name: given[name] for name in names if given.get(name) is not None})


def _transposed(x: Tensor, matrix: int, batch: int) -> Tensor:
    if batch:
        x = x.movedim(0, -2)
    return x.mT if matrix and x.dim() > 1 else x


@contrib_op("FusedMatMul", weights=("a", "b"), ranks=product_rank, axes="matmul")
@contrib_op("TransposeMatMul", weights=("a", "b"), ranks=product_rank, axes="matmul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = _transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB)
    if alpha == 1:
        return matmul(a, b)
    # The kernels scale their float32 sums, which half precision might not hold.
    return matmul(a.float() if a.itemsize < 4 else a, b.float() if b.itemsize < 4 else b).mul(alpha).to(a.dtype)


@contrib_op(
    "FusedGemm",
    weights=("a", "b", "c"),
    refuse=_refuse_activation,
    ranks=always(2),
    axes="matmul",
    operands=("a", "b", "c"),
)
@with_attributes_of(fused_activation, without=["activation_params"])
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    **attributes: Any,
) -> Tensor:
    return fused_activation(gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB), **attributes)


@contrib_op("GemmFastGelu", weights=("w", "bias"), axes="matmul")
def gemm_fast_gelu(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(linear(x, w.t(), bias))


@contrib_op(
    "FusedConv",
    weights=("w", "b"),
    refuse=_refuse_activation,
    ranks=like(1),
    axes="windows",
    operands=("x", "z"),
    shapes=keeping(1),
)
@with_attributes_of(conv)
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    y = conv(x, w, b, **window)
    return fused_activation(y if z is None else y + z, activation=activation, activation_params=activation_params)


@contrib_op("NhwcConv", weights=("w", "b"), ranks=like(1), axes="windows", shapes=keeping(1))
@with_attributes_of(conv)
def nhwc_conv(x: Tensor, w: Tensor, b: Tensor | None = None, **window: Any) -> Tensor:
    """A convolution with the channels last.

    The weight has its channels last too: so the optimiser writes it, although the schema's text says otherwise.
    """
    return conv(x.movedim(-1, 1), w.movedim(-1, 1), b, **window).movedim(1, -1)
