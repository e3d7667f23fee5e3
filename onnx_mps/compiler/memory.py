"""Chooses the dead tensors that a pass uses again in place of allocating.

A shader may write a result over an operand that nothing reads afterwards, which lowers the peak of memory. A small
tensor also waits for the next one of its shape, since allocating costs the host as much as launching.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import torch
import torch.nn.functional as F

from onnx_mps.compiler.graph import found_in
from onnx_mps.compiler.launches import Launch
from onnx_mps.compiler.schedule import Call
from onnx_mps.compiler.symbols import Symbols, example
from onnx_mps.compiler.values import Buffer, Stored

# Like a shader, these keep no reference to their arguments, and their results are new.
_TRUSTED = (F.linear, torch.mm, torch.bmm, torch.Tensor.addmm_, torch.Tensor.scatter_add_)
# A tensor of up to so many elements waits for up to so many steps, which is about a layer.
_LARGEST_WAITING, _LONGEST_WAIT = 1 << 18, 40


def private_buffers(steps: Sequence[Call | Launch], received: Collection[Buffer] = ()) -> set[Buffer]:
    """The buffers whose memory no other tensor can share: only shaders and products have made and seen them.

    received: those that were private when the pass got them.
    """
    private, shared = set(received), set[Buffer]()
    for step in steps:
        if isinstance(step, Launch) or step.fills or step.function in _TRUSTED:
            private.update(x for x in _made_by(step) if not x.is_given)
        else:
            shared.update(_used_by(step))
    return private - shared


def plan_reuse(steps: Sequence[Call | Launch], free: Collection[Buffer], symbols: Symbols) -> dict[Buffer, Buffer]:
    """For some of the buffers that shaders fill, the one that it takes the place of. `free` ones may be taken."""
    last_uses = {x: index for index, step in enumerate(steps) for x in _used_by(step)}
    plan: dict[Buffer, Buffer] = {}
    made: set[Buffer] = set()
    waiting: list[Buffer] = []
    for index, step in enumerate(steps):
        dying = [x for x in dict.fromkeys(_used_by(step)) if x in free and last_uses[x] == index]
        waiting = [x for x in waiting if index - last_uses[x] <= _LONGEST_WAIT]
        for new in _filled_by(step):
            if new in made or new.is_given:
                continue
            made.add(new)
            if old := next((x for x in dying if _can_overwrite(step, x, new, symbols)), None):
                dying.remove(old)
            elif old := next((x for x in waiting if _is_alike(x, new, symbols)), None):
                waiting.remove(old)
            if old:
                plan[new], new.shape = old, old.shape  # which may have more rows, or more axes of size 1
        waiting += [x for x in dying if math.prod(map(example, x.shape)) <= _LARGEST_WAITING]
    return plan


def _is_alike(a: Buffer, b: Buffer, symbols: Symbols) -> bool:
    return a.dtype == b.dtype and symbols.same_shape(a.shape, b.shape)


def _can_overwrite(step: Call | Launch, old: Buffer, new: Buffer, symbols: Symbols) -> bool:
    """Whether each element of `old` is read only by the thread that then writes that element of `new`."""
    if not isinstance(step, Launch) or old in step.written:
        return False
    is_longer = old.rows and not new.rows and symbols.same(math.prod(old.rows), math.prod(new.shape))
    readers = [piece for piece in step.pieces if old in piece.read]
    if len(readers) != 1 or not (_is_alike(old, new, symbols) or (is_longer and old.dtype == new.dtype)):
        return False
    (piece,) = readers
    if any(piece.loads[table].buffer is old for formula in piece.formulas for table in formula.tables):
        return False
    loads = [x for x in piece.loads.values() if x.buffer is old]
    places = [output.place for output in piece.outputs if output.place.buffer is new and not output.blocks]
    return any(
        symbols.same_shape(place.shape, piece.shape) and all(_is_same_view(x, place, symbols) for x in loads)
        for place in places
    )


def _is_same_view(a: Stored, b: Stored, symbols: Symbols) -> bool:
    if not (symbols.same_shape(a.shape, b.shape) and symbols.same(a.offset, b.offset)):
        return False
    axes = zip(a.shape[::-1], a.strides[::-1], b.strides[::-1])
    return all(size == 1 or symbols.same(x, y) for size, x, y in axes)


def _filled_by(step: Call | Launch) -> Sequence[Buffer]:
    if isinstance(step, Call):
        return step.fills
    return [output.place.buffer for piece in step.pieces for output in piece.outputs if output.place.buffer]


def _made_by(step: Call | Launch) -> Iterator[Buffer]:
    yield from _filled_by(step)
    yield from found_in(step.results, Buffer) if isinstance(step, Call) else ()


def _used_by(step: Call | Launch) -> Iterator[Buffer]:
    if isinstance(step, Launch):
        read = [x for piece in step.pieces for x in piece.loads.values()]
    else:
        read = list(found_in((step.arguments, step.keywords), Stored))
    yield from (x.buffer for x in read if x.buffer)
    yield from _made_by(step)
