"""Operators that are one kernel on a Mac, but that other builds of torch take apart before any kernel sees them."""

from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.workarounds.faults import current_system
from onnx_mps.testing.device import kernel
from onnx_mps.testing.device.call import OperatorCall
from onnx_mps.testing.device.costs import without_graphs
from onnx_mps.testing.device.rules import enforce

aten = torch.ops.aten
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_traced(x):
        enforce("linear", OperatorCall(aten.linear.default, (x, weight, bias), {}, [x, weight]))
        # A Mac's kernel meets neither the rules for empty products nor those for bmm.
        if x.numel() == 0 and weight.dim() == 2:
            product = (x.unsqueeze(-2) * weight).sum(-1)
            return product if bias is None else product + bias
        if x.is_contiguous() and weight.is_contiguous() and (bias is None or bias.is_contiguous()):
            with without_graphs():
                return aten.linear.default._op_dk(_COMPOSITE, x, weight, bias)
        if x.dim() > 2:
            x = x.contiguous()
    return aten.linear.default._op_dk(_COMPOSITE, x, weight, bias)


def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, epsilon: float | None = None) -> Tensor:
    """`rms_norm`, as one kernel if it has a weight of the input's dtype and no gradient to compute."""
    if weight is None or weight.dtype != x.dtype or _is_traced(x) or wants_gradient(x, weight):
        return aten._fused_rms_norm.default._op_dk(_COMPOSITE, x, shape, weight, epsilon)[0]
    return kernel.run("_fused_rms_norm", x.contiguous(), shape, weight, epsilon)[0]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention as one fused kernel, except with dropout, or with gradients before torch 2.16."""
    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    arguments = (q, k, v, mask, dropout, is_causal)
    enforce(
        "scaled_dot_product_attention", OperatorCall(aten.scaled_dot_product_attention.default, arguments, {}, tensors)
    )
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("virtual mps: query, key and value must have the same dtype")
    mask = None if mask is None else _as_penalties(mask, q)
    learns = wants_gradient(*tensors)
    if dropout or _is_traced(q) or (learns and current_system().torch < (2, 16)):
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, is_causal, **options)[0]
    # The kernels take any strides but the last.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    if learns:
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, is_causal, scale=scale)[0]
    fused = aten._scaled_dot_product_attention_math_for_mps
    return fused(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


def decomposed_attention(original: Any, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Attention as its parts, for `vmap` and exporters. Before 2.16, torch on Linux cannot take it apart on mps."""
    if not q.is_mps:
        return original.call_boxed(torch._C.DispatchKeySet(torch.DispatchKey.CPU), q, *args, **kwargs)
    k, v, *rest = args
    if rest and rest[0] is not None:
        rest[0] = _as_penalties(rest[0], q)
    return aten._scaled_dot_product_attention_math(q, k, v, *rest, **kwargs)[0]


def _as_penalties(mask: Tensor, q: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=q.dtype, device=q.device))


def attention_backward(
    gradient: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    result: Tensor,
    log_sum_exp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    """Attention's backward pass.

    As on a Mac, it rebuilds the scores with matrix products, which meet the rules and are counted.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    groups = q.shape[-3] // k.shape[-3] if q.dim() > 2 and k.dim() > 2 else 1
    keys, values = (x.repeat_interleave(groups, -3).float() if groups > 1 else x.float() for x in (k, v))
    queries, gradient = q.float(), gradient.float()
    scores = queries @ keys.mT * scale
    if mask is not None:
        scores = scores + mask
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = aten._safe_softmax(scores, -1)
    of_scores = weights * (gradient @ values.mT - (gradient * result).sum(-1, keepdim=True))
    of_keys, of_values = of_scores.mT @ queries * scale, weights.mT @ gradient
    if groups > 1:
        of_keys, of_values = (x.unflatten(-3, (-1, groups)).sum(-3) for x in (of_keys, of_values))
    pairs = zip((of_scores @ keys * scale, of_keys, of_values, of_scores), (q, k, v, mask))
    return tuple(
        found.sum_to_size(x.shape).to(x.dtype) if needed and x is not None else None
        for (found, x), needed in zip(pairs, wanted)
    )


def _is_traced(x: Tensor) -> bool:
    """Whether `x` is being traced, so that looking at its sizes would fix them in the trace."""
    return type(x) not in (Tensor, torch.nn.Parameter) or torch.jit.is_tracing()
