"""CPU versions of the MPS kernels that torch's own CPU kernels do not cover."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds.unsigned import from_bits, to_bits

aten = torch.ops.aten


def attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """Attention in float32, so that results lack the CPU kernel's rounding of the weights to half precision."""
    wide: list[Any] = [a.float() if isinstance(a, Tensor) and a.is_floating_point() else a for a in args]
    result = F.scaled_dot_product_attention(*wide, **kwargs).to(args[0].dtype).contiguous()
    return result, result.new_empty(0)


def efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: bool, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    """Attention with placeholders for its further results, which the backward pass in composites.py does not read."""
    grouped = q.dim() > 2 and q.shape[-3] != k.shape[-3]
    result, unused = attention(q, k, v, mask, *args, **kwargs, enable_gqa=grouped)
    return result, unused.float(), torch.tensor(0), torch.tensor(0)


def rms_norm(x: Tensor, shape: list[int], weight: Tensor, epsilon: float | None) -> tuple[Tensor, Tensor]:
    return F.rms_norm(x, shape, weight, epsilon), x.new_empty(0)


def batch_norm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Batch normalisation in float32, as Metal computes it.

    The CPU kernel would round the batch's statistics to half precision.
    """
    *tensors, training, momentum, epsilon = args
    if all(t is None or t.dtype == torch.float32 for t in tensors):
        return aten.native_batch_norm(x, *args)
    wide = [None if t is None else t.float() for t in tensors]
    results = aten.native_batch_norm(x.float(), *wide, training, momentum, epsilon)
    for running, updated in zip(tensors[2:], wide[2:]):
        if training and running is not None:
            running.copy_(updated)
    return tuple(result.to(x.dtype) for result in results)


def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Dropout that draws from the device's generator, where the CPU kernel would draw from the CPU's."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=torch.ops.virtual_mps.host_generator(None))
    return x * keep * (1 / (1 - p) if p < 1 else 0), keep


def group_norm(x: Tensor, *args: Any) -> Any:
    return aten.native_group_norm(x.contiguous(), *args)


def group_norm_backward(gradient: Tensor, x: Tensor, *args: Any) -> Any:
    return aten.native_group_norm_backward(gradient.contiguous(), x.contiguous(), *args)


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return from_bits(to_bits(x).index_select(dim, index), x.dtype)


def pack_int4(weight: Tensor, inner_tiles: int) -> Tensor:
    """Pack 4-bit weights. The packed layout is private to the backend, so here the bytes keep their order."""
    rows, columns = weight.shape[0], 2 * weight.shape[1]
    return weight.contiguous().view(torch.int32).view(rows // 8, columns // (16 * inner_tiles), 32, inner_tiles // 2)


def int4_product(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    if group not in (32, 64, 128, 256) or x.dim() != 2 or not x.is_contiguous():
        raise RuntimeError("virtual mps: _weight_int4pack_mm takes a contiguous matrix and groups of 32 to 256")
    pairs = packed.view(torch.uint8).view(8 * packed.shape[0], -1)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).view(len(pairs), -1, group)
    scales, zeros = scales_and_zeros.float().permute(2, 1, 0).unsqueeze(-1)
    return F.linear(x.float(), ((codes - 8.0) * scales + zeros).flatten(1)).to(x.dtype)


SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_attention_math_for_mps": attention,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_fused_rms_norm": rms_norm,
    "native_batch_norm": batch_norm,
    "_efficientzerotensor": aten.zeros.default,  # the CPU's has no memory to lend
    "native_dropout": dropout,
    "native_group_norm": group_norm,
    "native_group_norm_backward": group_norm_backward,
    "index_select": index_select,
    "_convert_weight_to_int4pack": pack_int4,
    "_weight_int4pack_mm": int4_product,
}
