"""Batches whose tokens a graph needs in another order: padded ones, and packed samples.

GroupQueryAttention is told how many tokens a row has, and takes them to be its first. transformers pads on the left
for generation. So the real tokens move to the front on the way in, and their results move back on the way out.
The cache stays in the graph's order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.errors import InputError

PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "per_layer_inputs")


class Packing:
    """The order that puts the real ones of `length` new tokens first. `mask` covers the cache too.

    Behind a cache the new padding counts as real, so that every row continues right after its cached tokens. No real
    token sees it, since it comes after them, and the next step overwrites it.
    """

    def __init__(self, mask: Tensor, length: int) -> None:
        past = mask.shape[1] - length
        columns = torch.arange(mask.shape[1], device=mask.device)
        self._cached, self._new = mask[:, :past].sum(1, keepdim=True), columns[:length]
        self._given = mask
        self._mask = (columns < (self._cached + length if past else mask.sum(1, keepdim=True))).to(mask.dtype)
        self._places: Tensor | None = None
        if length > 1:
            real = mask[:, past:] != 0
            reals_so_far = real.cumsum(1)
            self._places = torch.where(real, reals_so_far - 1, reals_so_far[:, -1:] + self._new - reals_so_far)

    def packed(self, feeds: Mapping[str, Tensor], has_own_positions: bool) -> dict[str, Tensor]:
        """Those of the graph's inputs that change with the order."""
        packed = {name: self._pack(feeds[name]) for name in PER_TOKEN if name in feeds and name != "position_ids"}
        if (positions := feeds.get("position_ids")) is not None:
            if not has_own_positions:
                packed["position_ids"] = (self._cached + self._new).expand_as(positions)
            elif positions.ndim == 3:
                packed["position_ids"] = self._pack(positions.permute(1, 2, 0)).permute(2, 0, 1)
            else:
                packed["position_ids"] = self._pack(positions)
        return packed | {"attention_mask": self._mask}

    def _pack(self, tokens: Tensor) -> Tensor:
        """Reorder [batch, length, ...] for the graph."""
        if self._places is None:
            return tokens
        return _take(tokens.expand(len(self._places), *tokens.shape[1:]), self._places.argsort(1))

    def unpacked(self, result: Any, kept: slice | Tensor) -> Any:
        """A result for the `kept` tokens, in the caller's order."""
        if isinstance(result, tuple):
            return tuple(self.unpacked(each, kept) for each in result)
        if result.ndim == 3 and result.shape[1] == len(self._new):
            return result[:, kept] if self._places is None else _take(result, self._places[:, kept])
        if not self._given[:, -len(self._new) :].all():
            raise InputError("This file does not give a result for each token, so it cannot run a padded batch.")
        return result


def _take(tensor: Tensor, columns: Tensor) -> Tensor:
    columns = columns.to(tensor.device)
    first = torch.arange(len(tensor), device=tensor.device)[:, None] * tensor.shape[1]
    return _rows(tensor, first + columns)


class PackedSamples:
    """Samples that a collator has put one after another in a row, which only their positions tell apart.

    transformers keeps them from seeing each other with a mask that no graph has an input for. So each sample gets a row
    of its own, padded on the right, where no real token of a decoder looks.
    """

    def __init__(self, positions: Tensor, starts: Tensor) -> None:
        self._shape, flat = positions.shape, starts.flatten()
        firsts = flat.nonzero()[:, 0]
        sample = flat.cumsum(0) - 1
        column = torch.arange(len(flat)) - firsts[sample]
        columns = torch.arange(int(column.max()) + 1)
        self._sources = (firsts[:, None] + columns).clamp(max=len(flat) - 1)
        self._positions = positions.flatten()[firsts, None] + columns
        self._places = sample * len(columns) + column

    @classmethod
    def find(cls, positions: Tensor, batch: int) -> PackedSamples | None:
        """The samples in these rows, or None if no row has two.

        One starts wherever a position is not the one after the last.
        """
        if positions.ndim != 2:
            return None
        positions = positions.cpu().expand(batch, -1)
        starts = positions.diff(prepend=positions[:, :1]) != 1
        return cls(positions, starts) if starts[:, 1:].any() else None

    def apart(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments with a row for each sample."""
        rows = {
            name: _rows(given[name], self._sources) for name in PER_TOKEN if name in given and name != "position_ids"
        }
        return {**given, **rows, "position_ids": self._positions.to(given["position_ids"].device)}

    def joined(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """The results in the caller's rows."""

        def join(result: Any) -> Any:
            if isinstance(result, tuple):
                return tuple(map(join, result))
            if result.shape[:2] != self._sources.shape or result.ndim != 3:
                raise InputError("This file does not give a result for each token, so it cannot run packed samples.")
            return _rows(result, self._places.view(self._shape))

        return {name: join(result) for name, result in results.items()}


def ends_with_padding(mask: Tensor) -> bool:
    """Whether no row has padding before a real token."""
    return bool((mask[:, 1:].long() <= mask[:, :-1].long()).all())


def spread(rows: Sequence[Tensor], columns: Sequence[Tensor], axis: int, length: int) -> Tensor:
    """A batch of single rows, each of which has its tokens at its `columns` of `axis`, and zeros between."""
    padded = []
    for row, places in zip(rows, columns):
        zeros = row.new_zeros(*row.shape[:axis], length, *row.shape[axis + 1 :])
        # A file that gives only the last token's logits has a single column.
        padded.append(zeros.index_add(axis, places[-row.shape[axis] :].to(row.device), row))
    return torch.cat(padded)


def _rows(tensor: Tensor, numbers: Tensor) -> Tensor:
    """The tokens with these numbers, counted through all rows."""
    return tensor.flatten(0, 1).index_select(0, numbers.flatten().to(tensor.device)).unflatten(0, numbers.shape)
