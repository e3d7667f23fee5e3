"""What translated code calls besides operators. The pickle of an edited fx graph refers to these by name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, FLOAT8_VIEWS, TORCH_TYPES, Packed
from onnx_mps.mps.kernels.watching import is_watched
from onnx_mps.mps.kernels.write_table import LONGEST_TABLE, write_table
from onnx_mps.torch_internals import are_transforms_active

# Up to this many fills cost less than a copy from the host, which drains the device's queue.
_MOST_FILLS = 16
_FILLABLE = (torch.int64, torch.int32, torch.bool, torch.float32, torch.float16, torch.bfloat16)


def current_types(*anchors: Tensor) -> dict[int, torch.dtype]:
    """The dtype in which a module now holds each ONNX type.

    The anchors are buffers, one for each float type, so they show what `.half()` made of it.
    """
    return {**TORCH_TYPES, **{code: anchor.dtype for code, anchor in zip(CONVERTIBLE_FLOATS, anchors)}}


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The dtype for values that half precision must not narrow: `dtype`, or float32 if that is wider."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def wide_types(*anchors: Tensor) -> dict[int, torch.dtype]:
    return current_types(*anchors) | {CONVERTIBLE_FLOATS[0]: wide_type(anchors[0].dtype)}


def without_autocast(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    device = next((x.device.type for x in arguments if isinstance(x, Tensor)), "meta")
    if device == "meta" or not torch.is_autocast_enabled(device):
        return function(*arguments, **keywords)
    with torch.autocast(device, enabled=False):
        return function(*arguments, **keywords)


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def narrow_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast an additive mask to `dtype`, so that a row which is wholly masked stays finite."""
    return mask if mask.dtype == dtype else mask.clamp_min(torch.finfo(dtype).min).to(dtype)


def move(value: Any, device: torch.device | str, dtype: torch.dtype | None) -> Any:
    if isinstance(value, list):
        return [move(item, device, dtype) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.dtype == dtype and value.device == device:
        return value
    # Two steps, so that float64 is never asked of a device that lacks it.
    if value.dtype == torch.float64:
        return value.to(dtype=dtype).to(device)
    return value.to(device).to(dtype=dtype)


def place_small(tensor: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """Put a result of host arithmetic on the device, without an upload where it is small enough."""
    fillable = 0 < tensor.numel() <= LONGEST_TABLE and tensor.dtype in _FILLABLE and not tensor.requires_grad
    if device.type == "cpu" or torch.compiler.is_compiling() or not fillable:
        return move(tensor, device, dtype)
    return fill(to_list(tensor.to(dtype=dtype)), tensor.shape, device, dtype or tensor.dtype)


def fill(items: Sequence[Any], shape: Sequence[int], device: torch.device | str, dtype: torch.dtype) -> Tensor:
    if len(items) == 1:
        return torch.full(shape, items[0], device=device, dtype=dtype)
    if 0 < len(items) <= LONGEST_TABLE and str(device) != "cpu":
        like = torch.empty(1, device=device, dtype=dtype if dtype.is_floating_point else torch.int64)
        if like.is_mps and not is_watched(()):
            lists = ([], list(map(float, items))) if dtype.is_floating_point else (list(map(int, items)), [])
            return write_table(like, *lists).to(dtype).reshape(shape)
        if len(items) <= _MOST_FILLS:
            return torch.stack([torch.full((), item, device=device, dtype=dtype) for item in items]).reshape(shape)
    return torch.tensor(items, device=device, dtype=dtype).reshape(shape)


def host_operand(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Any:
    """A host scalar as an operand of device arithmetic: a Python number where possible.

    It stays a tensor under a tracer, which cannot read it, and where it needs a gradient.
    """
    if torch.compiler.is_compiling() or tensor.requires_grad:
        return move(tensor, device, dtype)
    return tensor.item()


def copy_of(value: Any) -> Any:
    if isinstance(value, list):
        return [copy_of(item) for item in value]
    return value.clone() if isinstance(value, Tensor) else value if value is None else value.copy()


def apart_from(value: Any, others: Sequence[Any]) -> Any:
    """Copy a value as far as it shares memory with one of the others, or a sequence's items with each other."""
    if isinstance(value, list):
        return [apart_from(item, [*others, *value[:index]]) for index, item in enumerate(value)]
    flat = [item for other in others for item in (other if isinstance(other, list) else [other])]
    return copy_of(value) if any(_may_overlap(value, other) for other in flat) else value


def _may_overlap(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.may_share_memory(first, second)
    # A tracer or vmap has no memory to compare.
    if torch.compiler.is_compiling() or are_transforms_active():
        return True
    return first.untyped_storage() is second.untyped_storage()


def to_list(tensor: Tensor) -> list[Any]:
    return tensor.reshape(-1).tolist()


def to_number(tensor: Tensor) -> Any:
    return tensor.item()


def sizes(value: Any, start: int | None, end: int | None) -> list[int]:
    return list(value.shape[start:end])


def size_tensor(sizes: Sequence[int]) -> Tensor:
    return torch.tensor(sizes, dtype=torch.int64, device="cpu")


def element_count(value: Any) -> int:
    return value.numel() if isinstance(value, Tensor) else value.size


def length(sequence: list[Any]) -> int:
    return len(sequence)


def is_present(optional: Any) -> bool:
    return optional is not None


def divide_toward_zero(a: int, b: int) -> int:
    if b < 0:
        a, b = -a, -b
    return a // b if a >= 0 else -(-a // b)


def smaller(a: int, b: int) -> int:
    """The smaller of two sizes.

    torch.export replaces `min` and `max` while it traces, which reaches only code that looks them up by name.
    """
    return min(a, b)


def larger(a: int, b: int) -> int:
    return max(a, b)


def choose(condition: bool, if_true: int, if_false: int) -> int:
    return if_true if condition else if_false


def packed(data: Tensor, shape: tuple[int, ...], onnx_type: int) -> Packed:
    return Packed(data, shape, onnx_type)


def unpacked(data: Tensor, shape: tuple[int, ...], onnx_type: int) -> Tensor:
    return Packed(data, shape, onnx_type).unpack()


def as_float8(codes: Tensor, onnx_type: int) -> Tensor:
    return (codes.cpu() if codes.is_mps else codes).view(FLOAT8_VIEWS[onnx_type])
