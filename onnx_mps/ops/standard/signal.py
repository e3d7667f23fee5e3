"""Fourier transforms, their windows and the mel filter bank. ONNX keeps real and imaginary parts on a last axis."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import Float, Int, op, with_attributes_of

TorchTypes = Mapping[int, torch.dtype]


@op("DFT", since=20, axes="fourier")
def dft(input: Tensor, dft_length: Int | None = None, axis: Int = -2, *, inverse: int = 0, onesided: int = 0) -> Tensor:
    rank = input.dim()
    if not -rank <= axis < rank - 1 or axis == -1:
        raise ValueError(f"axis {axis} is not a signal axis of an input of rank {rank}")
    if dft_length is None:
        dft_length = 2 * (input.shape[axis] - 1) if inverse and onesided else input.shape[axis]
    return _transform(widen(input).movedim(axis, -2), dft_length, inverse, onesided).movedim(-2, axis).to(input.dtype)


@op("DFT", since=17, axes="fourier")
def dft_17(
    input: Tensor, dft_length: Int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(input, dft_length, axis, inverse=inverse, onesided=onesided)


@op("STFT", since=17, axes="batched")
def stft(
    signal: Tensor, frame_step: Int, window: Tensor | None = None, frame_length: Int | None = None, *, onesided: int = 1
) -> Tensor:
    if signal.dim() == 2:
        # torch's exporter leaves out the last axis of a real signal.
        signal = signal[..., None]
    if frame_length is None:
        frame_length = signal.shape[1] if window is None else window.shape[0]
    if window is not None and window.shape != (frame_length,):
        raise ValueError(f"the window has shape {list(window.shape)} but frame_length is {frame_length}")
    if signal.shape[1] < frame_length:
        return zeros_from((signal.shape[0], 0, frame_length // 2 + 1 if onesided else frame_length, 2), signal)
    frames = widen(signal).unfold(1, frame_length, frame_step).transpose(2, 3)
    if window is not None:
        frames = frames * window[:, None]
    # PyTorch exports a phase as Atan(imag / real), minus pi if real < 0 and imag <= 0. Exact zeros, which onnxruntime's
    # rounding does not leave, would make it NaN, or -pi for pi. This lifts them, and is far below any other rounding.
    lift = frames.detach().abs().amax((2, 3), keepdim=True) * torch.finfo(frames.dtype).eps ** 2
    return (_transform(frames, frame_length, 0, onesided) + lift).to(signal.dtype)


def _transform(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """The transform of [..., samples, 1 or 2] along the samples."""
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis must hold 1 (real) or 2 (complex) numbers, not {x.shape[-1]}")
    to_real = bool(inverse and onesided)
    bins = length // 2 + 1 if onesided and not inverse else length
    shape = (*x.shape[:-2], bins, 1 if to_real else 2)
    if x.numel() == 0 or length == 0:
        return zeros_from(shape, x)
    # One batch axis, with the samples last and already of their final length, is what every backend takes.
    rows = x.reshape(-1, *x.shape[-2:])
    rows = pad_constant(rows, [0, 0], [(length // 2 + 1 if to_real else length) - x.shape[-2], 0])
    real = x.shape[-1] == 1
    samples = rows[..., 0].contiguous() if real else torch.complex(rows[..., 0], rows[..., 1])
    if to_real:
        return torch.fft.irfft(samples, length).reshape(shape)
    if inverse:
        spectrum = torch.fft.ifft(samples)
    else:
        spectrum = torch.fft.rfft(samples) if real and onesided else torch.fft.fft(samples)[:, :bins]
    return torch.view_as_real(spectrum.resolve_conj()).reshape(shape)


def _cosine_window(
    coefficients: Sequence[float],
    size: int,
    *,
    output_datatype: int = TensorProto.FLOAT,
    periodic: int = 1,
    device: torch.device,
    torch_types: TorchTypes,
) -> Tensor:
    """The sum of `coefficients[k] * cos(k * angle)` over one turn."""
    dtype = torch_types[output_datatype]
    steps = torch.arange(size, dtype=torch.float64 if dtype == torch.float64 else torch.float32, device=device)
    angles = steps * math.tau / (size if periodic else size - 1)
    terms = [coefficient * (k * angles).cos() for k, coefficient in enumerate(coefficients[1:], 1)]
    return sum(terms[1:], terms[0] + coefficients[0]).to(dtype)


@op("HannWindow", since=17)
@with_attributes_of(_cosine_window)
def hann_window(size: Int, **attributes: Any) -> Tensor:
    return _cosine_window((0.5, -0.5), size, **attributes)


@op("BlackmanWindow", since=17)
@with_attributes_of(_cosine_window)
def blackman_window(size: Int, **attributes: Any) -> Tensor:
    return _cosine_window((0.42, -0.5, 0.08), size, **attributes)


@op("HammingWindow", since=17)
@with_attributes_of(_cosine_window)
def hamming_window_17(size: Int, **attributes: Any) -> Tensor:
    return _cosine_window((25 / 46, -21 / 46), size, **attributes)


@op("HammingWindow", since=29)
@with_attributes_of(_cosine_window)
def hamming_window(
    size: Int, *, alpha: float = 0.5400000214576721, beta: float = 0.46000000834465027, **attributes: Any
) -> Tensor:
    return _cosine_window((alpha, -beta), size, **attributes)


@op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Int,
    dft_length: Int,
    sample_rate: Int,
    lower_edge_hertz: Float,
    upper_edge_hertz: Float,
    *,
    output_datatype: int = TensorProto.FLOAT,
    device: torch.device,
    torch_types: TorchTypes,
) -> Tensor:
    """Triangles whose corners are evenly spaced in mel, and then rounded down to bins of the spectrum."""
    dtype, count = torch_types[output_datatype], num_mel_bins + 2
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lower_edge_hertz, upper_edge_hertz))
    hertz = [700 * (10 ** ((low + i * ((high - low) / count)) / 2595) - 1) for i in range(count)]
    # Rounding down needs float64, so the corners come from the host, as the inputs do.
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    corners = torch.tensor([(dft_length + 1) * f // sample_rate for f in hertz], dtype=wide, device=device)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    distance = torch.arange(dft_length // 2 + 1, dtype=wide, device=device)[:, None] - peak
    rise, fall = (peak - left).clamp(min=1), (right - peak).clamp(min=1)
    return torch.minimum((rise + distance) / rise, (fall - distance) / fall).clamp(min=0).to(dtype)
