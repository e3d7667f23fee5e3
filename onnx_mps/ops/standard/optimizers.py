"""The optimiser steps of ai.onnx.preview.training.

Their inputs come in blocks: all the tensors to update, all their gradients, then one block for each kind of state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal

from torch import Tensor

from onnx_mps.ops.registry import Float, Int, op

_DOMAIN = "ai.onnx.preview.training"


def _each(step: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor], blocks: int) -> list[Tensor]:
    count = len(inputs) // blocks
    results = [step(*inputs[i::count]) for i in range(count)]
    return [tensor for block in zip(*results) for tensor in block]


@op("Adagrad", domain=_DOMAIN, outputs=None)
def adagrad(
    r: Float, t: Int, *inputs: Tensor, decay_factor: float = 0.0, epsilon: float = 1e-6, norm_coefficient: float = 0.0
) -> list[Tensor]:
    def step(x: Tensor, gradient: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - r / (1 + t * decay_factor) * gradient / (squares.sqrt() + epsilon), squares

    return _each(step, inputs, blocks=3)


@op("Adam", domain=_DOMAIN, outputs=None)
def adam(
    r: Float,
    t: Int,
    *inputs: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    rate = r * math.sqrt(1 - beta**t) / (1 - alpha**t) if t > 0 else r

    def step(x: Tensor, gradient: Tensor, velocity: Tensor, squares: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - rate * velocity / (squares.sqrt() + epsilon)), velocity, squares

    return _each(step, inputs, blocks=4)


@op("Momentum", domain=_DOMAIN, outputs=None)
def momentum(
    r: Float,
    t: Int,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> list[Tensor]:
    def step(x: Tensor, gradient: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if t > 0 else 1) * gradient
        return x - r * (velocity if mode == "standard" else gradient + alpha * velocity), velocity

    return _each(step, inputs, blocks=3)
