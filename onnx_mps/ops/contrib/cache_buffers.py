"""Lets a decoding step extend the cache without copying it, and without touching a tensor that anyone still holds.

A step returns views of buffers with rows to spare. When those views come back as the next step's past, that step
writes into the buffers of the step before, which lack only two rows. It does so only if no tensor uses their memory
any more and neither pair has been changed. In every other case it fills new buffers, as a copy would. So the two
pairs take turns in an ordinary loop, while a cache that is kept, continued twice or edited stays as its owner left it.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor
from torch._C import _storage_Use_Count  # torch has no public way to tell whether a tensor's views are gone

# Buffers grow in steps of this many rows.
_ROWS = 128
# The users of a buffer that has no views: the tensor itself, and the storage object that we hold.
_IDLE = 2


def capacity_for(rows: int) -> int:
    return (rows // _ROWS + 1) * _ROWS


class Buffers:
    """The keys and values of one layer, [batch, heads, capacity, size]."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.capacity = keys, values, keys.shape[2]
        self.total = 0  # rows from here on are zeros
        self._storages = keys.untyped_storage(), values.untyped_storage()
        self._versions = keys._version, values._version

    def is_unchanged(self) -> bool:
        """Whether only our shader has written to them. Views count their changes together with their base."""
        return (self.keys._version, self.values._version) == self._versions

    def is_free(self) -> bool:
        """Whether they are unchanged, and no other tensor uses their memory."""
        keys, values = self._storages
        return _storage_Use_Count(keys._cdata) == _storage_Use_Count(values._cdata) == _IDLE and self.is_unchanged()


class Step(NamedTuple):
    """What a step left for the one that continues it.

    written: the row of each batch entry's new token, on the device.
    spare: the buffers of its own past, if those were ours.
    """

    buffers: Buffers
    written: Tensor
    spare: Buffers | None
    key_view: weakref.ref[Tensor]
    value_view: weakref.ref[Tensor]


# By the id of the keys that were handed out. An entry goes when they do.
_steps: dict[int, Step] = {}


def hand_out(buffers: Buffers, rows: int, written: Tensor, spare: Buffers | None) -> tuple[Tensor, Tensor]:
    """The first rows of the buffers, as a step's results."""
    # `narrow` gives the same views at over twice the cost.
    (batch, heads, _, size), strides = buffers.keys.shape, buffers.keys.stride()
    shape = batch, heads, rows, size
    keys, values = buffers.keys.as_strided(shape, strides), buffers.values.as_strided(shape, strides)
    identity, forget = id(keys), _steps.pop
    key_view = weakref.ref(keys, lambda _: forget(identity, None))
    _steps[identity] = Step(buffers, written, spare, key_view, weakref.ref(values))
    return keys, values


def claim(keys: Tensor, values: Tensor) -> Step | None:
    """The step whose unchanged results these are. Only the first to continue it gets it."""
    step = _steps.pop(id(keys), None)
    if step is None or step.value_view() is not values or not step.buffers.is_unchanged():
        return None
    # An assignment to `.data`, as in reordering beams, keeps both a tensor's identity and its version.
    return step if _begins(step.buffers.keys, keys) and _begins(step.buffers.values, values) else None


def _begins(buffer: Tensor, view: Tensor) -> bool:
    """Whether the view is still the first rows of each entry of the buffer."""
    return view.data_ptr() == buffer.data_ptr() and view.stride() == buffer.stride() and view.size(0) == buffer.size(0)
