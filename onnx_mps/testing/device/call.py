"""One call of an operator, as the rules see it."""

from typing import Any

import torch


class OperatorCall:
    """One call of an operator. Its arguments are attributes, named as in the schema, and `x` is the first tensor."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> None:
        self._op, self._args, self._kwargs = op, args, kwargs
        self.tensors = tensors

    @property
    def x(self) -> torch.Tensor:
        return self.tensors[0]

    def written(self) -> list[torch.Tensor]:
        """The tensors that the operator writes to, in place or as `out`."""
        formals = (formal for formal in self._op._schema.arguments if formal.is_write)
        values = [getattr(self, formal.name) for formal in formals]
        return [x for value in values for x in (value if isinstance(value, list) else [value]) if x is not None]

    def operands(self) -> list[torch.Tensor]:
        """The tensors, without those that only receive a result."""
        outs = [self._kwargs[formal.name] for formal in self._op._schema.arguments if formal.is_out]
        return [x for x in self.tensors if not any(x is out for out in outs)]

    def __getattr__(self, name: str) -> Any:
        """The argument of this name, or None if this overload lacks it."""
        for position, formal in enumerate(self._op._schema.arguments):
            if formal.name == name:
                given = position < len(self._args)
                return self._args[position] if given else self._kwargs.get(name, formal.default_value)
        return None
