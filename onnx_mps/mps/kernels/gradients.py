"""Gradients of a custom operator, taken by running its plain-torch twin again in the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
    ctx.settings = [None if isinstance(value, Tensor) else value for value in inputs]


def twin_gradients(twin: Callable[..., Any], ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    arguments = [setting if saved is None else saved for saved, setting in zip(ctx.saved_tensors, ctx.settings)]
    # The dispatcher leaves out trailing arguments that equal their defaults.
    positions = range(len(ctx.needs_input_grad))
    wanted = [i for i in positions if isinstance(arguments[i], Tensor) and ctx.needs_input_grad[i]]
    differentiate_again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views tell apart the two uses of a tensor that was passed twice.
        for i in wanted:
            arguments[i] = arguments[i].view_as(arguments[i])
        results = as_tuple(twin(*arguments))
    paths = [(y, dy) for y, dy in zip(results, upstream) if y.requires_grad and dy is not None]
    if not paths:
        return (None,) * len(positions)
    found = torch.autograd.grad(
        [y for y, _ in paths],
        [arguments[i] for i in wanted],
        [dy for _, dy in paths],
        create_graph=differentiate_again,
        allow_unused=True,
    )
    gradients = dict(zip(wanted, found))
    return tuple(gradients.get(i) for i in positions)
