"""DynamicQuantizeLSTM: an LSTM with 8-bit weights that rounds whatever it multiplies by them to 8 bits."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes
from onnx_mps.ir.graph import Node
from onnx_mps.mps.kernels.gates import rounded_lstm_step
from onnx_mps.ops.helpers.recurrence import RecurrentLayer, Transition, read_layer, recur, refuse_activations
from onnx_mps.ops.helpers.shapes import always
from onnx_mps.ops.internal.quantized import quantize_dynamically_and_dequantize
from onnx_mps.ops.registry import contrib_op, with_attributes_of
from onnx_mps.ops.standard.integer_codes import real_values
from onnx_mps.ops.standard.recurrent import LSTM_ACTIVATIONS


def _weights(codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Float weights, turned from [directions, inputs, gates] to the standard LSTM's [directions, gates, inputs]."""
    shape = (codes.shape[0], 1, -1)
    return real_values(codes, scale.reshape(shape), zero_point.reshape(shape)).mT


def _quantized_lstm_shapes(node: Node, x: Shape, w: Shape, r: Shape, *_: Any) -> Shapes:
    (steps, batch, _features), (directions, hidden, _gates) = x, r
    state = (directions, batch, hidden)
    return [(steps, *state), state, state]


@contrib_op(
    "DynamicQuantizeLSTM",
    outputs=3,
    weights=("b", "p"),
    refuse=refuse_activations,
    shader="rounded_lstm_step",
    ranks=always(4, 3, 3),
    rounds=True,
    axes="recurrent",
    shapes=_quantized_lstm_shapes,
)
@with_attributes_of(read_layer, without=["layout"])
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    p: Tensor | None,
    w_scale: Tensor,
    w_zero_point: Tensor,
    r_scale: Tensor,
    r_zero_point: Tensor,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(layer: RecurrentLayer) -> tuple[Tensor, Transition]:
        settings = layer.r.mT, layer.peepholes, *layer.activations[0], bool(input_forget)
        return layer.b.sum(1), lambda share, states: rounded_lstm_step(*states, share, *settings)

    w, r = _weights(w, w_scale, w_zero_point), _weights(r, r_scale, r_zero_point)
    b, p = (None if tensor is None else tensor.float() for tensor in (b, p))
    layer = read_layer(x, w, r, b, p, [initial_h, initial_c], 4, LSTM_ACTIVATIONS, **attributes)
    rounded = quantize_dynamically_and_dequantize(x.float())
    results = recur(rounded, sequence_lens, layer, cell, kept=2)
    return [result.to(x.dtype) for result in results]
