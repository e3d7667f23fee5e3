"""MoE and QMoE: a feed-forward layer in which each token goes through the few experts that a router picks for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.integers import unpack
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.ops.helpers.experts import Experts, SortedRoutes, product_by_expert, product_by_route
from onnx_mps.ops.helpers.shapes import first_shape
from onnx_mps.ops.registry import contrib_op, with_attributes_of
from onnx_mps.ops.standard.activations import softmax, swish

_Bits = Literal[2, 4, 8]
_BIASES = ("fc1_bias", "fc2_bias", "fc3_bias")
_WAITS = "it reads how many tokens each expert has, where torch has no grouped product for them"
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": partial(F.gelu, approximate="tanh"),
    "geglu": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "identity": lambda x: x,
}


def _activate(
    gate: Tensor,
    up: Tensor | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"] = "relu",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """What an expert does between its layers.

    `gate` is the result of the first layer, and `up` that of the third, if there is one.
    """
    if up is None and activation_type in ("swiglu", "geglu"):
        if not swiglu_fusion:
            raise ValueError(f"{activation_type} needs a third layer, or swiglu_fusion to say how the first holds both")
        gate, up = gate.unflatten(1, (-1, 2)).unbind(2) if swiglu_fusion == 1 else gate.chunk(2, 1)
    if up is None:
        return _FUNCTIONS[activation_type](gate)
    if activation_type != "swiglu":
        return _FUNCTIONS[activation_type](gate) * up
    is_limited = swiglu_limit <= torch.finfo(gate.dtype).max
    if is_limited:
        gate = gate if swiglu_limit_after_activation else gate.clamp(max=swiglu_limit)
        up = up.clamp(-swiglu_limit, swiglu_limit)
    gate = swish(gate, alpha=activation_alpha)
    if is_limited and swiglu_limit_after_activation:
        gate = gate.clamp(max=swiglu_limit)
    return gate * (up + activation_beta if activation_beta else up)


def _route(scores: Tensor, k: int, normalize: int, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their shares of its result: the softmax of the scores, unless `weights` gives them."""
    if not 0 < k <= scores.shape[1]:
        raise ValueError(f"a token cannot go to {k} of {scores.shape[1]} experts")
    # Ties go to the highest index, as in onnxruntime, which a stable sort promises and torch.topk does not.
    chosen = scores.detach().sort(dim=1, stable=True).indices[:, -k:].contiguous()
    if weights is not None:
        shares = weights.gather(1, chosen).float()
        total = shares.sum(1, keepdim=True)
        return chosen, shares / total.masked_fill(total == 0, 1) if normalize else shares
    if normalize:
        return chosen, softmax(scores.gather(1, chosen).float())
    return chosen, softmax(scores.float()).gather(1, chosen)


def _mix(x: Tensor, chosen: Tensor, shares: Tensor, layers: list[Experts], activation: dict[str, Any]) -> Tensor:
    tokens, (first, second, *third) = x.flatten(0, -2), layers
    if len(chosen) != len(tokens):
        raise ValueError(f"the router has scores for {len(chosen)} tokens, but there are {len(tokens)}")
    if not len(tokens):
        return x.clone()
    if torch.is_autocast_enabled(x.device.type):  # neither a shader nor the grouped product follows it by itself
        tokens = tokens.to(torch.get_autocast_dtype(x.device.type))

    def feed_forward(product: Callable[[Experts, Tensor], Tensor], rows: Tensor) -> Tensor:
        hidden = _activate(product(first, rows), product(third[0], rows) if third else None, **activation)
        if (columns := second.weights.shape[2] * 8 // (second.bits or 8)) != hidden.shape[1]:
            raise ValueError(f"the second layer takes {columns} features, but the activation gives {hidden.shape[1]}")
        return product(second, hidden.to(rows.dtype))

    trains = wants_gradient(x, *(tensor for layer in layers for tensor in (layer.weights, layer.bias)))
    if not trains and all(layer.suits_each_route(chosen.numel()) for layer in layers):
        y = feed_forward(lambda layer, rows: product_by_route(layer, rows, chosen), tokens)
    else:
        routes = SortedRoutes(chosen, len(first.weights))
        rows = tokens.index_select(0, routes.order // chosen.shape[1])
        y = feed_forward(lambda layer, rows: product_by_expert(layer, rows, routes), rows)
        y = y.index_select(0, routes.order.argsort())
    return (y.unflatten(0, chosen.shape) * shares[..., None].to(y.dtype)).sum(1).view(x.shape).to(x.dtype)


def _are_transposed(x: Tensor, scores: Tensor, first: tuple[Tensor, int], second: tuple[Tensor, int]) -> bool:
    """Whether the first two layers, given with their bits, are declared as [experts, columns, features].

    Older files do so for the same memory, and files for CUDA do so for an order of their own.
    """
    (fc1, bits), (fc2, _), width = first, second, x.shape[-1]
    if fc1.ndim != 3 or fc2.ndim != 3 or scores.ndim != 2 or not len(fc1) == len(fc2) == scores.shape[1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (scores, fc1, fc2))
        raise ValueError(f"the router's scores and the layers, of shapes {shapes}, do not have the same experts")
    if fc1.shape[2] * 8 == width * bits and fc2.shape[1] == width:
        return False
    if fc1.shape[1] != width:
        raise ValueError(f"layers of shapes {list(fc1.shape)} and {list(fc2.shape)} do not fit {width} features")
    return True


@contrib_op("MoE", weights=("fc1", "fc2", "fc3", *_BIASES), waits=_WAITS, shapes=first_shape)
@with_attributes_of(_activate)
def mixture_of_experts(
    input: Tensor,
    router_probs: Tensor,
    fc1: Tensor,
    fc1_bias: Tensor | None,
    fc2: Tensor,
    fc2_bias: Tensor | None = None,
    fc3: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: Literal[0] = 0,
    **activation: Any,
) -> Tensor:
    """A mixture of float experts. `router_probs` holds logits, despite its name."""
    stored = [(fc1, fc1_bias), (fc2, fc2_bias), *([] if fc3 is None else [(fc3, fc3_bias)])]
    if _are_transposed(input, router_probs, (fc1, 8), (fc2, 8)):
        stored = [(weights.reshape(weights.mT.shape), bias) for weights, bias in stored]
    chosen, shares = _route(router_probs, k, normalize_routing_weights)
    return _mix(input, chosen, shares, [Experts(*each) for each in stored], activation)


def quantized_experts(
    codes: Tensor, scales: Tensor | None, zeros: Tensor | None, bias: Tensor | None, bits: int, block: int
) -> Experts:
    """One layer of QMoE, from its inputs. Without a `block`, each row has one scale."""
    (count, features, width), is_rowwise = codes.shape, scales is not None and scales.ndim == 2
    columns = width * 8 // bits
    if is_rowwise or not block:
        block = max(1 << (columns - 1).bit_length(), 16)
    blocks = -(-columns // block)
    if codes.dtype != torch.uint8 or block < 16 or block.bit_count() != 1:
        raise ValueError(
            f"the weights must be uint8, in blocks of a power of two from 16, not {codes.dtype} in {block}"
        )
    if scales is None or scales.numel() != count * features * blocks:
        raise ValueError(f"weights of shape {list(codes.shape)} need scales of shape {[count, features, blocks]}")
    if zeros is not None and zeros.ndim == 2:  # packed along the features, where blocks are packed along their row
        zeros = unpack(zeros, bits, False)[:, :features].reshape(count * features, 1).to(scales.dtype)
    elif zeros is not None:
        zeros = zeros.reshape(count * features, (blocks * bits + 7) // 8)
    return Experts(codes, bias, scales.reshape(count * features, blocks), zeros, block, bits)


@contrib_op("QMoE", weights=_BIASES, quantized=True, shader="matmul_nbits", waits=_WAITS, shapes=first_shape)
@with_attributes_of(_activate)
def quantized_mixture_of_experts(
    input: Tensor,
    router_probs: Tensor,
    fc1: Tensor,
    fc1_scales: Tensor,
    fc1_bias: Tensor | None,
    fc2: Tensor,
    fc2_scales: Tensor,
    fc2_bias: Tensor | None = None,
    fc3: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    fc1_zero_points: Tensor | None = None,
    fc2_zero_points: Tensor | None = None,
    fc3_zero_points: Tensor | None = None,
    router_weights: Tensor | None = None,
    *,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: _Bits = 4,
    fc1_expert_weight_bits: _Bits | None = None,
    fc2_expert_weight_bits: _Bits | None = None,
    fc3_expert_weight_bits: _Bits | None = None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: Literal["int"] = "int",
    use_sparse_mixer: Literal[0] = 0,
    weights_prepacked: Literal[-1, 0] = -1,
    **activation: Any,
) -> Tensor:
    """A mixture of quantised experts.

    The weights stay packed. As on onnxruntime's CPU, a token's shares from a softmax always sum to 1.
    """
    bits = [
        own or expert_weight_bits for own in (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)
    ]
    if _are_transposed(input, router_probs, (fc1, bits[0]), (fc2, bits[1])):
        raise ValueError(
            "the weights have the shape of those that are rearranged for CUDA. Build the model for the CPU or WebGPU"
        )
    stored = [
        (fc1, fc1_scales, fc1_zero_points, fc1_bias),
        (fc2, fc2_scales, fc2_zero_points, fc2_bias),
        *([] if fc3 is None else [(fc3, fc3_scales, fc3_zero_points, fc3_bias)]),
    ]
    if fc3 is not None and fc3.shape != (*fc1.shape[:2], input.shape[-1] * bits[2] // 8):  # the shader checks nothing
        raise ValueError(f"the third layer has shape {list(fc3.shape)}, and the first {list(fc1.shape)}")
    if wants_gradient(fc1_scales, fc2_scales, fc3_scales):
        raise ValueError("the experts' scales have no gradient. Load with dequantize=True to train the experts")
    layers = [quantized_experts(*tensors, width, block_size) for tensors, width in zip(stored, bits)]
    chosen, shares = _route(router_probs, k, normalize_routing_weights or router_weights is None, router_weights)
    return _mix(input, chosen, shares, layers, activation)
