"""Tells whether a module is still as it was when a call of it was recorded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import Any

from torch import Tensor, nn

from onnx_mps.nn.layers.dispatch import is_watched

_TABLES = itemgetter("_modules", "_parameters", "_buffers")
_CHILDREN = itemgetter("_modules")
_HOOKS = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Guard:
    """A snapshot of what the code at `paths` can read: every attribute of those modules, and each tensor's layout.

    It holds no values of tensors, since a replay reads the weights themselves.
    is_replayable: all that would run is torch's code or ours, so that the snapshot decides what it does.
    """

    def __init__(self, root: nn.Module, paths: Sequence[str]) -> None:
        followed = [_follow(root, path) for path in paths]
        self._modules = list(dict.fromkeys(module for _, used in followed for module in used))
        # The modules on the way are only looked into.
        links = list(dict.fromkeys(link for way, _ in followed for link in way[1:]))
        self._parents, self._names = [vars(parent) for parent, _ in links], [name for _, name in links]
        # So is the root, which has much in it that other segments read.
        first_steps = dict.fromkeys(path.partition(".")[0] for path in paths)
        places = [(table, name) for name in first_steps for table in _TABLES(vars(root)) if name in table]
        self._root_tables, self._root_names = [table for table, _ in places], [name for _, name in places]
        # Not the root's, which hold this guard. A cycle would keep a dropped model's weights in memory.
        self._attributes = [vars(module) for module in self._modules]
        self._copies = [_copied(attributes) for attributes in self._attributes]
        tables = [table for attributes in self._attributes for table in _TABLES(attributes)]
        self._entries = [table.values() for table in tables if table]
        self._empty = [table for table in tables if not table] + [*chain.from_iterable(map(_HOOKS, self._attributes))]
        self._objects = list(self._current_objects(root))
        self.tensors = list({id(x): x for x in self._objects if isinstance(x, Tensor)}.values())
        # A user may have deleted a child, and put a function in its place.
        values = chain(map(vars(root).get, first_steps), *map(dict.values, self._attributes))
        is_known = all(map(_is_known, self._modules)) and not any(map(callable, values))
        self.is_replayable = is_known and all(map(_is_plain, self.tensors))
        self._layouts = self._current_layouts() if self.is_replayable else None

    def holds(self, root: nn.Module) -> bool:
        """It runs before every replay, so its loops are left to built-in functions."""
        if any(self._empty) or not all(map(is_, self._current_objects(root), self._objects)):
            return False
        try:
            return self._attributes == self._copies and self._current_layouts() == self._layouts
        except (RuntimeError, ValueError):  # an attribute is a tensor or an array now, which `==` cannot settle
            return False

    def _current_objects(self, root: nn.Module) -> Iterator[Any]:
        """All that is compared by identity. The last one shows a change in their number."""
        tables = chain.from_iterable(map(_TABLES, self._attributes))
        entries = chain.from_iterable(self._entries)
        children = map(dict.get, map(_CHILDREN, self._parents), self._names)
        of_root = chain(_TABLES(vars(root)), map(dict.get, self._root_tables, self._root_names))
        return chain(of_root, children, tables, entries, map(type, self._modules), (root.training, Guard))

    def _current_layouts(self) -> list[Any]:
        """An assignment to `.data` changes these and keeps the tensor, as freezing it does."""
        return [(x.data_ptr(), x.shape, x.stride(), x.dtype, x.requires_grad) for x in self.tensors]


def _follow(root: nn.Module, path: str) -> tuple[list[tuple[nn.Module, str]], list[nn.Module]]:
    """Each parent on the way with its child's name, and the modules used there: a tensor's owner, or a tree."""
    module = root
    way: list[tuple[nn.Module, str]] = []
    for step in path.split("."):
        if (child := module._modules.get(step)) is None:
            return way, [] if module is root else [module]
        way.append((module, step))
        module = child
    return way, list(module.modules())


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """A setting that is a list can be changed in place."""
    return {name: list(value) if type(value) is list else value for name, value in attributes.items()}


def _is_known(module: nn.Module) -> bool:
    if not type(module).__module__.startswith(("torch.nn.modules.", "onnx_mps.nn.")) or is_watched(module):
        return False
    code = vars(module).get("_onnx_code")
    return code is None or code.is_replayable


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and not (x.is_sparse or x.is_nested)
