"""Finds the original's path for each layer of a graph.

A file's names often differ from the original's in a regular way. An encoder was exported without the model around it,
a decoder inside a wrapper, or by a release of transformers that called its layers otherwise.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from onnx_mps.lowering.tree import is_under, join

# By part, and by its path in that graph's module, the original's path of each holder of weights that has one.
Matches = dict[str, dict[str, str]]


class _Landmark(NamedTuple):
    """A weight that stands for the module that holds it. Its size does not depend on how it is laid out or packed."""

    size: int
    is_table: bool


def match_graphs(original: PreTrainedModel, modules: Mapping[str, nn.Module], homes: Mapping[str, str]) -> Matches:
    """Match the graphs of one folder. `homes` say, by part, where in the original each most likely belongs."""
    matcher = _Matcher(original)
    return {part: matcher.match(module, homes[part]) for part, module in modules.items()}


class _Matcher:
    """Matches graphs in turn. No layer of the original is given to two of theirs."""

    def __init__(self, original: PreTrainedModel) -> None:
        self._free = dict(_weights(original))
        self._submodels = [path for path, module in original.named_modules() if isinstance(module, PreTrainedModel)]
        renamings = [each for each in get_model_conversion_mapping(original) if isinstance(each, WeightRenaming)]
        self._renamed = cache(lambda key: rename_source_key(key, renamings, [])[0])

    def match(self, module: nn.Module, home: str) -> dict[str, str]:
        weights = dict(_weights(module))
        found = self._by_prefix(weights, home)
        for rule in (self._by_ending, self._by_table):
            for key in found.values():
                self._free.pop(key, None)
            new = rule({key: weight for key, weight in weights.items() if key not in found}, home)
            claims = Counter(new.values())
            found |= {ours: theirs for ours, theirs in new.items() if claims[theirs] == 1}
        for key in found.values():
            self._free.pop(key, None)
        return {ours.rpartition(".")[0]: theirs.rpartition(".")[0] for ours, theirs in found.items()}

    def _by_prefix(self, weights: Mapping[str, _Landmark], home: str) -> dict[str, str]:
        """The matches of the one change of prefix that gives the most."""
        endings, votes = self._endings(), Counter[tuple[str, str]]()
        for key, weight in weights.items():
            for prefix, ending in _splits(key):
                if others := [other for other, full in endings[ending] if self._free[full].size == weight.size]:
                    votes.update((prefix, other) for other in others)
                    break
        changes = [("", home), *(change for change, _ in votes.most_common(3)), *(("", p) for p in self._submodels)]
        best: dict[str, str] = {}
        for old, new in dict.fromkeys(changes):
            moved = {key: join(new, key.removeprefix(old).lstrip(".")) for key in weights if is_within(key, old)}
            current = {key: path if path in self._free else self._renamed(path) for key, path in moved.items()}
            fitting = {key: path for key, path in current.items() if path in self._free and _name(path) == _name(key)}
            best = max(best, fitting, key=len)
            if len(best) == len(weights):
                break
        return best

    def _by_ending(self, weights: Mapping[str, _Landmark], home: str) -> dict[str, str]:
        """Match each layer that is the only one with its name, its size and the numbers in its path."""
        endings, found = self._endings(), dict[str, str]()
        for key, weight in weights.items():
            for _, ending in _splits(key):
                alike = [full for _, full in endings[ending] if self._free[full] == weight]
                if alike := [full for full in alike if _numbers(full) == _numbers(key)]:
                    found |= {key: alike[0]} if len(alike) == 1 else {}
                    break
        return found

    def _by_table(self, weights: Mapping[str, _Landmark], home: str) -> dict[str, str]:
        """Match each embedding that is the only one of its size.

        Exporters keep any one of a shared table's names, or none.
        """
        found = {}
        for key, weight in weights.items():
            alike = [path for path, other in self._free.items() if other == weight and is_within(path, home)]
            if weight.is_table and len(alike) == 1 and _name(alike[0]) == _name(key):
                found[key] = alike[0]
        return found

    def _endings(self) -> dict[str, list[tuple[str, str]]]:
        """By each ending of the free weights' paths, what comes before it, and the whole path."""
        endings = defaultdict(list)
        for key in self._free:
            for prefix, ending in _splits(key):
                endings[ending].append((prefix, key))
        return endings


def is_within(path: str, ancestor: str) -> bool:
    return path == ancestor or is_under(path, ancestor)


def _weights(root: nn.Module) -> Iterator[tuple[str, _Landmark]]:
    for path, module in root.named_modules(remove_duplicate=False):
        # A quantised layer has a `weight` too, which is none of its stored tensors.
        if isinstance(weight := getattr(module, "weight", None), Tensor):
            yield join(path, "weight"), _Landmark(weight.shape.numel(), isinstance(module, nn.Embedding))
        else:
            for name, tensor in module._parameters.items():
                if tensor is not None:
                    yield join(path, name), _Landmark(tensor.numel(), False)


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """A path as a prefix and an ending, the longest ending first. A bare `weight` would say nothing."""
    steps = key.split(".")
    for count in range(max(1, len(steps) - (steps[-1] in ("weight", "bias")))):
        yield ".".join(steps[:count]), ".".join(steps[count:])


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _numbers(key: str) -> list[str]:
    return [step for step in key.split(".") if step.isdigit()]
