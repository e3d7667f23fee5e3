"""Runs a decoder on its new tokens in several pieces, where its graph would be wrong for all of them at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.padding import PER_TOKEN, PackedSamples, ends_with_padding, spread
from onnx_mps.integrations.transformers.split_decoders import SWITCH
from onnx_mps.mps.workarounds.pad import pad_constant

# Among the arguments, for a graph in which all new tokens see each other: for each, the last one that it may see.
SIGHT = "last_seen_columns"
# Collators that pack samples say with these what the positions say too.
_SAMPLE_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_PER_LAYER = ("hidden_states", "attentions")  # the ends of the names of results that are tuples


@dataclass
class Pieces:
    """One call of a decoder on several new tokens.

    run: runs the graph once, on arguments and a cache.
    cache: the caller's. Without one, `wants_cache` says whether the output is to have one.
    """

    feeder: Feeder
    run: Callable[..., dict[str, Any]]
    tokens: Tensor
    cache: Cache | None
    wants_cache: bool

    def __call__(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """The results, or None if one run of the graph gives them."""
        feeder, cache, length, mask = self.feeder, self.cache, self.tokens.shape[1], given.get("attention_mask")
        if (sight := given.pop(SIGHT, None)) is not None:
            return self._by_sight(given, sight)
        if cache is None and mask is None and "position_ids" in given:
            for name in _SAMPLE_BOUNDS:
                given.pop(name, None)
            if samples := PackedSamples.find(given["position_ids"], len(self.tokens)):
                return samples.joined(self.run(samples.apart(given)))
        if feeder.cache.states and mask is not None and not mask[:, -length:].all():
            # A state would take in the padding. Without a cache, nothing reads what comes after the real tokens.
            keeps = cache is not None or given.get("use_cache", self.wants_cache and not feeder.module.training)
            if not keeps and (feeder.counts_tokens or ends_with_padding(mask)):
                return self.run(given)
            between = feeder.cache.new_cache() if cache is None else cache
            return self._by_rows(given, between) | {"cache": between if keeps else None}
        if SWITCH in feeder.inputs and cache is not None and cache.get_seq_length():
            # The branch with a cache is traced on one token, and many such exports are right for no other length.
            return self._in_steps(given, list(range(1, length + 1)))
        if feeder.counts_tokens and feeder.gives_only_last_logits and mask is not None:
            # Padding would come last, so the last token gets a step of its own.
            return self._in_steps(given, [length - 1, length], only_last_logits=True)
        return None

    def _in_steps(self, given: dict[str, Any], stops: list[int], only_last_logits: bool = False) -> dict[str, Any]:
        """Run the tokens up to each stop in turn, and pass the earlier ones through a cache."""
        cache = self.feeder.cache.new_cache() if self.cache is None else self.cache
        bounds = list(pairwise([0, *stops]))
        steps = [self.run(_part(given, start, stop, stops[-1]), cache=cache) for start, stop in bounds]
        results: dict[str, Any] = {"cache": cache if self.cache is not None or self.wants_cache else None}
        for name in steps[0]:
            parts = [step[name] for step in steps]
            if name == "logits" and only_last_logits:
                results[name] = parts[-1]
            elif name.endswith(_PER_LAYER) and isinstance(parts[0], tuple):
                join = _joined_attentions if name.endswith("attentions") else partial(torch.cat, dim=1)
                results[name] = tuple(map(join, zip(*parts)))
            elif all(torch.is_tensor(x) and x.shape[1:2] == (stop - start,) for x, (start, stop) in zip(parts, bounds)):
                results[name] = torch.cat(parts, 1)
        return results

    def _by_sight(self, given: dict[str, Any], sight: Tensor) -> dict[str, Any]:
        """Run together only the tokens that may see each other."""
        if (sight == sight[:1]).all():
            columns = torch.arange(sight.shape[1], device="cpu")
            return self._in_steps(given, (columns[sight[0] == columns] + 1).tolist())
        if self.cache is not None:
            raise InputError("With token types that differ between its rows, a batch cannot fill a cache.")
        rows, names = [], given.keys() & {*PER_TOKEN, "attention_mask"}
        for row in range(len(sight)):
            own = given | {name: given[name][row % len(given[name])][None] for name in names}
            rows.append(self._by_sight(own, sight[row : row + 1]))
        return _as_batch(rows, torch.cat)

    def _by_rows(self, given: dict[str, Any], cache: Cache) -> dict[str, Any]:
        """Run each row's real tokens alone, and put the results and the caches together as a padded batch has them."""
        feeder, mask = self.feeder, given.pop("attention_mask")
        if cache.get_seq_length():
            raise InputError("This decoder has a state, so only the first tokens that it is given may be padded.")
        if given.get("output_attentions"):
            raise InputError("This decoder has a state, so output_attentions is not available for a padded batch.")
        columns = [row.nonzero()[:, 0] for row in mask]
        caches, rows = [feeder.cache.new_cache() for _ in columns], []
        for row, (real, own_cache) in enumerate(zip(columns, caches)):
            tokens = {name: _tokens_of_row(name, given[name], row, real) for name in PER_TOKEN if name in given}
            rows.append(self.run(given | tokens, cache=own_cache))
        in_cache = (
            [torch.arange(len(real), device=real.device) for real in columns] if feeder.counts_tokens else columns
        )
        feeder.cache.write_rows(cache, caches, in_cache, mask.shape[1])
        return _as_batch(rows, lambda results: spread(results, columns, 1, mask.shape[1]))


def _part(given: Mapping[str, Any], start: int, stop: int, length: int) -> dict[str, Any]:
    """The arguments for some of `length` new tokens."""
    part = dict(given) | {name: given[name][:, start:stop] for name in PER_TOKEN if name in given}
    if "position_ids" in given:
        part["position_ids"] = given["position_ids"][..., start:stop]
    if (mask := given.get("attention_mask")) is not None:
        part["attention_mask"] = mask[:, : mask.shape[1] - length + stop]
    return part


def _as_batch(rows: list[dict[str, Any]], join: Callable[[Any], Tensor]) -> dict[str, Any]:
    """The results of single rows as those of one batch, without their caches."""
    names = [name for name, y in rows[0].items() if torch.is_tensor(y) or name.endswith(_PER_LAYER)]
    results = {name: [row[name] for row in rows] for name in names}
    return {name: tuple(map(join, zip(*y))) if isinstance(y[0], tuple) else join(y) for name, y in results.items()}


def _joined_attentions(steps: Sequence[Tensor]) -> Tensor:
    """One layer's attention for all steps. An earlier step gives none to the tokens of later ones."""
    return torch.cat([pad_constant(x, (0,), (steps[-1].shape[-1] - x.shape[-1],)) for x in steps], 2)


def _tokens_of_row(name: str, x: Tensor, row: int, columns: Tensor) -> Tensor:
    """Some tokens of one row of an argument, whose only row may stand for all."""
    axis = x.ndim - 2 if name == "position_ids" else 0  # positions in space have their three kinds first
    return x.narrow(axis, row % x.shape[axis], 1).index_select(axis + 1, columns)
