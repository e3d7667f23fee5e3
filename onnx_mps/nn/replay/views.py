"""Takes the needless views out of a recording without gradients. Each costs the host a fifth of a launch.

Layers reshape a tensor for their product and back again, while a shader only wants to know where it starts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, fx

from onnx_mps.nn.replay.spares import ALLOCATIONS

# Keys of a recorded node's `meta`.
LAYOUT = "layout"  # of its result, if that is one tensor
IS_VIEW = "is_view"  # it computes nothing: its results lie in the memory of its first argument
IS_LAUNCH = "is_launch"  # it launches a shader

_RESHAPES = {"expand", "flatten", "permute", "reshape", "squeeze", "t", "transpose", "unflatten", "unsqueeze", "view"}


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
    for node in graph.nodes:
        source = node.args[0] if node.args else None
        if node.meta.get(IS_LAUNCH):
            node.args = fx.node.map_arg(node.args, lambda x: bases[x] if _is_all_of(x, bases.get(x)) else x)
        elif not (isinstance(source, fx.Node) and _have_one_dtype(node, source)):
            continue
        elif _is_reshape(node):
            base = bases[node] = bases.get(source, source)
            _turn_into(node, Tensor.as_strided, base, node.meta[LAYOUT].shape, node.meta[LAYOUT].strides)
            if node.meta[LAYOUT] == base.meta[LAYOUT]:
                # The caller gets a tensor of its own, as it does without a replay.
                node.replace_all_uses_with(base, lambda user: user.op != "output")
        elif _name_of(node) in ALLOCATIONS and node.meta[LAYOUT].is_contiguous and node.meta[LAYOUT].shape:
            # Of all the ways to ask for it, this costs least.
            _turn_into(node, Tensor.new_empty, bases.get(source, source), *node.meta[LAYOUT].shape)


def drop_unused_views(graph: fx.Graph) -> None:
    """Such as those that were only made to read a size, and those that `shorten_views` has bypassed."""
    for node in reversed(graph.nodes):
        if not node.users and node.meta.get(IS_VIEW):
            graph.erase_node(node)


def _is_reshape(node: fx.Node) -> bool:
    """Whether the call changes nothing but sizes and strides."""
    if _name_of(node) == "as_strided":
        return len(node.args) == 3 and not node.kwargs  # a fourth argument moves the start
    return node.meta[IS_VIEW] and _name_of(node) in _RESHAPES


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
