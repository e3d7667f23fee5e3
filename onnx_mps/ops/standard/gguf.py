"""DequantizePacked: the block formats of GGUF files, decoded on the device, all blocks at once.

A decoder takes `b`, an int32 tensor [blocks, bytes a block], and gives float32 values in order, one block a row.
"""

from __future__ import annotations

import functools
import math
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.ops.helpers.narrow_floats import power_of_two
from onnx_mps.ops.registry import op


class _BlockType(NamedTuple):
    elements: int
    size: int
    decode: Callable[[Tensor], Tensor]


_FORMATS: dict[str, _BlockType] = {}

_LEVELS = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
}


def _format(name: str, elements: int, size: int) -> Callable[[Callable[[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    def register(decode: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        _FORMATS[f"gguf:{name}"] = _BlockType(elements, size, decode)
        return decode

    return register


def _build_table(name: str, device: torch.device) -> Tensor:
    if name in _LEVELS:
        return torch.tensor(_LEVELS[name], dtype=torch.float32, device=device)[:, None]
    codebook = tomllib.loads(Path(__file__).with_name("gguf_codebooks.toml").read_text())[name]
    rows = [[codebook["levels"][int(digit)] for digit in row] for row in codebook["rows"].split()]
    return torch.tensor(rows, dtype=torch.float32, device=device)


_kept_table = functools.cache(_build_table)


def _look_up(name: str, indices: Tensor) -> Tensor:
    table = (_build_table if torch.compiler.is_compiling() else _kept_table)(name, indices.device)
    return table.index_select(0, indices.flatten()).reshape(indices.shape[0], -1)


def _fields(words: Tensor, bits: int, count: int | None = None, group: int = 1) -> Tensor:
    """The bit fields of each word, lowest first; of every `group` words, all first fields come before the second."""
    shifts = torch.arange(0, bits * count if count else 8, bits, dtype=torch.int32, device=words.device)
    return ((words.unflatten(1, (-1, 1, group)) >> shifts[:, None]) & (2**bits - 1)).flatten(1)


def _words(b: Tensor, size: int) -> Tensor:
    """Little-endian integers of `size` bytes."""
    return functools.reduce(torch.bitwise_or, [b[:, i::size] << (8 * i) for i in range(size)])


def _as_half(word: Tensor) -> Tensor:
    return ((word ^ 0x8000) - 0x8000).to(torch.int16).view(torch.float16).float()


def _half(b: Tensor, at: int = 0) -> Tensor:
    return _as_half(_words(b[:, at : at + 2], 2))


def _signed(b: Tensor) -> Tensor:
    return (b ^ 0x80) - 0x80


def _scaled(scales: Tensor, values: Tensor, minimums: Tensor | None = None) -> Tensor:
    """Scale the values of each block.

    Each scale, and each minimum to subtract, serves an equal share of a block's values.
    """
    shares = scales[:, :, None] * values.unflatten(1, (scales.shape[1], -1))
    return (shares if minimums is None else shares - minimums[:, :, None]).flatten(1)


def _nibbles(b: Tensor, group: int = 16) -> Tensor:
    return _fields(b, 4, group=group)


def _five_bits(b: Tensor) -> Tensor:
    return _nibbles(b[:, 4:]) | (_fields(b[:, :4], 1) << 4)


_format("q1_0", 128, 18)(lambda b: _half(b) * (2 * _fields(b[:, 2:], 1) - 1))
_format("q2_0", 64, 18)(lambda b: _half(b) * (_fields(b[:, 2:], 2) - 1))
_format("q4_0", 32, 18)(lambda b: _half(b) * (_nibbles(b[:, 2:]) - 8))
_format("q4_1", 32, 20)(lambda b: _half(b) * _nibbles(b[:, 4:]) + _half(b, 2))
_format("q5_0", 32, 22)(lambda b: _half(b) * (_five_bits(b[:, 2:]) - 16))
_format("q5_1", 32, 24)(lambda b: _half(b) * _five_bits(b[:, 4:]) + _half(b, 2))
_format("q8_0", 32, 34)(lambda b: _half(b) * _signed(b[:, 2:]))
_format("q8_1", 32, 36)(lambda b: _half(b) * _signed(b[:, 4:]))
_format("q8_k", 256, 292)(lambda b: _words(b[:, :4], 4).view(torch.float32) * _signed(b[:, 4:260]))
_format("tq2_0", 256, 66)(lambda b: _half(b, 64) * (_fields(b[:, :64], 2, group=32) - 1))
_format("iq4_nl", 32, 18)(lambda b: _half(b) * _look_up("iq4", _nibbles(b[:, 2:])))


@_format("q2_k", 256, 84)
def _q2_k(b: Tensor) -> Tensor:
    return _scaled(_half(b, 80) * (b[:, :16] & 15), _fields(b[:, 16:80], 2, group=32), _half(b, 82) * (b[:, :16] >> 4))


@_format("q3_k", 256, 110)
def _q3_k(b: Tensor) -> Tensor:
    scales = _nibbles(b[:, 96:104], 8) | (_fields(b[:, 104:108], 2, group=4) << 4)
    codes = _fields(b[:, 32:96], 2, group=32) | (_fields(b[:, :32], 1, group=32) << 2)
    return _scaled(_half(b, 108) * (scales - 32), codes - 4)


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Tensor:
    first_scales, first_minimums, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat([first_scales & 63, (rest & 15) | (first_scales >> 6 << 4)], 1)
    minimums = torch.cat([first_minimums & 63, (rest >> 4) | (first_minimums >> 6 << 4)], 1)
    return _scaled(_half(b) * scales, codes, _half(b, 2) * minimums)


@_format("q4_k", 256, 144)
def _q4_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _nibbles(b[:, 16:], 32))


@_format("q5_k", 256, 176)
def _q5_k(b: Tensor) -> Tensor:
    return _with_six_bit_scales(b, _nibbles(b[:, 48:], 32) | (_fields(b[:, 16:48], 1, group=32) << 4))


@_format("q6_k", 256, 210)
def _q6_k(b: Tensor) -> Tensor:
    codes = _nibbles(b[:, :128], 64) | (_fields(b[:, 128:192], 2, group=32) << 4)
    return _scaled(_half(b, 208) * _signed(b[:, 192:208]), codes - 32)


@_format("tq1_0", 256, 54)
def _tq1_0(b: Tensor) -> Tensor:
    """Decode TQ1_0. A byte is a base-3 fraction of five digits, or four."""
    parts = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    shifted = torch.cat([part * 3**place for part, places in parts for place in range(places)], 1)
    return _half(b, 52) * ((((shifted & 255) * 3) >> 8) - 1)


@_format("mxfp4", 32, 17)
def _mxfp4(b: Tensor) -> Tensor:
    # The levels are doubled, so the scale is 2 ** (exponent - 128): in two factors, as it can be subnormal.
    exponent = b[:, :1]
    scale = power_of_two((exponent >> 1) - 64) * power_of_two(((exponent + 1) >> 1) - 64)
    return scale * _look_up("fp4", _nibbles(b[:, 1:]))


@_format("nvfp4", 64, 36)
def _nvfp4(b: Tensor) -> Tensor:
    exponent, fraction = (b[:, :4] >> 3) & 15, b[:, :4] & 7
    scales = (fraction + 8 * exponent.clamp(max=1)) * power_of_two(exponent.clamp(min=1) - 11)
    return _scaled(scales.masked_fill(b[:, :4] == 127, 0), _look_up("fp4", _nibbles(b[:, 4:], 8)))


@_format("iq4_xs", 256, 136)
def _iq4_xs(b: Tensor) -> Tensor:
    scales = _fields(b[:, 4:8], 4) | (_fields(b[:, 2:4], 2) << 4)
    return _scaled(_half(b) * (scales - 32), _look_up("iq4", _nibbles(b[:, 8:])))


def _with_signs(values: Tensor, sign_bytes: Tensor) -> Tensor:
    return values * (1 - 2 * _fields(sign_bytes, 1))


def _with_parity(seven_bits: Tensor) -> Tensor:
    """Add an eighth sign bit that makes the number of negative signs even."""
    parity = seven_bits
    for shift in (4, 2, 1):
        parity = parity ^ (parity >> shift)
    return seven_bits | ((parity & 1) << 7)


def _extra_extra_small(b: Tensor, codebook: str, indices: Tensor, details: Tensor, step: float) -> Tensor:
    """Decode one of the XXS formats. Each 32-bit word of `details` holds four sets of seven signs and a scale."""
    scales = _half(b) * (((details >> 28) & 15) + 0.5) * step
    return _with_signs(_scaled(scales, _look_up(codebook, indices)), _with_parity(_fields(details, 7, 4)))


@_format("iq2_xxs", 256, 66)
def _iq2_xxs(b: Tensor) -> Tensor:
    indices, details = (part.flatten(1) for part in b[:, 2:].unflatten(1, (8, 2, 4)).unbind(2))
    return _extra_extra_small(b, "iq2xxs_grid", indices, _words(details, 4), 0.25)


@_format("iq3_xxs", 256, 98)
def _iq3_xxs(b: Tensor) -> Tensor:
    return _extra_extra_small(b, "iq3xxs_grid", b[:, 2:66], _words(b[:, 66:], 4), 0.5)


@_format("iq2_xs", 256, 74)
def _iq2_xs(b: Tensor) -> Tensor:
    words, scales = _words(b[:, 2:66], 2), _half(b) * (_fields(b[:, 66:], 4) + 0.5) * 0.25
    return _with_signs(_scaled(scales, _look_up("iq2xs_grid", words & 511)), _with_parity(words >> 9))


@_format("iq2_s", 256, 82)
def _iq2_s(b: Tensor) -> Tensor:
    indices, scales = b[:, 2:34] | (_fields(b[:, 66:74], 2) << 8), _half(b) * (_fields(b[:, 74:], 4) + 0.5) * 0.25
    return _with_signs(_scaled(scales, _look_up("iq2s_grid", indices)), b[:, 34:66])


@_format("iq3_s", 256, 110)
def _iq3_s(b: Tensor) -> Tensor:
    indices, scales = b[:, 2:66] | (_fields(b[:, 66:74], 1) << 8), _half(b) * (2 * _fields(b[:, 106:], 4) + 1)
    return _with_signs(_scaled(scales, _look_up("iq3s_grid", indices)), b[:, 74:106])


def _shifted_ternary(indices: Tensor, negative: Tensor) -> Tensor:
    levels = _look_up("iq1s_grid", indices).unflatten(1, (negative.shape[1], -1))
    return (levels + (0.125 - 0.25 * negative.float())[:, :, None]).flatten(1)


@_format("iq1_s", 256, 50)
def _iq1_s(b: Tensor) -> Tensor:
    details = _words(b[:, 34:], 2)
    values = _shifted_ternary(b[:, 2:34] | (_fields(details, 3, 4) << 8), details >> 15)
    return _scaled(_half(b) * (2 * ((details >> 12) & 7) + 1), values)


@_format("iq1_m", 256, 56)
def _iq1_m(b: Tensor) -> Tensor:
    details, words = _fields(b[:, 32:48], 4), _words(b[:, 48:], 2)
    # The block's own scale is spread over the top nibbles of the four words.
    scale = _as_half(functools.reduce(torch.bitwise_or, [words[:, i : i + 1] >> 12 << (4 * i) for i in range(4)]))
    values = _shifted_ternary(b[:, :32] | ((details & 7) << 8), details >> 3)
    return _scaled(scale * (2 * _fields(words, 3, 4) + 1), values)


def _refuse(attributes: Attributes, input_types: Sequence[int | None]) -> str | None:
    name, shape = attributes.get("format"), list(attributes.get("shape", ()))
    if name not in _FORMATS:
        return f"format {name!r} is unknown"
    if not shape or min(shape) < 0 or shape[-1] % _FORMATS[name].elements:
        return f"shape {shape} does not end in whole blocks of {_FORMATS[name].elements} elements"
    return None


@op("DequantizePacked", refuse=_refuse, quantized=True)
def dequantize_packed(
    x: Tensor,
    *,
    format: str,
    shape: Sequence[int],
    output_dtype: int = TensorProto.FLOAT,
    torch_types: Mapping[int, torch.dtype],
) -> Tensor:
    elements, size, decode = _FORMATS[format]
    blocks = math.prod(shape) // elements
    if x.dtype != torch.uint8 or x.shape != (blocks * size,):
        raise ValueError(f"{format} of shape {list(shape)} takes {blocks * size} bytes, not {x.dtype}{list(x.shape)}")
    if blocks == 0:
        return x.new_empty(shape, dtype=torch_types[output_dtype])
    return decode(x.reshape(blocks, size).int()).to(torch_types[output_dtype]).reshape(shape)
