"""Shapes for made-up inputs, from the declared ones and the names of their open dimensions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx import TensorProto

from onnx_mps.errors import InputError
from onnx_mps.nn.calling import Port

Shape = tuple[int, ...]

# Open sizes are halved until all made-up inputs together have no more elements than the first of these. The second
# bounds what the file or the user has fixed.
_COMFORTABLE, _MOST_ELEMENTS = 1 << 22, 1 << 28
_PAST = 5


class OpenSizes(NamedTuple):
    """The sizes for open dimensions: a sequence or signal, an image's side, an attention head, the batch, a cache."""

    length: int
    side: int
    head: int
    batch: int = 1
    past: int = 0


_TRIED_IN_TURN = [
    OpenSizes(16, 64, 64),
    OpenSizes(16, 224, 128),
    OpenSizes(512, 224, 96),
    OpenSizes(256, 640, 256),
    OpenSizes(3000, 32, 80),
    OpenSizes(1, 32, 32),
    OpenSizes(64, 256, 48),
    OpenSizes(128, 384, 16),
    # A vision transformer takes one size of image, though its file may leave that open.
    *(OpenSizes(16, side, 64) for side in (28, 96, 112, 128, 160, 192, 288, 320, 336, 448, 512, 518)),
]


def _is_past(name: str) -> bool:
    return bool(re.search(r"(?i)past|cache", name)) and not _is_total(name) and not _is_head(name)


def _is_total(name: str) -> bool:
    return bool(re.search(r"(?i)total|past.*\+|\+.*past", name))


def _is_head(name: str) -> bool:
    return bool(re.search(r"(?i)head_?(size|dim)|cache_dim", name))


def has_cache(ports: Sequence[Port]) -> bool:
    return any(isinstance(size, str) and _is_past(size) for port in ports for size in port.shape or ())


def cache_length(shapes: Sequence[tuple[Port, Shape]]) -> int:
    """How many tokens the caches among these inputs hold."""
    axes = (axis for port, shape in shapes for axis in zip(port.shape or (), shape))
    return next((size for name, size in axes if isinstance(name, str) and _is_past(name)), 0)


def check_dims(ports: Sequence[Port], dims: Mapping[str, int]) -> None:
    named = {size for port in ports for size in port.shape or () if isinstance(size, str)} - {"?"}
    for name, size in dims.items():
        if name not in named or size < 0:
            raise InputError(f"Cannot set {name!r} to {size}. The model's named dimensions are: {sorted(named)}.")


def candidate_shapes(
    ports: Sequence[Port], given: Sequence[tuple[Port, Shape]], dims: Mapping[str, int], fill_cache: bool
) -> Iterator[list[Shape]]:
    """Shapes for `ports`, the likeliest first. They agree with those of the `given` inputs."""
    known, tried = dict(dims), list(_TRIED_IN_TURN)
    batch = 1
    for port, shape in reversed(given):
        open_sizes = {axis: n for axis, n in enumerate(shape) if not isinstance((port.shape or shape)[axis], int)}
        known |= {name: size for name, size in zip(port.shape or (), shape) if isinstance(name, str) and name != "?"}
        if len(shape) > 1:
            batch = open_sizes.get(0, batch)
            tried.insert(0, _TRIED_IN_TURN[0]._replace(length=open_sizes.get(len(shape) - 1, tried[0].length)))
    seen = []
    for sizes in tried:
        shapes = _fitted(ports, known, sizes._replace(batch=batch, past=_PAST * fill_cache))
        if shapes not in seen:
            seen.append(shapes)
            yield shapes


def _fitted(ports: Sequence[Port], known: Mapping[str, int], sizes: OpenSizes) -> list[Shape]:
    """The inputs' shapes, with the open sizes halved while they are too large and halving helps."""
    shapes = _shapes(ports, known, sizes)
    while (count := sum(map(math.prod, shapes))) > _COMFORTABLE and max(sizes.length, sizes.side) > 2:
        smaller = sizes._replace(length=-(-sizes.length // 2), side=max(sizes.side // 2, 2))
        if sum(map(math.prod, _shapes(ports, known, smaller))) > count * 0.75:
            break
        sizes, shapes = smaller, _shapes(ports, known, smaller)
    if count > _MOST_ELEMENTS:
        port, shape = max(zip(ports, shapes), key=lambda pair: math.prod(pair[1]))
        raise InputError(
            f"Input {port.name!r} would have shape {list(shape)}, which is too large to make up: the limit for all "
            f"inputs is {_MOST_ELEMENTS:,} elements. Pass a value for it, or smaller dimensions."
        )
    return shapes


def _shapes(ports: Sequence[Port], known: Mapping[str, int], sizes: OpenSizes) -> list[Shape]:
    chosen = dict(known)
    past = next((size for name, size in known.items() if _is_past(name)), sizes.past)
    # A decoder with a filled cache is asked for one token, which is all that some of them take.
    queries = next((size for name, size in known.items() if _is_query(name)), 1 if past else sizes.length)

    def open_size(port: Port, axis: int, name: str) -> int:
        declared = port.shape or (None,)
        if _is_head(name):
            return sizes.head
        if _is_total(name):
            return past + queries
        if _is_past(name):
            return past
        if _is_query(name):
            return queries
        if re.search(r"(?i)seq|len|time|frame|token|sample", name):
            return sizes.length
        if axis == 0 or re.search(r"(?i)batch", name):
            return sizes.batch
        if len(declared) >= 4:
            return 3 if axis == 1 and declared[-1] not in (1, 3) else sizes.side
        is_signal = port.onnx_type == TensorProto.FLOAT and not re.fullmatch(r"(?i).*state.*|[hc]\d?", port.name)
        return sizes.length if axis == len(declared) - 1 or is_signal else sizes.batch

    def size_of(port: Port, axis: int, size: int | str | None) -> int:
        if isinstance(size, int):
            return size
        if size is None or size == "?":
            return open_size(port, axis, "")
        return chosen.setdefault(size, open_size(port, axis, size))

    return [
        tuple(size_of(port, *axis) for axis in enumerate((None,) if port.shape is None else port.shape))
        for port in ports
    ]


def _is_query(name: str) -> bool:
    """Whether it counts the new tokens of a decoder."""
    return bool(re.search(r"(?i)seq", name)) and not re.search(r"(?i)past|cache|total|encoder|\+", name)
