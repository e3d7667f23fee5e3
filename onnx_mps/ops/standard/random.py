"""Random operators. A node with a seed gives the same numbers at every call; others follow `torch.manual_seed`."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS
from onnx_mps.ops.helpers.narrow_floats import decode_if_coded, encode
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import Int, TensorOrNumber, op

Types = Mapping[int, torch.dtype]


def _generator(seed: float | None, device: torch.device) -> torch.Generator | None:
    if seed is None:
        return None
    # Seeds are floats, and 0.1 must differ from 0.2. Some generators read only the low 32 bits.
    high, low = struct.unpack(">II", struct.pack(">d", seed))
    return torch.Generator(device).manual_seed(high ^ low)


def _uniform(shape: Sequence[int], seed: float | None, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=device).uniform_(generator=_generator(seed, device))


@op("RandomNormal", random=True)
def random_normal(
    *,
    shape: list[int],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    device: torch.device,
    torch_types: Types,
) -> Tensor:
    result = torch.empty(shape, dtype=torch_types[dtype], device=device)
    return result.normal_(mean, scale, generator=_generator(seed, device))


@op("RandomUniform", random=True)
def random_uniform(
    *,
    shape: list[int],
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    device: torch.device,
    torch_types: Types,
) -> Tensor:
    result = torch.empty(shape, dtype=torch_types[dtype], device=device)
    return result.uniform_(low, high, generator=_generator(seed, device))


@op("RandomNormalLike", random=True, axes="broadcast")
def random_normal_like(
    x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float | None = None, torch_types: Types
) -> Tensor:
    result = x.new_empty(x.shape, dtype=torch_types[dtype] if dtype else x.dtype)
    return result.normal_(mean, scale, generator=_generator(seed, x.device))


@op("RandomUniformLike", random=True, axes="broadcast")
def random_uniform_like(
    x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float | None = None, torch_types: Types
) -> Tensor:
    result = x.new_empty(x.shape, dtype=torch_types[dtype] if dtype else x.dtype)
    return result.uniform_(low, high, generator=_generator(seed, x.device))


@op("Bernoulli", random=True, axes="broadcast")
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float | None = None, torch_types: Types) -> Tensor:
    return (_uniform(x.shape, seed, x.device) < x).to(torch_types[dtype] if dtype else x.dtype)


@op("Multinomial", random=True, axes="batched")
def multinomial(
    x: Tensor, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None, torch_types: Types
) -> Tensor:
    if x.shape[0] == 0:
        return x.new_zeros(0, sample_size, dtype=torch_types[dtype])
    # torch.multinomial reads its input on the host to validate it.
    bounds = widen(x.detach()).softmax(1).cumsum(1).contiguous()
    draws = (1 - _uniform((x.shape[0], sample_size), seed, x.device)) * bounds[:, -1:]
    return torch.searchsorted(bounds, draws).to(torch_types[dtype])


@op("Dropout", outputs=2, random=True, axes="broadcast")
def dropout(
    data: Tensor,
    ratio: TensorOrNumber | None = None,
    training_mode: Int | None = None,
    *,
    seed: int | None = None,
    input_types: tuple[int | None, ...],
    opset: int,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, Tensor | None]:
    if not training_mode:
        mask_type = torch.bool if opset >= 10 else data.dtype
        return data, torch.ones_like(data, dtype=mask_type) if any(wanted[1:]) else None
    if isinstance(ratio, Tensor):
        ratio = decode_if_coded(ratio, input_types[1])
    elif ratio is None:
        ratio = 0.5
    data_type = input_types[0] or TensorProto.UNDEFINED
    values = decode_if_coded(data, data_type)
    mask = _uniform(data.shape, seed, data.device) >= ratio
    kept = (values * mask / (1 - ratio)).to(values.dtype)
    return encode(kept, data_type) if data_type in CODED_FLOATS else kept, mask
