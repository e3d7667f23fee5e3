"""Takes the needless views out of a recording without gradients. Each costs the host a fifth of a launch.

Layers reshape a tensor for their product and back again, while a shader only wants to know where it starts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, fx

# Keys of a recorded node's `meta`.
LAYOUT = "layout"  # of its result, if that is one tensor
IS_VIEW = "is_view"  # it computes nothing: its results lie in the memory of its first argument
IS_LAUNCH = "is_launch"  # it launches a shader

# These change nothing but sizes and strides, and start where their argument does.
_RESHAPES = {"expand", "flatten", "permute", "reshape", "squeeze", "t", "transpose", "unflatten", "unsqueeze", "view"}
_ALLOCATIONS = {"empty_like", "new_empty"}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_contiguous: bool

    @classmethod
    def of(cls, x: Tensor) -> Layout:
        return cls(tuple(x.shape), x.stride(), x.dtype, x.is_contiguous())


def shorten_views(graph: fx.Graph) -> None:
    """Every call reads the same memory as before, and torch's operators see the same sizes and strides."""
    bases: dict[fx.Node, fx.Node] = {}
    allocations: list[fx.Node] = []
    for node in graph.nodes:
        source = node.args[0] if node.args else None
        if node.meta.get(IS_LAUNCH):
            node.args = fx.node.map_arg(node.args, lambda x: bases[x] if _is_all_of(x, bases.get(x)) else x)
        elif not (isinstance(source, fx.Node) and _have_one_dtype(node, source)):
            continue
        elif node.meta.get(IS_VIEW) and _name_of(node) in _RESHAPES:
            bases[node] = bases.get(source, source)
            _turn_into(node, Tensor.as_strided, bases[node], *node.meta[LAYOUT][:2])
        elif _name_of(node) in _ALLOCATIONS and node.meta[LAYOUT].is_contiguous and node.meta[LAYOUT].shape:
            _turn_into(node, Tensor.new_empty, bases.get(source, source), *node.meta[LAYOUT].shape)
            allocations.append(node)
    drop_unused_views(graph)
    for node in allocations:
        _allocate_as_read(node)


def drop_unused_views(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.meta.get(IS_VIEW):
            graph.erase_node(node)


def _allocate_as_read(allocation: fx.Node) -> None:
    """If shaders fill a tensor that is then read in another shape, it is made in that shape."""
    readers = [user for user in allocation.users if not (user.meta.get(IS_LAUNCH) or user.target is Tensor.new_empty)]
    if len(readers) != 1 or readers[0].target is not Tensor.as_strided or not _is_all_of(readers[0], allocation):
        return
    view, layout = readers[0], readers[0].meta[LAYOUT]
    # Along an axis of size 1 a contiguous view may have any stride, and torch chooses its kernels by those too.
    if layout.shape and layout.strides == torch.empty(layout.shape, device="meta").stride():
        allocation.args, allocation.meta[LAYOUT] = (allocation.args[0], *layout.shape), layout
        view.replace_all_uses_with(allocation)
        view.graph.erase_node(view)


def _is_all_of(view: fx.Node, base: fx.Node | None) -> bool:
    """Whether the view has all the elements of its base, in their order."""
    if base is None:
        return False
    ours, theirs = view.meta[LAYOUT], base.meta[LAYOUT]
    return ours.is_contiguous and theirs.is_contiguous and math.prod(ours.shape) == math.prod(theirs.shape)


def _have_one_dtype(node: fx.Node, source: fx.Node) -> bool:
    return LAYOUT in node.meta and LAYOUT in source.meta and node.meta[LAYOUT].dtype is source.meta[LAYOUT].dtype


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "")


def _turn_into(node: fx.Node, function: fx.node.Target, *arguments: fx.node.Argument) -> None:
    node.target, node.args, node.kwargs = function, arguments, {}
