"""Converts standard nodes between opsets, since a file has one opset for all of them.

Most new versions of an operator only take more types, add an attribute, or turn an attribute into an input, and the
schemas say which. The few that changed their meaning have a rule. onnx's own converter works on whole protos, and
has no way down for Shape, Split, Pad or LayerNormalization.
"""

from __future__ import annotations

from collections.abc import Iterator

from onnx.defs import onnx_opset_version

from onnx_mps.errors import SaveError
from onnx_mps.ir.editing import sweep
from onnx_mps.ir.graph import Graph, Node
from onnx_mps.ir.model import Model
from onnx_mps.ir.schemas import find_schema
from onnx_mps.ir.versions.respelling import NoSuchForm, Respelling
from onnx_mps.ir.versions.rules import RULES

_OLDEST = 7  # before it, broadcasting and much else had other rules
# The version at which an operator's meaning changed in a way that no rule follows.
_BARRIERS = {"DFT": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16, "Scan": 9}


def settle_opset(model: Model) -> None:
    """Bring every node to the model's opset, or failing that, to the first later one that can express them all."""
    own, first_failure = model.opsets[""], None
    # Functions have an opset of their own, which must stay that of the graph.
    for version in [own] if model.functions else range(own, onnx_opset_version() + 1):
        respellings = {}
        for node in _foreign(model.graph, version, own):
            try:
                respellings[node] = _respelt(node, version)
            except NoSuchForm:
                first_failure = first_failure or node
                break
        else:
            _apply(model.graph, respellings)
            model.opsets[""] = version
            return
    assert first_failure
    raise SaveError(
        f"{first_failure.op} of opset {first_failure.opset}, which {first_failure.origins[0]} needs, cannot be written "
        f"in a file of opset {own}, and the file's nodes cannot be moved to a later one. Export it with a later opset."
    )


def _foreign(graph: Graph, version: int, own: int) -> Iterator[Node]:
    for node in graph.walk():
        schema = None if node.domain or node.removed else find_schema("", node.op, node.opset)
        target = schema and find_schema("", node.op, version)
        if schema is None or (target and target.since_version == schema.since_version):
            continue
        # onnxruntime's optimiser writes some operators under opsets older than they are, and reads them there.
        is_early = not target and node.source and node.source.opset == own
        if not is_early:
            yield node


def _respelt(node: Node, version: int) -> Respelling:
    low, high = sorted((node.opset, version))
    if low < _OLDEST or low < _BARRIERS.get(node.op, 0) <= high:
        raise NoSuchForm
    new, rule = Respelling(node, version), RULES.get(node.op)
    if not (rule and rule(new, node, low, high)):
        new.respell(node.op, node.inputs, node.attributes, node.opset, None)
    return new


def _apply(graph: Graph, respellings: dict[Node, Respelling]) -> None:
    nodes = []
    for node in list(graph.nodes):
        for subgraph in node.subgraphs.values():
            _apply(subgraph, respellings)
        nodes += respellings[node].apply() if node in respellings else [node]
    graph.nodes = nodes
    sweep(graph)
