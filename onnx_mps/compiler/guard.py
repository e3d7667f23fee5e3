"""Tells whether a block and the modules inside it are still as they were when it was traced."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter, call, itemgetter
from typing import Any

from torch import Tensor, nn

from onnx_mps.compiler.graph import Weight

_KIND = attrgetter("shape", "dtype", "requires_grad", "is_mps")
_CHILDREN = itemgetter("_modules")
_TABLES = ("_parameters", "_buffers")
_SETTINGS = (bool, int, float, str, tuple, type(None))


class Guard:
    """A snapshot of all that a trace has read: the attributes and classes of modules, and the kinds of tensors.

    It holds no tensor. Each call fetches the weights anew, so they may be edited, or replaced by others of their kind.
    Nor does it hold the block itself, which holds the guard: with a cycle, a dropped model's weights would linger.
    """

    def __init__(self, block: nn.Module) -> None:
        own = vars(block).items()
        self._own = _copied(
            {
                name: x
                for name, x in own
                if type(x) in _SETTINGS or name.startswith(("_modules", "_onnx_code", *_TABLES))
            }
        )
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._attributes: list[dict[str, Any]] = []
        self._copies: list[dict[str, Any]] = []
        self._seen = {id(block)}
        self._forwards = {type(block): _code_of(type(block))}
        self._ordered: list[dict[str, Any]] = []
        self._orders: list[list[str]] = []
        self._tables: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._empty: list[tuple[dict[str, Any], str]] = []
        self._weights: dict[tuple[int, str], Weight] = {}
        self._conditions: list[Callable[[], bool]] = []
        self._kinds: list[Any] = []

    def watch(self, module: nn.Module) -> None:
        """Note a module's class and all its attributes, which include its hooks and its children."""
        if id(module) not in self._seen:
            self._seen.add(id(module))
            self._modules.append(module)
            self._classes.append(type(module))
            self._attributes.append(vars(module))
            self._copies.append(_copied(vars(module)))
            self._forwards[type(module)] = _code_of(type(module))

    def watch_order(self, module: nn.Module) -> None:
        """Note the order of a module's children too."""
        self.watch(module)
        self._ordered.append(module._modules)
        self._orders.append(list(module._modules))

    def require(self, condition: Callable[[], bool]) -> None:
        """Note something else that must stay true."""
        self._conditions.append(condition)

    def weight(self, table: dict[str, Any], name: str) -> Weight | None:
        """Note an entry of a module's parameters or buffers. None if it is empty, as a missing bias is."""
        if table.get(name) is None:
            self._empty.append((table, name))
            return None
        if (id(table), name) not in self._weights:
            self._weights[id(table), name] = Weight(len(self._names))
            self._tables.append(table)
            self._names.append(name)
        return self._weights[id(table), name]

    def finish(self) -> list[Tensor]:
        """Complete the snapshot, and give the weights."""
        weights: list[Any] = list(map(dict.get, self._tables, self._names))
        self._kinds = _kinds_of(weights)
        return weights

    def weights(self, block: nn.Module) -> list[Tensor] | None:
        """The weights, or None if anything has changed. It runs for every call, so built-in functions do its loops."""
        try:
            if not (self._own.items() <= vars(block).items() and self._attributes == self._copies):
                return None
        except (RuntimeError, ValueError):  # an attribute is another tensor or array now, which `==` cannot settle
            return None
        if list(map(type, self._modules)) != self._classes or list(map(list, self._ordered)) != self._orders:
            return None
        if any(_code_of(kind) != forward for kind, forward in self._forwards.items()):
            return None
        if any([table.get(name) is not None for table, name in self._empty]):
            return None
        if not all(map(call, self._conditions)):
            return None
        weights: list[Any] = list(map(dict.get, self._tables, self._names))
        return weights if list(map(type, weights)) == self._kinds[0] and _kinds_of(weights) == self._kinds else None

    def has_same_modules(self, block: nn.Module) -> bool:
        """Whether no module has been replaced. If one has, this guard would keep it in memory."""
        is_same = list(map(_CHILDREN, self._attributes)) == list(map(_CHILDREN, self._copies))
        return is_same and self._own["_modules"] == block._modules


def _code_of(kind: type[nn.Module]) -> tuple[Any, ...]:
    """The methods that users patch."""
    return kind.forward, getattr(kind, "_conv_forward", None)


def _kinds_of(weights: list[Tensor]) -> list[list[Any]]:
    """An assignment to `.data` changes these and keeps the tensor, as freezing it does."""
    return [list(map(function, weights)) for function in (type, _KIND, Tensor.stride, Tensor.storage_offset)]


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Lists and dictionaries can be changed in place. The tables of tensors are looked into at each call anyway."""
    is_mutable = {name: isinstance(x, list | dict) and name not in _TABLES for name, x in attributes.items()}
    return {name: x.copy() if is_mutable[name] else x for name, x in attributes.items()}
