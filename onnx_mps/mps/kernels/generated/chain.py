"""A chain of elementwise operators: what a generated shader computes, and its twin."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What the casts in a chain convert to: one dtype, or the dtype that holds each ONNX type now.
Types = torch.dtype | dict[int, torch.dtype] | None


@dataclass(frozen=True)
class Slot:
    """A tensor of a chain. The operands are numbered first, then the result of each step."""

    index: int


@dataclass(frozen=True)
class Step:
    """One call of an operator's function.

    arguments, keywords: those of the call, with a `Slot` for each tensor.
    expression: the same in Metal. `variables` gives each of its names a tensor or a number.
    types_keyword: for a cast, the keyword under which it takes the chain's `Types`. The shader rounds as it does.
    """

    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    expression: str
    variables: Mapping[str, Slot | float]
    types_keyword: str | None = None

    def run(self, values: Sequence[Any], types: Types) -> Tensor:
        arguments = [values[each.index] if isinstance(each, Slot) else each for each in self.arguments]
        if self.types_keyword:
            return self.function(*arguments, **self.keywords, **{self.types_keyword: types})
        return self.function(*arguments, **self.keywords)

    def rewired(self, places: Sequence[int]) -> Step:
        """The step in another chain, where slot `i` has become slot `places[i]`."""

        def moved(x: Any) -> Any:
            return Slot(places[x.index]) if isinstance(x, Slot) else x

        variables = {name: moved(meaning) for name, meaning in self.variables.items()}
        return replace(self, arguments=tuple(map(moved, self.arguments)), variables=variables)


class Layer(NamedTuple):
    """The layer that a chain takes along.

    kind: its class at load.
    weights: of a module and an input, the weight and any bias. None if calling the module would do more than compute
        with those, as with a hook.
    call: calls a module, which is done wherever the shader cannot stand in for it.
    """

    kind: type[Any]
    weights: Callable[[Any, Tensor], tuple[Tensor, ...] | None]
    call: Callable[[Any, Tensor], Any]


class Chain:
    """Steps that lead from `operands` tensors to one result. Without steps, the result is the only operand.

    numbers: the steps' constants, which reach the shader as an argument, so that its source does not depend on them.
    structure: equal for chains that differ only in those numbers.
    """

    def __init__(self, operands: int, steps: Sequence[Step]) -> None:
        self.operands, self.steps = operands, tuple(steps)
        meanings = [meaning for step in steps for meaning in step.variables.values()]
        # Metal cannot bind an empty list.
        self.numbers = [float(meaning) for meaning in meanings if not isinstance(meaning, Slot)] or [0.0]
        self.structure: Hashable = (operands, *map(_structure, steps))
        last_reader = {each.index: step for step in steps for each in step.arguments if isinstance(each, Slot)}
        self._spent = [[index for index, reader in last_reader.items() if reader is step] for step in steps]

    def after(self, earlier: Chain) -> Chain:
        """This chain with its first operand computed by `earlier`.

        The operands are the first of `earlier`, this chain's others, and then the others of `earlier`.
        """
        operands = self.operands + earlier.operands - 1
        earlier_places = [0, *range(self.operands, operands + len(earlier.steps))]
        steps = [step.rewired(earlier_places) for step in earlier.steps]
        first_step = operands + len(steps)
        result = first_step - 1 if steps else 0
        places = [result, *range(1, self.operands), *range(first_step, first_step + len(self.steps))]
        return Chain(operands, steps + [step.rewired(places) for step in self.steps])

    def twin(self, *operands: Tensor, types: Types = None) -> Tensor:
        """The chain in torch operators. Each temporary is freed after its last use."""
        values: list[Any] = list(operands)
        for step, spent in zip(self.steps, self._spent):
            values.append(step.run(values, types))
            for index in spent:
                values[index] = None
        return values[-1]

    def dtypes(self, operands: Sequence[Tensor], types: Types) -> tuple[torch.dtype, ...]:
        """The dtype of each slot. The twin decides them, on one element, so torch's rules of promotion hold."""
        values = [torch.ones([1] * min(x.dim(), 1), dtype=x.dtype, device="cpu") for x in operands]
        for step in self.steps:
            values.append(step.run(values, types))
        return tuple(value.dtype for value in values)


def compared_in(step: Step, dtypes: Sequence[torch.dtype], slot: int) -> torch.dtype | None:
    """The half-precision type whose values the step at `slot` compares, if it does.

    Its operands must be rounded to that type, or a tensor of 0.1 would not equal the number 0.1.
    """
    read = {dtypes[each.index] for each in step.variables.values() if isinstance(each, Slot)}
    return read.pop() if dtypes[slot] == torch.bool and read in ({torch.float16}, {torch.bfloat16}) else None


def _structure(step: Step) -> Hashable:
    wiring = tuple((name, meaning if isinstance(meaning, Slot) else None) for name, meaning in step.variables.items())
    settings = tuple((name, repr(value)) for name, value in step.keywords.items() if name not in step.variables)
    return step.function, step.expression, wiring, settings
