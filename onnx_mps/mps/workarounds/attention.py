"""Scaled dot-product attention that is safe on mps.

Rows that see no key are zeroed by torch itself, on mps since https://github.com/pytorch/pytorch/pull/157727
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.matmul import LONG_SUM, matmul

# Adding a penalty this large to a float32 score leaves nothing of the score.
DROWNING = -1e9


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """Attention on [batch, heads, sequence, size]; `k` and `v` may have fewer heads, each shared by a group.

    `mask` broadcasts to the scores: booleans keep what is true, floats are added. `is_causal` lets query i see the keys
    up to i, and may be combined with a mask. A row that sees no key (all false, all -inf, or no keys) gives zeros on
    every device, and zero gradients. A float mask that may drown a whole row must first go through `level_mask`.
    """
    if q.numel() == 0 or v.numel() == 0:
        return zeros_from((*q.shape[:-1], v.shape[-1]), q, k, v)
    if q.is_mps and _is_too_long(q, k, v, mask):
        mask = _with_causal(mask, q, k) if is_causal else mask
        return weigh_values(F.dropout(masked_softmax(apply_mask(scores(q, k, scale), mask)), dropout_p), v)
    # No backend takes `is_causal` beside a mask.
    if is_causal and (
        mask is not None or (faults.HALF_CAUSAL_ATTENTION.present and q.is_mps and q.dtype != torch.float32)
    ):
        mask, is_causal = _with_causal(mask, q, k), False

    return call_kernel(
        q, k, v, None if mask is None else _kernel_mask(mask, q, k.shape[2]), scale, is_causal, dropout_p
    )


def call_kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, is_causal: bool, dropout_p: float = 0.0
) -> Tensor:
    """torch's attention, for operands that need none of the care that `attention` takes."""
    grouped = True if q.shape[1] != k.shape[1] else False  # noqa: SIM210  (torch.compile keeps `bool(...)` symbolic)
    if grouped and q.is_cuda and (mask is not None or q.dtype == torch.float32):
        # The CUDA kernel that serves these cases takes no groups, and the fallback builds the whole score matrix.
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout_p, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


def level_mask(mask: Tensor, *, blind_rows_are_zero: int = 0) -> tuple[Tensor, Tensor | None]:
    """An additive mask under which fused attention treats a fully masked row as Softmax does.

    Softmax gives NaN for a row of -inf, where the kernels give zeros. For a row of huge finite penalties it gives equal
    weights, where the kernels overflow, and their backward pass loses the row's sum.
    Where the new mask no longer drowns the scores of such rows, a second result tells the other rows from them.
    """
    if mask.numel() == 0:
        return mask, None
    lowest = torch.finfo(mask.dtype).min
    peak = mask.detach().amax(-1, keepdim=True)
    if blind_rows_are_zero:
        peak = peak.clamp_min(lowest)
    if not (torch.is_grad_enabled() or mask.dtype == torch.float16 or torch.is_autocast_enabled(mask.device.type)):
        # A row of huge penalties loses half of the smallest. A row of -inf becomes NaN, unless it is to give zeros.
        return mask.sub(peak.hardshrink(-lowest / 2), alpha=0.5), None
    drowning = -(DROWNING**2) if mask.dtype == torch.float64 else max(DROWNING, lowest / 2)
    return mask - peak, peak > drowning


def attention_under_any_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, scale: float | None, is_causal: bool
) -> Tensor:
    """`attention`, where a row of huge finite penalties weighs all its keys equally."""
    if mask is not None and mask.is_floating_point():
        if is_causal:
            mask, is_causal = _with_causal(mask, q, k), False
        mask, live_rows = level_mask(mask, blind_rows_are_zero=1)
        q = q if live_rows is None else q * live_rows
    return attention(q, k, v, mask, scale=scale, is_causal=is_causal)


def _is_too_long(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether an axis is too long for torch's attention on mps.

    Where the fused kernel is right, its backward pass still multiplies matrices over the whole sequence.
    """
    if not faults.LONG_ATTENTION.present:
        learns = q.requires_grad or k.requires_grad or v.requires_grad or (mask is not None and mask.requires_grad)
        if not (learns and torch.is_grad_enabled()):
            return False
    return any(size >= LONG_SUM for size in (*q.shape[2:], *v.shape[2:]))


def _with_causal(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    return restrict(mask, torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril())


def _kernel_mask(mask: Tensor, q: Tensor, keys: int) -> Tensor:
    """The mask in the form that all fused kernels take: of rank 4, with an entry for each key."""
    if mask.dtype != torch.bool:
        mask = mask if mask.dtype == q.dtype else mask.to(q.dtype)
    elif q.is_mps or (q.is_cuda and q.dtype != torch.float32):
        # cuDNN turns false into a finite penalty, under which a row that sees no key is not zero.
        mask = mask.to(q.dtype).log()  # 0 and -inf are the logarithms of true and false
    if mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    return mask if mask.shape[3] == keys else mask.expand(-1, -1, -1, keys).contiguous()


def restrict(mask: Tensor | None, allowed: Tensor) -> Tensor:
    """A mask that also hides where the boolean `allowed` is false."""
    if mask is None:
        return allowed
    return mask & allowed if mask.dtype == torch.bool else apply_mask(mask, allowed)


def apply_mask(logits: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return logits
    return logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask


def scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """The scaled products of queries and keys, [batch, heads, queries, keys], in float32 or wider."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scaled = q.to(wide) * (q.shape[-1] ** -0.5 if scale is None else scale)
    return _grouped_product(scaled, k.to(wide).transpose(2, 3))


def masked_softmax(logits: Tensor) -> Tensor:
    """Softmax over the last axis that gives zeros for a row of -inf."""
    if logits.numel() == 0:
        return logits
    blind = logits.amax(-1, keepdim=True) == -torch.inf
    return logits.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def weigh_values(weights: Tensor, v: Tensor) -> Tensor:
    """Multiply attention weights, [batch, heads, queries, keys], by the values, and give the type of the values."""
    return _grouped_product(weights, v.to(weights.dtype)).to(v.dtype)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` where consecutive heads of `a` share one head of `b`, without repeating `b`."""
    batch, heads, rows, inner = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, inner)
    return matmul(stacked, b).reshape(batch, heads, rows, b.shape[3])
