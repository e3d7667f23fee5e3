"""What RNN, GRU and LSTM share: activations, directions, layouts and sequence lengths."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.kernels.gates import ACTIVATIONS
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.matmul import linear

Direction = Literal["forward", "reverse", "bidirectional"]

_KINDS = {activation.name: kind for kind, activation in enumerate(ACTIVATIONS)}


class Activations(NamedTuple):
    """One direction's activations and clip, as the gate kernels take them."""

    kinds: list[int]
    reals: list[float]


class RecurrentLayer(NamedTuple):
    """A recurrent node apart from its input. Its tensors and activations have the direction first.

    `b` is `[directions, 2, gates * hidden]`.
    """

    w: Tensor
    r: Tensor
    b: Tensor
    states: list[Tensor]
    peepholes: Tensor | None
    activations: list[Activations]
    direction: Direction
    batch_first: bool

    def one_direction(self, index: int) -> RecurrentLayer:
        one = slice(index, index + 1)
        states = [state[one] for state in self.states]
        peepholes = None if self.peepholes is None else self.peepholes[one]
        tensors = self.w[one], self.r[one], self.b[one], states, peepholes
        return RecurrentLayer(*tensors, self.activations[one], "forward", self.batch_first)

    def has_only(self, names: Sequence[str]) -> bool:
        """Whether each direction has just these activations, and no clip."""
        wanted = [_KINDS[name] for name in names]
        return all(kinds == wanted and reals[0] == math.inf for kinds, reals in self.activations)


# From the input's share of the gates and the states, the next states.
Transition = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
# The bias that joins the input's share, and the step.
Cell = Callable[[RecurrentLayer], tuple[Tensor, Transition]]
# All hidden states as `[time, directions, batch, hidden]`, then the final states.
Fused = Callable[[Tensor, RecurrentLayer], list[Tensor]]


def refuse_activations(attributes: Attributes, input_types: Sequence[int | None]) -> str | None:
    unknown = [name for name in attributes.get("activations") or () if name.lower() not in _KINDS]
    return f"{unknown[0]!r} is not an activation of recurrent layers" if unknown else None


def _read_activations(
    defaults: Sequence[str],
    direction: Direction,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clip: float | None,
) -> list[Activations]:
    """Each direction's activations. Alphas and betas are used up in order, by the activations that take them."""
    count, directions = len(defaults), 2 if direction == "bidirectional" else 1
    names = names or [*defaults] * directions
    if len(names) < count * directions:
        raise ValueError(f"{count * directions} activations are needed, but {len(names)} are given")
    supplies = list(alphas), list(betas)
    found = [Activations([], [math.inf if clip is None else clip]) for _ in range(directions)]
    for i, name in enumerate(names[: count * directions]):
        kind = _KINDS[name.lower()]
        values = [supply.pop(0) if supply else default for supply, default in zip(supplies, ACTIVATIONS[kind].defaults)]
        found[i // count].kinds.append(kind)
        found[i // count].reals.extend([*values, 0.0, 0.0][:2])
    return found


def read_layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    p: Tensor | None,
    initial: list[Tensor | None],
    gates: int,
    default_activations: Sequence[str],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> RecurrentLayer:
    """Gather a node's tensors and attributes, and check every shape, since the shaders check none."""
    functions = _read_activations(default_activations, direction, activations, activation_alpha, activation_beta, clip)
    directions, width, batch = r.shape[0], r.shape[-1], x.shape[1 - layout]
    state_shape = (batch, directions, width) if layout else (directions, batch, width)
    for name, tensor, shape in (
        ("W", w, (directions, gates * width, x.shape[2])),
        ("R", r, (directions, gates * width, width)),
        ("B", b, (directions, 2 * gates * width)),
        ("P", p, (directions, 3 * width)),
        *(("the initial state", state, state_shape) for state in initial),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, but has {list(tensor.shape)}")
    if directions != len(functions):
        raise ValueError(f"the direction is {direction}, but the weights are for {directions}")
    states = [r.new_zeros(state_shape) if state is None else state.to(r.dtype) for state in initial]
    bias = r.new_zeros(directions, 2, gates * width) if b is None else b.unflatten(1, (2, -1))
    states = [state.transpose(0, 1) for state in states] if layout else states
    return RecurrentLayer(w, r, bias, states, p, functions, direction, bool(layout))


def _in_one_buffer(weights: list[Tensor]) -> list[Tensor]:
    """Copy the matrices, then the biases, into one buffer. cuDNN warns otherwise."""
    order = [i for rank in (2, 1) for i, weight in enumerate(weights) if weight.ndim == rank]
    pieces = torch.cat([weights[i].flatten() for i in order]).split([weights[i].numel() for i in order])
    return [pieces[order.index(i)].view_as(weight) for i, weight in enumerate(weights)]


def run_fused(
    function: Callable[..., Sequence[Tensor]], order: Sequence[int], x: Tensor, layer: RecurrentLayer
) -> list[Tensor]:
    """Run a node through torch's fused layer. `order` lists ONNX's gates in torch's order."""

    def reordered(tensor: Tensor, dim: int) -> Sequence[Tensor]:
        gates = tensor.chunk(len(order), dim)
        return torch.cat([gates[i] for i in order], dim).unbind()

    directions = zip(reordered(layer.w, 1), reordered(layer.r, 1), reordered(layer.b, 2))
    weights = [tensor for w, r, b in directions for tensor in (w, r, *b.unbind())]
    y, *finals = call_fused(function, x, layer.states, weights, len(layer.w))
    return [y.unflatten(2, (len(layer.w), -1)).transpose(1, 2), *finals]


def call_fused(
    function: Callable[..., Sequence[Tensor]],
    x: Tensor,
    states: list[Tensor],
    weights: Sequence[Tensor],
    directions: int,
) -> list[Tensor]:
    """Run one layer through `torch.lstm` or `torch.gru`, whose layouts the arguments and results have."""
    # A strided input gets a wrong gradient on mps: https://github.com/pytorch/pytorch/issues/175189
    x, *states = (tensor.contiguous() for tensor in (x, *states))
    results = function(
        x,
        states if len(states) > 1 else states[0],
        _in_one_buffer(list(weights)) if x.is_cuda else list(weights),
        has_biases=len(weights) > 2 * directions,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=directions == 2,
        batch_first=False,
    )
    return list(results)


def _loop(cell: Cell, inputs: list[Tensor], layer: RecurrentLayer, kept: int) -> list[Tensor]:
    """Run a node step by step. Gives the first `kept` states of all steps, as `[time, directions, batch, hidden]`."""
    if layer.activations[0] != layer.activations[-1]:
        halves = [_loop(cell, [x], layer.one_direction(d), kept) for d, x in enumerate(inputs)]
        return [torch.cat(pair, 1) for pair in zip(*halves)]
    bias, step = cell(layer)
    projected = torch.stack([linear(x, w, b) for x, w, b in zip(inputs, layer.w, bias)], 1)
    states: Sequence[Tensor] = layer.states
    history = []
    for share in projected.unbind():
        states = step(share, states)
        history.append(states[:kept])
    return [torch.stack(steps) for steps in zip(*history)]


def _at_times(sequence: Tensor, times: Tensor) -> Tensor:
    """Pick from `[time, ..., batch, features]` the steps that `times[:, row]` names for each row of the batch."""
    index = times[:, None, :, None] if sequence.ndim == 4 else times[:, :, None]
    return sequence.gather(0, index.expand(-1, *sequence.shape[1:]))


def _each_direction(
    x: Tensor, lengths: Tensor | None, direction: Direction, run: Callable[[list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """Y and the final states, from a `run` that only goes forward and knows no lengths.

    Rows are reversed within their own length, so padding always comes last and cannot reach what is kept.
    """
    reverse: Callable[[Tensor], Tensor] = partial(torch.flip, dims=(0,))
    if lengths is not None:
        if lengths.shape != x.shape[1:2]:
            raise ValueError(f"sequence_lens must have shape [{x.shape[1]}], but has {list(lengths.shape)}")
        last = lengths.long().clamp(max=x.shape[0])[None] - 1
        mirrored = last - torch.arange(x.shape[0], device=x.device)[:, None]
        padding = mirrored < 0
        reverse = partial(_at_times, times=mirrored.clamp(min=0))
        x = x.masked_fill(padding[:, :, None], 0)
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    histories = run([reverse(x) if flag else x for flag in backward])
    y = histories[0]
    if direction != "forward":
        y = torch.stack([reverse(half) if flag else half for half, flag in zip(y.unbind(1), backward)], 1)
    if lengths is None:
        return [y, *(history[-1] for history in histories)]
    # Like onnxruntime, give zeros for a row of no steps.
    finals = [_at_times(history, last.clamp(min=0))[0].masked_fill(padding[0, :, None], 0) for history in histories]
    return [y.masked_fill(padding[:, None, :, None], 0), *finals]


def recur(
    x: Tensor, lengths: Tensor | None, layer: RecurrentLayer, cell: Cell, fused: Fused | None = None, kept: int = 1
) -> list[Tensor]:
    """Run a recurrent node. Gives Y, then at least the first `kept` final states."""
    x = (x.transpose(0, 1) if layer.batch_first else x).to(layer.r.dtype)

    def run(inputs: list[Tensor]) -> list[Tensor]:
        # The fused layers report the cell state of the last step only.
        if fused is None or kept > 1:
            return _loop(cell, inputs, layer, kept)
        return [torch.cat([fused(rows, layer.one_direction(d))[0] for d, rows in enumerate(inputs)], 1)]

    if x.shape[0] == 0 or x.shape[1] == 0:
        y = zeros_from((x.shape[0], *layer.states[0].shape), x, layer.w, layer.r, layer.b)
        finals = [y.sum(0)] * len(layer.states)
    elif fused is not None and lengths is None and layer.direction != "reverse":
        y, *finals = fused(x, layer)
    else:
        y, *finals = _each_direction(x, lengths, layer.direction, run)
    return [y.permute(2, 0, 1, 3), *(final.transpose(0, 1) for final in finals)] if layer.batch_first else [y, *finals]
