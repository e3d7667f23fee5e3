"""Moves the layers, tensors, hooks and additions of a pickled module into today's module of the same file.

Layers and tensors move as the objects that they are, so an optimizer that was pickled with them still refers to them.
"""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from typing import Any

from torch import Tensor, nn

from onnx_mps.compat.format1.pickled import Pickled
from onnx_mps.compat.inventory import Inventory, as_stored, fits, rearranged, same_layers
from onnx_mps.importer.converters import CONVERTED
from onnx_mps.lowering.program import CONSTANT_PREFIX
from onnx_mps.lowering.tree import is_under, join
from onnx_mps.nn.containers import Group, Part
from onnx_mps.nn.conversion import ON_HOST, PINS
from onnx_mps.nn.kept import settings_of
from onnx_mps.nn.module import OnnxModule

_TABLES = ("_modules", "_parameters", "_buffers")
_HOOKS = [name for name in vars(nn.Module()) if "hook" in name]


class BoundForward:
    """The object that format 1 set as each layer's `forward`. It remains only on layers outside a loaded module."""

    def __init__(self, function: None, layer: nn.Module) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        return type(self.layer).forward(self.layer, input)


class Transplant:
    """The move of a pickled module's contents into a new module.

    layers: by today's path, the old path of the same layer.
    scopes: by the old path of a group of layers, today's path of the module that holds the same.
    """

    def __init__(self, old: Pickled, module: OnnxModule) -> None:
        self.old, self.module, self.today = old, module, Inventory.of(module.onnx_source)
        self.layers, self.holders = same_layers(old.inventory, self.today), old.inventory.holders()
        self.scopes = self._match_scopes()
        for layer in old.root.modules():
            if isinstance(vars(layer).get("forward"), BoundForward):
                del layer.forward

    @property
    def loses_nothing(self) -> bool:
        sites = {binding.site for bindings in self.today.bindings.values() for binding in bindings}
        moved = {old for new, old in self.layers.items() if not isinstance(self.module.get_submodule(new), Part)}
        dissolved = self.old.inventory.layers.keys() - moved
        return sites >= self.holders.keys() and all(map(self._is_untouched, dissolved))

    def _is_untouched(self, path: str) -> bool:
        layer, (kind, settings, _) = self.old.at(path), self.old.state["source"]["layers"][path]
        if type(layer) is not getattr(nn, kind) or "forward" in vars(layer) or any(vars(layer).get(h) for h in _HOOKS):
            return False
        shapes = {key: shape for key, shape in self.old.state["source"]["shapes"].items() if is_under(key, path)}
        state = {f"{path}.{name}": x.shape for name, x in layer.state_dict().items() if name != "num_batches_tracked"}
        return state == shapes and settings.items() <= settings_of(layer).items()

    def _match_scopes(self) -> dict[str, str]:
        """Match the old groups with today's modules, from the ends of their paths, since steps were put in front."""
        pairs = list(self.layers.items())
        for path, (binding, *_) in self.today.bindings.items():
            if binding.site in self.holders and path.rpartition(".")[0] not in self.layers:
                pairs.append((path, self.holders[binding.site][0]))
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        for new, old in pairs:
            while (new := new.rpartition(".")[0]) and (old := old.rpartition(".")[0]):
                votes[old][new] += 1
        scopes = {old: counts.most_common(1)[0][0] for old, counts in votes.items()}
        return {"": ""} | {old: new for old, new in scopes.items() if isinstance(self.module.get_submodule(new), Part)}

    def run(self) -> None:
        self.module.train(self.old.root.training)
        if not all(parameter.requires_grad for parameter in self.old.root.parameters()):
            self.module.requires_grad_(False)  # what was a constant must not start to train in a partly frozen model
        # peft's `modules_to_save` wraps a group in a module that holds copies of it.
        wrappers = {path: group for path in self.scopes if hasattr(group := self.old.at(path), "original_module")}
        for path, wrapper in wrappers.items():
            place = self.scopes[path]
            holders = [
                (wrapper, "original_module"),
                *((wrapper.modules_to_save, name) for name in wrapper.modules_to_save),
            ]
            for holder, name in holders:
                twin = copy.deepcopy(self.module.get_submodule(place))
                self._fill(twin, place, holder._modules[name], path)
                holder._modules[name] = twin
        self._fill(self.module, "", self.old.root, "", skipped=[self.scopes[path] for path in wrappers])
        for path, wrapper in wrappers.items():
            _put(self.module, self.scopes[path], wrapper)
        if CONVERTED in self.old.root._modules:
            self.module._modules[CONVERTED] = self.old.root._modules[CONVERTED]

    def _fill(self, target: nn.Module, place: str, source: nn.Module, old_place: str, skipped: Any = ()) -> None:
        """Move what `source`, the old module at `old_place`, holds into `target`, today's module at `place`."""

        def is_wanted(path: str) -> bool:
            return is_under(f"{path}.", place) and not any(is_under(f"{path}.", other) for other in skipped)

        def old_at(path: str) -> Any:
            return self.old.at(_relative(path, old_place), source)

        for path, bindings in self.today.bindings.items():
            parts = [(each, *self.holders[each.site]) for each in bindings if each.site in self.holders]
            if parts and is_wanted(path) and path.rpartition(".")[0] not in self.layers:
                self._move_weight(
                    target, _relative(path, place), [(a, old_at(at), b) for a, at, b in parts], len(bindings)
                )
        for path, old_path in self.layers.items():
            if is_wanted(path):
                _move_layer(target, _relative(path, place), old_at(old_path))
        for old_path, path in self.scopes.items():
            if is_wanted(path) and isinstance(group := old_at(old_path), nn.Module):
                self._move_additions(group, old_path, target.get_submodule(_relative(path, place)))

    def _move_weight(self, target: nn.Module, path: str, parts: list[Any], count: int) -> None:
        owner, _, name = path.rpartition(".")
        holder = target.get_submodule(owner)
        table = holder._parameters if name in holder._parameters else holder._buffers
        (binding, weight, old_binding), current = parts[0], table[name]
        assert current is not None
        if weight is None or (isinstance(current, nn.Parameter) and not isinstance(weight, nn.Parameter)):
            del table[name]  # removed, or pruned and so computed by a hook
        elif count == 1 and binding == old_binding and (weight.shape == current.shape or not fits(weight, binding)):
            table[name] = weight
        else:
            current.data = rearranged(current, [(new, as_stored(each, old)) for new, each, old in parts])
            current.requires_grad_(weight.requires_grad)

    def _move_additions(self, group: nn.Module, old_path: str, target: nn.Module) -> None:
        """Move whatever the user put on a group or on the model itself."""
        known = {*self.old.inventory.bindings, *self.old.inventory.layers}
        for table in _TABLES:
            for name, value in vars(group)[table].items():
                path = join(old_path, name)
                is_ours = isinstance(value, Group) and any(is_under(other, path) for other in known)
                if path not in known and path not in self.scopes and not is_ours and not name.startswith("_onnx_"):
                    vars(target)[table][name] = value
        target._non_persistent_buffers_set |= group._non_persistent_buffers_set & target._buffers.keys()
        _take_attributes(group, target)

    def take_whole_tree(self) -> None:
        for table in _TABLES:
            own = vars(self.old.root)[table]
            vars(self.module)[table] = {name: x for name, x in own.items() if not name.startswith(CONSTANT_PREFIX)}
        self.module._non_persistent_buffers_set = self.old.root._non_persistent_buffers_set
        self.module._onnx_absent = frozenset()
        _take_attributes(self.old.root, self.module)
        for path in self.old.root._onnx_host_weights:  # type: ignore[union-attr]
            owner, _, name = path.rpartition(".")
            vars(self.old.at(owner, self.module) or nn.Module()).setdefault(PINS, {})[name] = ON_HOST


def _move_layer(root: nn.Module, path: str, layer: nn.Module | None) -> None:
    current = root.get_submodule(path)
    if layer is not None and isinstance(current, Part):  # a norm that is now a block, since it does more than normalise
        current._parameters.update(layer._parameters)
        current._buffers.update(layer._buffers)
        _take_attributes(layer, current)
        return
    if layer is not None:
        vars(layer).update({name: value for name, value in vars(current).items() if name.startswith("_onnx_")})
    _put(root, path, layer)


def _take_attributes(source: nn.Module, target: nn.Module) -> None:
    ours = (*_TABLES, "_non_persistent_buffers_set", "_onnx_host_weights")
    taken = {name: value for name, value in vars(source).items() if name not in ours}
    # fx's own attributes are made anew, and one of them may be the name of a child.
    vars(target).update({name: value for name, value in taken.items() if name not in target._modules})


def _relative(path: str, ancestor: str) -> str:
    return path.removeprefix(ancestor).removeprefix(".") if ancestor else path


def _put(root: nn.Module, path: str, module: nn.Module | None) -> None:
    owner, _, name = path.rpartition(".")
    root.get_submodule(owner)._modules[name] = module
