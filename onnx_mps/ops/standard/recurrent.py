"""RNN, GRU and LSTM: torch's fused layers where they compute the same, else a loop over the gate kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.kernels.gates import gate, gru_gates, gru_reset, lstm_gates
from onnx_mps.mps.workarounds.matmul import matmul
from onnx_mps.ops.helpers.recurrence import RecurrentLayer, Transition, read_layer, recur, refuse_activations, run_fused
from onnx_mps.ops.registry import op, with_attributes_of

LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")
_GRU_ACTIVATIONS = ("sigmoid", "tanh")


def _rnn_cell(layer: RecurrentLayer) -> tuple[Tensor, Transition]:
    r = layer.r.mT
    return layer.b.sum(1), lambda x, states: [gate(x + matmul(states[0], r), 0, *layer.activations[0])]


def _lstm_cell(layer: RecurrentLayer, input_forget: bool) -> tuple[Tensor, Transition]:
    r = layer.r.mT

    def step(x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        hidden, cell = states
        return lstm_gates(cell, x, matmul(hidden, r), layer.peepholes, *layer.activations[0], input_forget)

    return layer.b.sum(1), step


def _gru_cell(layer: RecurrentLayer) -> tuple[Tensor, Transition]:
    r_gates, r_candidate = (part.contiguous().mT for part in layer.r.split(2 * layer.r.shape[-1], 1))

    def step(x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        recurrent = matmul(states[0], r_gates)
        candidate = matmul(gru_reset(states[0], x, recurrent, *layer.activations[0]), r_candidate)
        return [gru_gates(states[0], x, recurrent, candidate, *layer.activations[0], False)]

    return layer.b.sum(1), step


def _linear_before_reset_cell(layer: RecurrentLayer) -> tuple[Tensor, Transition]:
    r, (b_gates, b_candidate) = layer.r.mT, layer.b.split(2 * layer.r.shape[-1], 2)
    scaled_by_reset = b_candidate[:, 1].contiguous()

    def step(x: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        return [gru_gates(states[0], x, matmul(states[0], r), scaled_by_reset, *layer.activations[0], True)]

    return torch.cat([b_gates.sum(1), b_candidate[:, 0]], 1), step


@op("RNN", since=7, outputs=2, weights=("w", "r", "b"), refuse=refuse_activations, axes="recurrent")
@with_attributes_of(read_layer)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    layer = read_layer(x, w, r, b, None, [initial_h], 1, ["tanh"], **attributes)
    return recur(x, sequence_lens, layer, _rnn_cell)


@op("GRU", since=7, outputs=2, weights=("w", "r", "b"), refuse=refuse_activations, shader="gru_gates", axes="recurrent")
@with_attributes_of(read_layer)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    layer = read_layer(x, w, r, b, None, [initial_h], 3, _GRU_ACTIVATIONS, **attributes)
    # On mps, torch's GRU is itself a loop, of more launches than ours.
    fusable = linear_before_reset and not x.is_mps and layer.has_only(_GRU_ACTIVATIONS)
    fused = partial(run_fused, torch.gru, (1, 0, 2)) if fusable else None
    cell = _linear_before_reset_cell if linear_before_reset else _gru_cell
    return recur(x, sequence_lens, layer, cell, fused)


def _lstm_is_fused(arguments: Sequence[Any], attributes: Attributes) -> bool:
    lengths, *_, peepholes = [*arguments, *[None] * 8][4:8]
    names = tuple(name.lower() for name in attributes.get("activations", ()))
    plain = names == LSTM_ACTIVATIONS * (len(names) // 3) and "clip" not in attributes
    reordered = lengths is not None or attributes.get("direction") == "reverse"
    cell_wanted = any(attributes.get("wanted", ())[2:])
    return plain and peepholes is None and not attributes.get("input_forget") and not (reordered and cell_wanted)


@op(
    "LSTM",
    since=7,
    outputs=3,
    weights=("w", "r", "b", "p"),
    refuse=refuse_activations,
    shader="lstm_gates",
    torch_suffices=_lstm_is_fused,
    axes="recurrent",
)
@with_attributes_of(read_layer)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    input_forget: int = 0,
    wanted: tuple[bool, ...] = (True, True, True),
    **attributes: Any,
) -> list[Tensor]:
    layer = read_layer(x, w, r, b, p, [initial_h, initial_c], 4, LSTM_ACTIVATIONS, **attributes)
    fusable = p is None and not input_forget and layer.has_only(LSTM_ACTIVATIONS)
    fused = partial(run_fused, torch.lstm, (0, 2, 3, 1)) if fusable else None
    cell = partial(_lstm_cell, input_forget=bool(input_forget))
    return recur(x, sequence_lens, layer, cell, fused, kept=1 + any(wanted[2:]))
