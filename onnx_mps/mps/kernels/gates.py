"""The gate arithmetic of one LSTM or GRU step.

States are `[directions, batch, hidden]`. `projected` and `recurrent` hold the input's and the state's share of the
gates, side by side in ONNX's order. `kinds` are indices into `ACTIVATIONS`; `reals` is the clip (infinite for none),
then alpha and beta of each activation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import INFINITIES, Cases, built_in_kernel, normals, widened
from onnx_mps.mps.kernels.dynamic_quantize import dynamic_range
from onnx_mps.mps.kernels.integers import GROUP
from onnx_mps.mps.kernels.library import Library
from onnx_mps.mps.workarounds.matmul import matmul


class Activation(NamedTuple):
    """An activation function of a gate.

    `defaults` has a value for alpha if the function takes it, and then one for beta if it takes that too.
    """

    name: str
    function: Callable[[Tensor, float, float], Tensor]
    defaults: tuple[float, ...] = ()


ACTIVATIONS = (
    Activation("sigmoid", lambda x, alpha, beta: x.sigmoid()),
    Activation("tanh", lambda x, alpha, beta: x.tanh()),
    Activation("relu", lambda x, alpha, beta: x.relu()),
    Activation("affine", lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    Activation("leakyrelu", lambda x, alpha, beta: F.leaky_relu(x, alpha), (0.01,)),
    Activation("thresholdedrelu", lambda x, alpha, beta: x.masked_fill(x < alpha, 0), (1.0,)),
    Activation("scaledtanh", lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
    Activation("hardsigmoid", lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), (0.2, 0.5)),
    Activation("elu", lambda x, alpha, beta: F.elu(x, alpha), (1.0,)),
    Activation("softsign", lambda x, alpha, beta: F.softsign(x)),
    Activation("softplus", lambda x, alpha, beta: F.softplus(x, threshold=40)),
)


def _activate(x: Tensor, which: int, kinds: list[int], reals: list[float]) -> Tensor:
    return ACTIVATIONS[kinds[which]].function(x, reals[1 + 2 * which], reals[2 + 2 * which])


def gate(x: Tensor, which: int, kinds: list[int], reals: list[float]) -> Tensor:
    """Clip, then apply activation number `which`."""
    return _activate(x if reals[0] == math.inf else x.clamp(-reals[0], reals[0]), which, kinds, reals)


def _lstm_twin(
    cell: Tensor,
    projected: Tensor,
    recurrent: Tensor,
    peepholes: Tensor | None,
    kinds: list[int],
    reals: list[float],
    input_forget: bool,
) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states. As in onnxruntime, the clip bounds the gates' sums and not the cell."""
    sums, width = widened(projected) + recurrent, cell.shape[-1]
    if peepholes is None:
        entering, output, forget = gate(sums[..., : 3 * width], 0, kinds, reals).chunk(3, -1)
    else:
        peep_entering, peep_output, peep_forget = peepholes[:, None].chunk(3, -1)
        entering, output, forget, _ = sums.chunk(4, -1)
        entering = gate(entering.addcmul(peep_entering, cell), 0, kinds, reals)
        forget = gate(forget.addcmul(peep_forget, cell), 0, kinds, reals)
    kept = (1 - entering if input_forget else forget) * cell
    new_cell = kept.addcmul(entering, gate(sums[..., 3 * width :], 1, kinds, reals))
    if peepholes is not None:
        output = gate(output.addcmul(peep_output, new_cell), 0, kinds, reals)
    return (output * _activate(new_cell, 2, kinds, reals)).to(cell.dtype), new_cell.to(cell.dtype)


def _rounded_lstm_twin(
    hidden: Tensor,
    cell: Tensor,
    projected: Tensor,
    weights: Tensor,
    peepholes: Tensor | None,
    kinds: list[int],
    reals: list[float],
    input_forget: bool,
) -> tuple[Tensor, Tensor]:
    """A whole step, with each direction's state rounded as by DynamicQuantizeLinear, which gradients skip."""
    plain = hidden.detach()
    scale, zero = dynamic_range(plain.amin((1, 2), keepdim=True), plain.amax((1, 2), keepdim=True))
    rounded = (plain / scale).round().clamp(max=255 - zero) * scale + (hidden - plain)
    return _lstm_twin(cell, projected, matmul(rounded, weights), peepholes, kinds, reals, input_forget)


def _gru_reset_twin(
    hidden: Tensor, projected: Tensor, recurrent: Tensor, kinds: list[int], reals: list[float]
) -> Tensor:
    """The state times the reset gate; `recurrent` covers the update and reset gates."""
    width = hidden.shape[-1]
    reset = gate(widened(projected[..., width : 2 * width]) + recurrent[..., width:], 0, kinds, reals)
    return (reset * hidden).to(hidden.dtype)


def _gru_twin(
    hidden: Tensor,
    projected: Tensor,
    recurrent: Tensor,
    term: Tensor,
    kinds: list[int],
    reals: list[float],
    linear_before_reset: bool,
) -> Tensor:
    """The next state.

    With `linear_before_reset`, `recurrent` covers all three gates and `term` is the third's recurrent bias.
    Without, it covers two and `term` is the third's recurrent product.
    """
    width, projected = hidden.shape[-1], widened(projected)
    if linear_before_reset:
        update, reset = gate(projected[..., : 2 * width] + recurrent[..., : 2 * width], 0, kinds, reals).chunk(2, -1)
        candidate = projected[..., 2 * width :].addcmul(reset, recurrent[..., 2 * width :] + widened(term)[:, None])
    else:
        update = gate(projected[..., :width] + recurrent[..., :width], 0, kinds, reals)
        candidate = projected[..., 2 * width :] + term
    candidate = gate(candidate, 1, kinds, reals)
    return candidate.lerp(hidden.to(candidate.dtype), update).to(hidden.dtype)


def _step(function: Callable[..., None], results: list[Tensor], tensors: list[Tensor], *settings: Any) -> None:
    directions, batch, width = results[0].shape
    buffers = [tensor.to(results[0].dtype) for tensor in tensors]
    function(*results, *buffers, [width, batch], *settings, threads=(width, batch, directions))


def _launch_lstm(
    library: Library,
    cell: Tensor,
    projected: Tensor,
    recurrent: Tensor,
    peepholes: Tensor | None,
    kinds: list[int],
    reals: list[float],
    input_forget: bool,
) -> tuple[Tensor, Tensor]:
    new_hidden, new_cell = torch.empty_like(cell), torch.empty_like(cell)
    tensors = [cell, projected, recurrent, cell if peepholes is None else peepholes]
    _step(library.lstm_gates, [new_hidden, new_cell], tensors, kinds, reals, peepholes is not None, input_forget)
    return new_hidden, new_cell


def _launch_rounded_lstm(
    library: Library,
    hidden: Tensor,
    cell: Tensor,
    projected: Tensor,
    weights: Tensor,
    peepholes: Tensor | None,
    kinds: list[int],
    reals: list[float],
    input_forget: bool,
) -> tuple[Tensor, Tensor]:
    directions, batch, width = cell.shape
    results = torch.empty_like(cell), torch.empty_like(cell)
    tensors = [x.to(cell.dtype) for x in (hidden, cell, projected, weights, cell if peepholes is None else peepholes)]
    settings = [width, batch], kinds, reals, peepholes is not None, input_forget
    threads = directions * ((batch * width + GROUP - 1) // GROUP) * GROUP
    library.rounded_lstm_step(*results, *tensors, *settings, threads=threads, group_size=GROUP)
    return results


def _launch_gru_reset(library: Library, hidden: Tensor, projected: Tensor, recurrent: Tensor, *settings: Any) -> Tensor:
    result = torch.empty_like(hidden)
    _step(library.gru_reset, [result], [hidden, projected, recurrent], *settings)
    return result


def _launch_gru(
    library: Library, hidden: Tensor, projected: Tensor, recurrent: Tensor, term: Tensor, *settings: Any
) -> Tensor:
    result = torch.empty_like(hidden)
    _step(library.gru_gates, [result], [hidden, projected, recurrent, term], *settings)
    return result


def _probe_settings(count: int) -> Iterator[tuple[int, list[int], list[float]]]:
    """Numbered sets of `count` activations that cover them all."""
    for case, first in enumerate(range(0, len(ACTIVATIONS), count)):
        kinds = [(first + i) % len(ACTIVATIONS) for i in range(count)]
        yield case, kinds, [1.5 if case % 2 else math.inf, *[0.3, 0.6] * count]


def _probe_lstm(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for case, kinds, reals in _probe_settings(3):
        *tensors, peepholes = normals(dtype, generator, (2, 3, 5), (2, 3, 20), (2, 3, 20), (2, 15))
        yield *tensors, peepholes if case < 2 else None, kinds, reals, case in (1, 2)


def _probe_rounded_lstm(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for case, kinds, reals in _probe_settings(3):
        states = (2, 60 if case == 0 else 3, 5)  # the first needs two threadgroups for a direction
        *tensors, peepholes = normals(dtype, generator, states, states, (*states[:2], 20), (2, 5, 20), (2, 15))
        yield *tensors, peepholes if case < 2 else None, kinds, reals, case in (1, 2)


def _probe_gru_reset(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for _, kinds, reals in _probe_settings(1):
        yield *normals(dtype, generator, (2, 3, 5), (2, 3, 15), (2, 3, 10)), kinds, reals


def _probe_gru(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for case, kinds, reals in _probe_settings(2):
        shapes = ((2, 3, 15), (2, 5)) if case < 3 else ((2, 3, 10), (2, 3, 5))
        yield *normals(dtype, generator, (2, 3, 5), (2, 3, 15), *shapes), kinds, reals, case < 3


lstm_gates = built_in_kernel("lstm_gates", _launch_lstm, _lstm_twin, _probe_lstm, file="gates")
rounded_lstm_step = built_in_kernel(
    "rounded_lstm_step",
    _launch_rounded_lstm,
    _rounded_lstm_twin,
    _probe_rounded_lstm,
    file="gates",
    non_finite=INFINITIES,
    dtypes=[torch.float32],
)
gru_gates = built_in_kernel("gru_gates", _launch_gru, _gru_twin, _probe_gru, file="gates", non_finite=[torch.nan])
gru_reset = built_in_kernel("gru_reset", _launch_gru_reset, _gru_reset_twin, _probe_gru_reset, file="gates")
