"""Padded batches for graphs that only count each row's tokens.

GroupQueryAttention is told how many tokens a row has, and takes them to be its first. transformers pads on the left
for generation. So the real tokens move to the front on the way in, and their results move back on the way out.
The cache stays in the graph's order.
"""

from __future__ import annotations

import torch
from torch import Tensor


class Packing:
    """The order that puts the real ones of `length` new tokens first. `mask` covers the cache too.

    Behind a cache the new padding counts as real, so that every row continues right after its cached tokens. No real
    token sees it, since it comes after them, and the next step overwrites it.
    """

    def __init__(self, mask: Tensor, length: int) -> None:
        past = mask.shape[1] - length
        columns = torch.arange(mask.shape[1], device=mask.device)
        self._cached, self._new = mask[:, :past].sum(1, keepdim=True), columns[:length]
        self.mask = (columns < (self._cached + length if past else mask.sum(1, keepdim=True))).to(mask.dtype)
        self._places: Tensor | None = None
        if length > 1:
            real = mask[:, past:] != 0
            reals_so_far = real.cumsum(1)
            self._places = torch.where(real, reals_so_far - 1, reals_so_far[:, -1:] + self._new - reals_so_far)

    def positions(self) -> Tensor:
        """Of the packed tokens."""
        return self._cached + self._new

    def pack(self, tokens: Tensor) -> Tensor:
        """Reorder [batch, length, ...] for the graph."""
        if self._places is None:
            return tokens
        return _take(tokens.expand(len(self._places), *tokens.shape[1:]), self._places.argsort(1))

    def unpack(self, results: Tensor, kept: slice | Tensor = slice(None)) -> Tensor:
        """The results of the `kept` tokens, in the caller's order."""
        return results[:, kept] if self._places is None else _take(results, self._places[:, kept])


def _take(tensor: Tensor, columns: Tensor) -> Tensor:
    columns = columns.to(tensor.device)
    first = torch.arange(len(tensor), device=tensor.device)[:, None] * tensor.shape[1]
    return tensor.flatten(0, 1).index_select(0, (first + columns).flatten()).unflatten(0, columns.shape)
