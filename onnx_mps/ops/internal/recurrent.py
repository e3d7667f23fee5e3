"""What `nn.LSTM`, `nn.GRU` and `nn.RNN` compute, from weights in torch's layout, avoiding the MPS backend's faults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ops.helpers.recurrence import call_fused
from onnx_mps.ops.registry import op
from onnx_mps.ops.standard.recurrent import gru, lstm, rnn

# For each of torch's gates, its position among ONNX's.
GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}


@op("Recurrent", domain="onnx_mps", outputs=3, weights=("weights",), ranks=lambda ranks, _: [3, 3, 3])
def recurrent(
    x: Tensor,
    hidden: Tensor | None,
    cell: Tensor | None,
    *weights: Tensor,
    mode: str,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
    dropout: float = 0.0,
) -> list[Tensor]:
    """The results at all steps, and the last states. Layers run one at a time, with `dropout` between them."""
    # Several in one call get wrong gradients on mps under dropout: https://github.com/pytorch/pytorch/issues/190056
    directions, count = 1 + bidirectional, len(weights) // num_layers
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(num_layers):
        own = weights[layer * count : (layer + 1) * count]
        zeros = (directions, x.shape[1], own[1].shape[1])
        states = [
            own[0].new_zeros(zeros) if state is None else state[layer * directions : (layer + 1) * directions]
            for state in (hidden, cell)[: 2 if mode == "LSTM" else 1]
        ]
        x, *last = _run_layer(F.dropout(x, dropout) if layer and dropout else x, states, own, mode, directions)
        finals.append(last)
    last_states = [parts[0] if num_layers == 1 else torch.cat(parts) for parts in zip(*finals)]
    return [x.transpose(0, 1) if batch_first else x, *last_states]


def _run_layer(x: Tensor, states: list[Tensor], weights: Sequence[Tensor], mode: str, directions: int) -> list[Tensor]:
    if mode == "LSTM" and x.numel():
        dtype = weights[0].dtype
        return call_fused(torch.lstm, x.to(dtype), [state.to(dtype) for state in states], weights, directions)
    # On mps, torch's GRU and RNN are loops of more launches than ours.
    order, count = GATE_ORDERS[mode], len(weights) // directions

    def stacked(*positions: int) -> Tensor:
        parts = [weights[start + at].chunk(len(order)) for start in range(0, len(weights), count) for at in positions]
        joined = torch.cat([gates[order.index(gate)] for gates in parts for gate in range(len(order))])
        return joined.unflatten(0, (directions, -1))

    inputs: tuple[Any, ...] = (x, stacked(0), stacked(1), stacked(2, 3) if count > 2 else None, None, *states)
    settings: dict[str, Any] = {"direction": "bidirectional" if directions == 2 else "forward"}
    if mode == "GRU":
        y, *last = gru(*inputs, linear_before_reset=1, **settings)
    elif mode == "LSTM":
        y, *last = lstm(*inputs, **settings)
    else:
        y, *last = rnn(*inputs, activations=[mode.removeprefix("RNN_")] * directions, **settings)
    return [y.transpose(1, 2).flatten(2), *last]
