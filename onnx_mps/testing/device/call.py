"""One call of an operator, as the rules see it."""

from typing import Any

import torch


class Call:
    """Its arguments are attributes, named as in the operator's schema. `x` is the first tensor."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> None:
        self._op, self._args, self._kwargs = op, args, kwargs
        self.tensors = tensors

    @property
    def x(self) -> torch.Tensor:
        return self.tensors[0]

    def __getattr__(self, name: str) -> Any:
        """An argument that this overload lacks reads as None."""
        for position, formal in enumerate(self._op._schema.arguments):
            if formal.name == name:
                given = position < len(self._args)
                return self._args[position] if given else self._kwargs.get(name, formal.default_value)
        return None
