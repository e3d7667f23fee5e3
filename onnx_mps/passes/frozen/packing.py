"""The projections to queries, keys and values become one Linear, named `qkv`."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch

from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.ir import Data, Graph, Node, Value, constant
from onnx_mps.passes.editor import Editor, rewrite
from onnx_mps.passes.frozen.ownership import own_weights

_ATTENTION = {"onnx_mps.FusedAttention", "Attention", "com.microsoft.MultiHeadAttention"}
_ON_THE_WAY = VIEWS | {"Concat", "Mul", "RMSNormalization", "RotaryEmbedding", "onnx_mps.AddProduct"}
_LONGEST_WAY = 8


def pack_projections(graph: Graph) -> None:
    # Nodes of other graphs may run at other times, or never.
    position = {node: index for index, node in enumerate(graph.nodes)}
    packed: dict[Node, Value] = {}

    def is_projection(node: Node) -> bool:
        is_linear = node.kind == "onnx_mps.Linear" and node in position
        return is_linear and bool(own_weights(node)) and _feeds_attention(node.output)

    def visit(node: Node, editor: Editor) -> None:
        if node not in packed and is_projection(node):
            readers = [user for user in node.present_inputs[0].users if isinstance(user, Node) and is_projection(user)]
            group = sorted((user for user in readers if _form(user) == _form(node)), key=position.__getitem__)
            if len(group) > 1:
                packed.update(zip(group, _pack(group, editor)))
        if node in packed:
            packed[node].name = node.output.name
            editor.forward(packed[node])

    rewrite(graph, visit)


def _feeds_attention(value: Value, steps: int = _LONGEST_WAY) -> bool:
    """Other layers that share an input may be heads, which users replace."""
    users = [user for user in value.users if isinstance(user, Node)] if steps else []
    return any(
        user.kind in _ATTENTION or (user.kind in _ON_THE_WAY and _feeds_attention(user.output, steps - 1))
        for user in users
    )


def _form(linear: Node) -> list[object]:
    return [(value.dtype, (value.shape or ())[1:]) for value in linear.present_inputs[1:]]


def _pack(group: list[Node], editor: Editor) -> list[Value]:
    columns = zip(*([value.data for value in node.present_inputs[1:] if value.data] for node in group))
    weights = [Value("", data=_stacked(parts)) for parts in columns]
    joint = editor.add("onnx_mps.Linear", group[0].inputs[0], *weights)
    assert joint.producer
    joint.producer.scope = ".".join([*group[0].scope.split(".")[:-1], "qkv"])
    joint.producer.origins = [origin for node in group for origin in node.origins]
    sizes = [(node.present_inputs[1].shape or ())[0] for node in group]
    parts = editor.add_many("Split", [joint, constant(sizes, np.int64)], len(group), axis=-1)
    for part, node in zip(parts, group):
        part.facts = node.output.facts
    return parts


def _stacked(parts: tuple[Data, ...]) -> Data:
    bounds = [0, *accumulate(part.shape[0] for part in parts)]
    return replace(
        parts[0],
        shape=(bounds[-1], *parts[0].shape[1:]),
        read=lambda: torch.cat([part.read() for part in parts]),
        name="",
        bindings=tuple(
            binding._replace(rows=rows) for part, rows in zip(parts, pairwise(bounds)) for binding in part.bindings
        ),
        read_transposed=None,
        known_array=None,
        overwrites={site: array for part in parts for site, array in part.overwrites.items()},
    )
