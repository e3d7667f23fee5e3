"""Shows the modules of loaded graphs at the original's paths.

The top of the original's tree is kept: the model, its backbone, and whatever else lies above the places at which the
graphs' modules belong. These *shells* hold no weights. Their children are links into the graphs, so a layer that is
replaced through a shell is replaced in its graph too, and the reverse.
"""

from __future__ import annotations

import copy
import posixpath
from collections.abc import ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from onnx_mps.errors import OnnxMpsError
from onnx_mps.integrations.transformers.forms import mark_aliases, mark_form
from onnx_mps.integrations.transformers.matching import Matches, is_within
from onnx_mps.lowering.tree import join
from onnx_mps.nn.containers import Group
from onnx_mps.text import unique

TABLES = ("_modules", "_parameters", "_buffers")


class Links(MutableMapping[str, Any]):
    """A shell's table of children, parameters or buffers. Each entry is looked up in the module that really holds it.

    spare: holds what a user adds to the shell.
    places: by name, the holder and the name there. A child that is a shell itself stands here as it is.
    """

    def __init__(self, table: str, spare: nn.Module) -> None:
        self.table, self.spare = table, spare
        self.places: dict[str, tuple[nn.Module, str] | nn.Module] = {}

    def __getitem__(self, name: str) -> Any:
        place = self.places[name]
        return vars(place[0])[self.table][place[1]] if isinstance(place, tuple) else place

    def __contains__(self, name: object) -> bool:
        place = self.places.get(name)  # type: ignore[call-overload]
        return place[1] in vars(place[0])[self.table] if isinstance(place, tuple) else place is not None

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.places if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self and self[name] is value:
            return
        holder, own_name = self._holder(name)
        if self.table == "_modules":
            setattr(holder, own_name, value)  # which refuses an edit that the graph would ignore
        else:
            vars(holder)[self.table][own_name] = value

    def __delitem__(self, name: str) -> None:
        holder, own_name = self._holder(name)
        del vars(holder)[self.table][own_name]

    discard = __delitem__  # as torch calls it on a table that is no dict

    # Tools take a module's tables for dictionaries, whose views can be reversed.

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def items(self) -> ItemsView[str, Any]:
        return self.copy().items()

    def values(self) -> ValuesView[Any]:
        return self.copy().values()

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def _holder(self, name: str) -> tuple[nn.Module, str]:
        place = self.places.setdefault(name, (self.spare, name))
        if not isinstance(place, tuple):
            raise OnnxMpsError(
                f"{name!r} stands for a part of a graph, which would not call a module in its place. "
                "Replace the layers or blocks inside it."
            )
        return place


@dataclass(eq=False)
class ShellState:
    """What a module of the original needs to be a shell.

    parts: the graphs that have layers under it.
    hidden: the graphs' modules whose children it shows, outermost first.
    absent: the original's children that no graph has.
    """

    path: str
    spare: nn.Module = field(default_factory=nn.Module)
    parts: list[str] = field(default_factory=list)
    hidden: list[nn.Module] = field(default_factory=list)
    absent: frozenset[str] = frozenset()


class Mounting:
    """Turns the top of `original` into shells, in place, which show the graphs in `modules`.

    homes: by part, the path in the original at which a graph belongs if its names do not say.
    shown: by part, pairs of a path in the graph and the path at which that module or tensor is shown.
    shells: by path, each shell with its state.
    """

    def __init__(
        self, original: PreTrainedModel, modules: Mapping[str, nn.Module], homes: Mapping[str, str], matches: Matches
    ) -> None:
        self._originals = dict(original.named_modules(remove_duplicate=False))
        tied = dict(original.named_parameters(remove_duplicate=False))
        self._submodels = [path for path, module in self._originals.items() if isinstance(module, PreTrainedModel)]
        self._matches = matches
        self._claimed = [theirs for each in matches.values() for theirs in each.values()]
        self._backbone = self._place_for_unnamed(original)
        self._tables: dict[str, dict[str, Links]] = {}
        self.shown: dict[str, list[tuple[str, str]]] = {part: [] for part in modules}
        self.shells: dict[str, tuple[nn.Module, ShellState]] = {}
        self._shell("")
        for part, module in modules.items():
            self._open(part, module, "", matches[part], homes[part])
        self._share_tables(modules)
        for path, (shell, state) in self.shells.items():
            self._originals[path] = copy.copy(shell)  # which keeps its own tables
            state.absent = frozenset(shell._modules.keys() - self._tables[path]["_modules"].keys())
            vars(shell).update(self._tables[path], _non_persistent_buffers_set=set())
            for name in vars(shell).keys() & shell._modules.keys():  # such as BART's rate `dropout`, now a layer
                del vars(shell)[name]
        for path, layer in original.named_modules(remove_duplicate=False):
            if path in self._originals:
                mark_form(getattr(layer, "base_layer", layer), self._originals[path])
        mark_aliases(original, tied)

    def _place_for_unnamed(self, original: PreTrainedModel) -> str:
        """Where layers belong that an optimiser has made of several: in the backbone, if the head's are all found."""
        backbone = getattr(original, "base_model_prefix", "")  # a model of diffusers has none
        holders = {key.rpartition(".")[0] for key, _ in original.named_parameters()}
        in_head = {path for path in holders if not is_within(path, backbone)}
        return backbone if backbone in self._submodels and self._claimed and in_head <= set(self._claimed) else ""

    def _open(self, part: str, module: nn.Module, path: str, matches: Mapping[str, str], default: str) -> None:
        """Show the children of the graph's module at `path`, each at its own place."""
        parents = [theirs if ours == path else theirs.rpartition(".")[0] for ours, theirs in matches.items()]
        home = _moved_as_one(path, matches)
        if home is None:
            home = _common_path(parents) if parents else default
        self._shell(home, part).hidden.append(module)
        children = {name: child for name, child in module._modules.items() if child is not None}
        for name, child in children.items():
            inner = join(path, name)
            within = {ours: theirs for ours, theirs in matches.items() if is_within(ours, inner)}
            target = _moved_as_one(inner, within)
            if not within and (table := self._added_table(child, home)):
                self._link(part, "_parameters" if child._parameters else "_buffers", child, join(inner, "bias"), table)
            elif not within:
                parent = home or (self._backbone if child.state_dict() else "")
                self._link(part, "_modules", module, inner, self._free_path(parent, name))
            elif target is not None and self._is_whole(target, len(within)):
                self._link(part, "_modules", module, inner, target)
            else:
                self._open(part, child, inner, within, home)
        for table in TABLES[1:]:
            for name in vars(module)[table]:
                if name not in module._non_persistent_buffers_set:
                    self._link(part, table, module, join(path, name), self._free_path(matches.get(path, home), name))

    def _added_table(self, module: Any, home: str) -> str | None:
        """The original's name for a tensor that the graph only adds, if the exporter has dropped it.

        So it goes with Whisper's positions and BART's `final_logits_bias`. They are the only ones of their shape.
        """
        if not isinstance(module, Group) or list(module.state_dict()) != ["bias"]:
            return None
        alike = {
            join(home, key): tensor
            for key, tensor in self._originals[home].state_dict(keep_vars=True).items()
            if tensor.shape == module.bias.shape and tensor.ndim > 1 and key.count(".") < 2
            if "." not in key or join(home, key).rpartition(".")[0] not in self._claimed
        }
        if len(alike) != 1:
            return None
        ((path, tensor),) = alike.items()
        module.bias.requires_grad_(module.bias.requires_grad and tensor.requires_grad)
        return path

    def _is_whole(self, target: str, count: int) -> bool:
        """Whether a graph's module, which has `count` matches, can take the place of the original's altogether."""
        inside = sum(is_within(theirs, target) for theirs in self._claimed)
        return inside == count and target not in self.shells and not any(is_within(p, target) for p in self._submodels)

    def _free_path(self, home: str, name: str) -> str:
        """A path under `home` for something that the original does not have under that name."""

        def is_taken(name: str) -> bool:
            path = join(home, name)
            is_linked = any(name in links.places for links in self._tables.get(home, {}).values())
            return is_linked or path in self._submodels or any(is_within(target, path) for target in self._claimed)

        return join(home, unique(name, is_taken))

    def _link(self, part: str, table: str, holder: nn.Module, ours: str, theirs: str) -> None:
        self._shell(theirs.rpartition(".")[0], part)
        self._show(part, table, holder, ours, theirs)

    def _show(self, part: str, table: str, holder: nn.Module, ours: str, theirs: str) -> None:
        parent, _, name = theirs.rpartition(".")
        self._tables[parent][table].places[name] = holder, ours.rpartition(".")[2]
        self.shown[part].append((ours, theirs))

    def _shell(self, path: str, part: str | None = None) -> ShellState:
        """The state of the shell at `path`, which is made if need be, like those above it."""
        parent, _, name = path.rpartition(".")
        if path:
            self._shell(parent, part)
        if path not in self.shells:
            state = ShellState(path)
            self.shells[path] = self._originals[path], state
            self._tables[path] = {table: Links(table, state.spare) for table in TABLES}
            if path:
                self._tables[parent]["_modules"].places[name] = self._originals[path]
        state = self.shells[path][1]
        if part is not None and part not in state.parts:
            state.parts.append(part)
        return state

    def _share_tables(self, modules: Mapping[str, nn.Module]) -> None:
        """Tie again what the original ties across graphs, and show a shared embedding under all of its names."""
        tied: dict[int, list[str]] = {}
        for path, layer in self._originals.items():
            if (weight := layer._parameters.get("weight")) is not None:
                tied.setdefault(id(weight), []).append(path)
        found = {theirs: (part, ours) for part, matches in self._matches.items() for ours, theirs in matches.items()}
        for paths in (paths for paths in tied.values() if len(paths) > 1):
            present = [found[path] for path in paths if path in found]
            layers = [modules[part].get_submodule(ours) for part, ours in present]
            _tie([layer for layer in layers if "weight" in layer._parameters])
            tables = [place for place, layer in zip(present, layers) if place[1] and isinstance(layer, nn.Embedding)]
            for path in paths if tables else ():
                parent, _, name = path.rpartition(".")
                is_free = parent in self.shells and name not in self._tables[parent]["_modules"].places
                if is_free and isinstance(self._originals[path], nn.Embedding):
                    part, ours = next((each for each in tables if each[0] in self.shells[parent][1].parts), tables[0])
                    self._show(part, "_modules", modules[part].get_submodule(ours.rpartition(".")[0]), ours, path)


def _tie(layers: list[Any]) -> None:
    for layer in layers[1:]:
        first, weight = layers[0].weight, layer.weight
        if weight is not first and (weight.shape, weight.dtype) == (first.shape, first.dtype) and weight.equal(first):
            layer.weight = first


def _moved_as_one(path: str, matches: Mapping[str, str]) -> str | None:
    """The original's path for the graph's module at `path`, if all the layers inside it keep their names."""
    targets = set()
    for ours, theirs in matches.items():
        rest = ours.removeprefix(path).lstrip(".")
        if rest and not f".{theirs}".endswith(f".{rest}"):
            return None
        targets.add(theirs.removesuffix(rest).rstrip("."))
    return targets.pop() if len(targets) == 1 else None


def _common_path(paths: list[str]) -> str:
    return posixpath.commonpath([path.replace(".", "/") for path in paths]).replace("/", ".")
