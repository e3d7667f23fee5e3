"""Finds the likely cause of an index out of range, for an error that a device raises long after the node ran."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnx_mps.ir import Graph, Node, Value, produced_by
from onnx_mps.ir.search import reachable

# For each operator that reads a table by index: the positions of the indices and of the table among its inputs.
_LOOKUPS = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "GatherBlockQuantized"), ((1, 0),)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "ArrayFeatureExtractor"), ((1, 0),)),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), ((1, 0),)),
    **dict.fromkeys(("EmbedLayerNormalization", "QEmbedLayerNormalization"), ((0, 2), (1, 4), (8, 3))),
    "RotaryEmbedding": ((3, 1), (1, 2)),
    "GroupQueryAttention": ((5, 7), (9, 7)),
}
_ALONG_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_NAMED = 3


class _TableRead(NamedTuple):
    node: Node
    indices: Value
    sizes: tuple[object, ...]  # of the axes that may be indexed


def likely_cause(graph: Graph, index: int, size: int) -> str | None:
    """A sentence about the nodes that could have used `index` on an axis of `size`, and the inputs that they read."""
    lookups = [lookup for node in graph.walk() for lookup in _lookups(node)]
    suspects = [lookup for lookup in lookups if size in lookup.sizes]
    suspects = suspects or [lookup for lookup in lookups if not all(isinstance(n, int) for n in lookup.sizes)]
    traced = [(lookup.node, *_sources(graph, lookup.indices)) for lookup in suspects]
    # Indices that a caller's values decide are the likelier to be wrong.
    traced = [suspect for suspect in traced if suspect[1]] or traced
    if not traced:
        return None
    causes = [f"{node.origins[0]}{_describe(values, sizes)}" for node, values, sizes in traced[:_NAMED]]
    return (
        f"The GPU reports this late. The likely cause is index {index} into a table of {size} entries in "
        f"{'; or in '.join(causes)}. On the CPU the same call fails at the node itself."
    )


def _lookups(node: Node) -> Iterator[_TableRead]:
    for indices, table in ((node.input(i), node.input(j)) for i, j in _LOOKUPS.get(node.op, ())):
        if indices is None or table is None or indices.facts.contents is not None:
            continue
        if indices.data is not None and (
            table.data is not None or table.facts.contents is not None or not indices.rank
        ):
            continue  # the host evaluates these
        sizes = table.shape or (None,)
        if node.op in _ALONG_AXIS and table.shape:
            sizes = (sizes[node.attributes.get("axis", 0) % len(sizes)],)
        yield _TableRead(node, indices, sizes)


def _sources(graph: Graph, value: Value) -> tuple[list[str], list[str]]:
    """The inputs whose values reach `value`, and those of which only the size does."""

    def steps_back(state: tuple[Value, bool]) -> list[tuple[Value, bool]]:
        result, only_size = state
        return [(source, only_size or bool(produced_by(result, "Shape", "Size"))) for source in result.operands]

    reached = set(reachable((value, False), steps_back))
    by_value, by_size = ([x.name for x in graph.inputs if (x, only_size) in reached] for only_size in (False, True))
    return by_value, by_size


def _describe(by_value: list[str], by_size: list[str]) -> str:
    names = " and ".join(map(repr, (by_value or by_size)[:_NAMED]))
    return f", whose indices come from {'' if by_value else 'the size of '}input {names}" if names else ""
