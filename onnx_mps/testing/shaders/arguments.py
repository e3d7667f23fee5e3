"""The calling convention of `torch.mps.compile_shader`, plus the checks against the signature that it leaves out."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CASTS = {"fp16": torch.float16, "bf16": torch.bfloat16, "int32": torch.int32, "int16": torch.int16,
         "int8": torch.int8, "uint8": torch.uint8}  # fmt: skip
MAX_INLINE_BYTES = 4096
# Packed bytes may be read as words, and torch can hardly compute in the wide unsigned types.
ALSO_ACCEPTED = {
    "uint8": ["bool"],
    "uint16": ["int16", "uint8"],
    "uint32": ["int32", "uint8"],
    "uint64": ["int64", "uint8"],
    "float16": ["complex32"],
    "float32": ["complex64"],
}


class BufferLayout(ctypes.Structure):
    """What the C++ compiler found a buffer parameter to be. Mirrors BufferLayout in entry.h."""

    _fields_ = (
        ("dtype", ctypes.c_char_p),
        ("least_bytes", ctypes.c_size_t),
        ("alignment", ctypes.c_size_t),
        ("writable", ctypes.c_bool),
    )


def bind(argument: Any, cast: str | None, layout: BufferLayout, *, any_strides: bool) -> Tensor:
    """The tensor whose memory the shader receives for this argument."""
    if isinstance(argument, Tensor) and argument.is_mps:
        if not (any_strides or argument.is_contiguous()) or argument.is_conj() or argument.is_neg():
            raise RuntimeError("the tensor is not contiguous, and a shader sees only its memory")
        buffer = argument
    else:
        buffer = _by_value(argument, cast)
        if layout.writable:
            raise RuntimeError("it is passed by value, so the parameter must be constant")
        if buffer.nbytes > MAX_INLINE_BYTES:
            raise RuntimeError(f"{buffer.nbytes} bytes are passed by value, and Metal allows {MAX_INLINE_BYTES}")
    wanted, given = layout.dtype.decode(), str(buffer.dtype).removeprefix("torch.")
    if wanted and given not in [wanted, *ALSO_ACCEPTED.get(wanted, [])]:
        raise RuntimeError(f"the shader reads {wanted}, but {given} is passed")
    if buffer.nbytes < layout.least_bytes:
        raise RuntimeError(f"the shader reads {layout.least_bytes} bytes, but {buffer.nbytes} are passed")
    if buffer.data_ptr() % layout.alignment:
        raise RuntimeError(f"the tensor does not start at a multiple of {layout.alignment} bytes")
    return buffer


def _by_value(argument: Any, cast: str | None) -> Tensor:
    if isinstance(argument, Tensor):
        if not argument.is_cpu or argument.dim():
            raise RuntimeError("a tensor must be on mps, or on the CPU with no dimensions")
        return argument.float() if argument.dtype == torch.float64 else argument
    values = argument if isinstance(argument, (list, tuple)) else [argument]
    if not values:
        raise RuntimeError("the list is empty")
    kinds = (int, float) if isinstance(values[0], float) else int
    if not all(isinstance(value, kinds) for value in values):
        raise RuntimeError(f"expected a tensor, a number or a list of numbers of one kind, not {argument!r}")
    if cast is not None and cast not in CASTS:
        raise RuntimeError(f"unknown cast {cast!r}; there are {', '.join(CASTS)}")
    default = torch.int64 if kinds is int else torch.float32
    return torch.tensor(values, dtype=default if cast is None else CASTS[cast], device="cpu")


def grid(
    threads: int | Sequence[int], group_size: int | Sequence[int] | None, limit: int
) -> tuple[list[int], list[int]]:
    """The total thread counts and the threadgroup's size, on three axes each."""
    total = [threads] if isinstance(threads, int) else list(threads)
    if not 1 <= len(total) <= 3 or not all(0 < count < 2**32 for count in total):
        raise RuntimeError(f"threads must be one to three positive 32-bit numbers, not {threads}")
    if group_size is None:
        group = [min(total[0], limit)] if len(total) == 1 else [limit, 1, 1][: len(total)]
    else:
        group = [group_size] if isinstance(group_size, int) else list(group_size)
    if len(group) != len(total):
        raise RuntimeError(f"group_size {group_size} and threads {threads} differ in rank")
    if min(group) < 1 or math.prod(group) > limit:
        raise RuntimeError(f"group_size {group_size} must hold between 1 and {limit} threads")
    padding = [1] * (3 - len(total))
    return total + padding, group + padding
