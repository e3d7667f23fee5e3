"""Makes a tensor of a short list of numbers in one launch. A copy from the host would drain the device's queue."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.library import Library

LONGEST_TABLE = 64


def _twin(like: Tensor, integers: list[int], floats: list[float]) -> Tensor:
    """A tensor of `floats` if `like` is of floats, and otherwise of `integers`, for which `like` must be int64."""
    items = floats if like.is_floating_point() else integers
    return torch.stack([like.new_full((), item) for item in items])


def _launch(library: Library, like: Tensor, integers: list[int], floats: list[float]) -> Tensor:
    write, items = (library.write_float_table, floats) if like.is_floating_point() else (library.write_table, integers)
    table = like.new_empty(len(items))
    write(table, items, threads=len(items))
    return table


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    yield torch.zeros(1, dtype=dtype), [], torch.randn(5, generator=generator).tolist()
    yield torch.zeros(1, dtype=torch.int64), [3, -1, 2**40], []


write_table = built_in_kernel("write_table", _launch, _twin, _probe)
