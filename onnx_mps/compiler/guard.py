"""Tells whether a block and the modules inside it are still as they were when it was traced."""

from __future__ import annotations

import re
from collections.abc import Callable
from operator import attrgetter, call, is_not, itemgetter
from typing import Any

from torch import SymInt, Tensor, nn

from onnx_mps import torch_internals
from onnx_mps.compiler.graph import Weight

_KIND = attrgetter("shape", "dtype", "requires_grad", "is_mps")
_CHILDREN = itemgetter("_modules")
_TABLES = ("_parameters", "_buffers")
# Tables of hooks that a call never runs, or that only say more about the hooks in another table.
_NOT_FOR_CALLS = re.compile("state_dict.*_hooks$|_hooks_(with_kwargs|always_called)$")
_SETTINGS = (bool, int, float, str, tuple, type(None))


class Guard:
    """A snapshot of all that a trace has read: the attributes and classes of modules, and the kinds of tensors.

    It holds no tensor. Each call fetches the weights anew, so they may be edited, or replaced by others of their kind.
    Nor does it hold the block itself, which holds the guard: with a cycle, a dropped model's weights would linger.
    """

    def __init__(self, block: nn.Module) -> None:
        self._empty_containers: list[Any] = []
        read = ("_modules", "_onnx_code", *_TABLES)
        self._own = self._copied({k: x for k, x in vars(block).items() if type(x) in _SETTINGS or k.startswith(read)})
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
        self._entry_tables: list[dict[str, Any]] = []
        self._entry_names: list[str] = []
        self._entries: list[Any] = []
        self._seen_entries: set[tuple[int, str]] = set()
        self._weights: dict[tuple[int, str], Weight] = {}
        self._conditions: list[Callable[[], bool]] = []
        self._kinds: list[Any] = []
        self._offsets: list[int | SymInt] = []
        self._are_alike: Callable[..., bool] = lambda *weights: False

    def watch(self, module: nn.Module) -> None:
        """Note a module's class and all its attributes, which include its hooks and its children."""
        if id(module) not in self._seen:
            self._seen.add(id(module))
            self._modules.append(module)
            self._classes.append(type(module))
            self._attributes.append(vars(module))
            self._copies.append(self._copied(vars(module)))
            self._forwards[type(module)] = _code_of(type(module))

    def watch_order(self, module: nn.Module) -> None:
        """Note the order of a module's children too."""
        self.watch(module)
        self._ordered.append(module._modules)
        self._orders.append(list(module._modules))

    def attribute(self, module: nn.Module, name: str) -> Any:
        """Note and give one attribute, or None. A module that only holds others or weights needs no more watching."""
        return vars(module).get(name) if id(module) in self._seen else self._entry(vars(module), name)

    def child(self, module: nn.Module, name: str) -> nn.Module | None:
        """Note and give one child."""
        children = self.attribute(module, "_modules")
        return children.get(name) if id(module) in self._seen else self._entry(children, name)

    def _entry(self, table: dict[str, Any], name: str) -> Any:
        if (id(table), name) not in self._seen_entries:
            self._seen_entries.add((id(table), name))
            self._entry_tables.append(table)
            self._entry_names.append(name)
            self._entries.append(table.get(name))
        return table.get(name)

    def require(self, condition: Callable[[], bool]) -> None:
        """Note something else that must stay true."""
        self._conditions.append(condition)

    def weight(self, table: dict[str, Any], name: str) -> Weight | None:
        """Note an entry of a module's parameters or buffers. None if it is empty, as a missing bias is."""
        if table.get(name) is None:
            return self._entry(table, name)
        if (id(table), name) not in self._weights:
            self._weights[id(table), name] = Weight(len(self._names))
            self._tables.append(table)
            self._names.append(name)
        return self._weights[id(table), name]

    def finish(self) -> list[Tensor]:
        """Complete the snapshot, and give the weights."""
        weights: list[Any] = list(map(dict.get, self._tables, self._names))
        self._kinds, self._offsets = _kinds_of(weights), list(map(Tensor.storage_offset, weights))
        return weights

    def weights(self, block: nn.Module) -> list[Tensor] | None:
        """The block's weights, or None if anything has changed since the trace.

        It runs for every call, so built-in functions do its loops.
        """
        try:
            if not (self._own.items() <= vars(block).items() and self._attributes == self._copies):
                return None
        except (RuntimeError, ValueError):  # an attribute is another tensor or array now, which `==` cannot settle
            return None
        if any(self._empty_containers):
            return None
        if list(map(type, self._modules)) != self._classes or list(map(list, self._ordered)) != self._orders:
            return None
        if any(_code_of(kind) != forward for kind, forward in self._forwards.items()):
            return None
        if any(map(is_not, map(dict.get, self._entry_tables, self._entry_names), self._entries)):
            return None
        if not all(map(call, self._conditions)):
            return None
        weights: list[Any] = list(map(dict.get, self._tables, self._names))
        if not self._are_alike(*weights):
            if list(map(type, weights)) != self._kinds[0] or _kinds_of(weights) != self._kinds:
                return None
            self._are_alike = torch_internals.likeness_check(weights)
        return weights if list(map(Tensor.storage_offset, weights)) == self._offsets else None

    def has_same_modules(self, block: nn.Module) -> bool:
        """Whether no module has been replaced. If one has, this guard would keep it in memory."""
        is_same = list(map(_CHILDREN, self._attributes)) == list(map(_CHILDREN, self._copies))
        entries = zip(self._entry_tables, self._entry_names, self._entries)
        is_same &= all(table.get(name) is x for table, name, x in entries if isinstance(x, nn.Module))
        return is_same and self._own["_modules"] == block._modules

    def _copied(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """The attributes, with copies of the lists and dictionaries, since those can be changed in place.

        Most are empty tables of hooks, which are quicker to check on their own. The tables of tensors are looked into
        at each call anyway.
        """
        mutable = {name: x for name, x in attributes.items() if isinstance(x, list | dict) and name not in _TABLES}
        self._empty_containers += [x for name, x in mutable.items() if not (x or _NOT_FOR_CALLS.search(name))]
        return attributes | {name: x.copy() for name, x in mutable.items() if x}


def _code_of(kind: type[nn.Module]) -> tuple[Any, ...]:
    """The methods of a layer's class that users patch."""
    return kind.forward, getattr(kind, "_conv_forward", None)


def _kinds_of(weights: list[Tensor]) -> list[list[Any]]:
    """What the guard compares of each weight.

    An assignment to `.data` changes these and keeps the tensor, as freezing it does.
    """
    return [list(map(function, weights)) for function in (type, _KIND, Tensor.stride)]
