"""If, Loop and Scan, as translated code calls them. The pickle of an edited fx graph refers to these by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# Runs subgraph number n of the module on the arguments, and gives a tuple.
RunBody = Callable[..., tuple[Any, ...]]


def run_if(run: RunBody, condition: bool, then_branch: Sequence[Any], else_branch: Sequence[Any]) -> tuple[Any, ...]:
    """Run the branch of an If that the condition picks.

    A branch is its subgraph's number, then the outer values that it reads.
    """
    return run(*(then_branch if condition else else_branch))


def run_loop(
    run: RunBody,
    body: Sequence[Any],
    limit: int | None,
    condition: bool | None,
    carried: Sequence[Any],
    empty: Sequence[Any],
) -> tuple[Any, ...]:
    """Run a Loop, and give its carried values and its stacked scan outputs.

    `empty` describes each scan output for a loop that never runs.
    """
    number, *captured = body
    iteration, going, steps = 0, True if condition is None else condition, []
    # onnxruntime and exporters' `break` honour the body's condition even where the node has none.
    while going and (limit is None or iteration < limit):
        going, *results = run(number, iteration, True, *carried, *captured)
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
        iteration += 1
    return *carried, *_stack_steps(steps, empty, [0] * len(empty))


def run_scan(
    run: RunBody,
    body: Sequence[Any],
    carried: Sequence[Any],
    scanned: Sequence[Tensor],
    input_axes: Sequence[int],
    inputs_reversed: Sequence[int],
    output_axes: Sequence[int],
    outputs_reversed: Sequence[int],
    empty: Sequence[Any],
) -> tuple[Any, ...]:
    number, *captured = body
    columns = [x.unbind(axis)[:: -1 if back else 1] for x, axis, back in zip(scanned, input_axes, inputs_reversed)]
    steps = []
    for items in zip(*columns, strict=True):
        results = run(number, *carried, *items, *captured)
        carried = results[: len(carried)]
        steps.append(results[len(carried) :])
    return *carried, *_stack_steps(steps, empty, output_axes, outputs_reversed)


def run_batched_scan(
    run: RunBody,
    body: Sequence[Any],
    carried: Sequence[Any],
    scanned: Sequence[Tensor],
    lengths: Sequence[int] | None,
    inputs_reversed: Sequence[int],
    empty: Sequence[Any],
) -> tuple[Any, ...]:
    """Scan of opset 8: axis 0 is a batch, and each row has its own length."""
    batch, longest = scanned[0].shape[:2]
    axes, rows = [0] * (len(scanned) + len(empty)), []
    for row, count in enumerate(lengths or [longest] * batch):
        states, items = [x[row] for x in carried], [x[row, :count] for x in scanned]
        results = run_scan(run, body, states, items, axes, inputs_reversed, axes, axes, empty)
        padded = [torch.cat([y, y.new_zeros(longest - count, *y.shape[1:])]) for y in results[len(carried) :]]
        rows.append((*results[: len(carried)], *padded))
    return tuple(torch.stack(column) for column in zip(*rows))


def _stack_steps(
    steps: Sequence[Sequence[Tensor]], empty: Sequence[Any], axes: Sequence[int], reverse: Sequence[int] = ()
) -> list[Tensor]:
    if not steps:
        return [
            torch.empty((0, *shape), device=device, dtype=dtype).movedim(0, axis if shape else 0)
            for (shape, device, dtype), axis in zip(empty, axes)
        ]
    backwards: Mapping[int, int] = dict(enumerate(reverse))
    return [torch.stack(column[:: -1 if backwards.get(i) else 1], axes[i]) for i, column in enumerate(zip(*steps))]
