"""Lets a replay fill a tensor that it is done with, in place of freeing that and allocating another."""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

ALLOCATIONS = {"empty_like", "new_empty"}
# The results of these are new at every call.
_MAKE_NEW = {*ALLOCATIONS, "linear", "matmul"}
# A spare stays in memory until it is used again, so only a small one is kept.
_MOST_BYTES = 1 << 20


class Spares:
    """The tensors that a recorded call has made. One is spare once its memory is freed: nothing can read it then."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, torch.dtype], list[tuple[fx.Node, StorageWeakRef]]] = defaultdict(list)

    def add(self, function: str, x: Tensor, node: fx.Node) -> None:
        if function in _MAKE_NEW and _is_small_and_whole(x):
            self._made[x.numel(), x.dtype].append((node, StorageWeakRef(x.untyped_storage())))

    def take(self, function: str, x: Tensor) -> fx.Node | None:
        """If `x` has just been allocated: the latest spare that could have served."""
        if function in ALLOCATIONS and _is_small_and_whole(x):
            made = self._made[x.numel(), x.dtype]
            for index in reversed(range(len(made))):
                if made[index][1].expired():
                    return made.pop(index)[0]
        return None


def _is_small_and_whole(x: Tensor) -> bool:
    return 0 < x.nbytes <= _MOST_BYTES and x.is_contiguous() and not x.storage_offset()
