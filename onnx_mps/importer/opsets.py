"""Converts standard nodes between opsets, since a file has one opset for all of them.

Most new versions of an operator only take more types, add an attribute, or turn an attribute into an input, and the
schemas say which. The few that changed their meaning have a rule. onnx's own converter works on whole protos, and
has no way down for Shape, Split, Pad or LayerNormalization.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnx.defs import onnx_opset_version

from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.errors import SaveError
from onnx_mps.importer.respelling import NoSuchForm, Respelling
from onnx_mps.ir.editing import constant, sweep
from onnx_mps.ir.graph import Graph, Model, Node
from onnx_mps.ir.schemas import find_schema

_OLDEST = 7  # before it, broadcasting and much else had other rules
# The version at which an operator's meaning changed in a way that no rule follows.
_BARRIERS = {"DFT": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16, "Scan": 9}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")


def settle_opset(model: Model) -> None:
    """Bring every node to the model's opset, or failing that, to the first later one that can express them all."""
    own, first_failure = model.opsets[""], None
    # Functions have an opset of their own, which must stay that of the graph.
    for version in [own] if model.functions else range(own, onnx_opset_version() + 1):
        respellings = {}
        for node in _foreign(model.graph, version, own):
            try:
                respellings[node] = Respelling(node, version)
                _respell(respellings[node], node)
            except NoSuchForm:
                first_failure = first_failure or node
                for respelling in respellings.values():
                    respelling.discard()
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


def _respell(new: Respelling, node: Node) -> None:
    low, high = sorted((node.opset, new.opset))
    if low < _OLDEST or low < _BARRIERS.get(node.op, 0) <= high:
        raise NoSuchForm
    rule = _RULES.get(node.op)
    if not (rule and rule(new, node, low, high)):
        new.respell(node.op, node.inputs, node.attributes, node.opset)


def _apply(graph: Graph, respellings: dict[Node, Respelling]) -> None:
    nodes = []
    for node in list(graph.nodes):
        for subgraph in node.subgraphs.values():
            _apply(subgraph, respellings)
        nodes += respellings[node].apply() if node in respellings else [node]
    graph.nodes = nodes
    sweep(graph)


def _softmax(new: Respelling, node: Node, low: int, high: int) -> bool:
    """Respell a Softmax, which before opset 13 took the axes from `axis` on together."""
    if not low < 13 <= high:
        return False
    x, is_old = node.present_inputs[0], node.opset < 13
    axis = node.attributes.get("axis", 1 if is_old else -1)
    if axis == -1 or axis + 1 == x.rank:
        new.add(node.op, x, axis=axis if x.rank is None else x.rank - 1)
    elif is_old:
        flat = new.add(node.op, new.add("Flatten", x, axis=axis), axis=1)
        new.add("Reshape", flat, new.add("Shape", x))
    elif x.rank is None:
        raise NoSuchForm
    else:
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        last = new.add(node.op, new.add("Transpose", x, perm=tuple(order)), axis=x.rank - 1)
        new.add("Transpose", last, perm=tuple(order))
    return True


def _shape(new: Respelling, node: Node, low: int, high: int) -> bool:
    if new.opset >= 15 or not node.attributes:
        return False
    bounds = node.attributes.get("start", 0), node.attributes.get("end", np.iinfo(np.int64).max)
    new.add("Slice", new.add("Shape", *node.inputs), *(constant([n]) for n in bounds))
    return True


def _split(new: Respelling, node: Node, low: int, high: int) -> bool:
    """Respell a Split into equal parts.

    Parts of equal size need `num_outputs` from opset 18, and only since then may the last be smaller.
    """
    if not low < 18 <= high or node.input(1) or "split" in node.attributes:
        return False
    x, axis, count = node.present_inputs[0], node.attributes.get("axis", 0), len(node.outputs)
    if node.opset < 18:
        new.add("Split", x, axis=axis, num_outputs=count)
    elif isinstance(size := x.shape and x.shape[axis], int):
        part = -(-size // count)
        new.add("Split", x, constant([part] * (count - 1) + [size - part * (count - 1)]), axis=axis)
    else:
        raise NoSuchForm
    return True


def _layer_norm(new: Respelling, node: Node, low: int, high: int) -> bool:
    x, axis = node.present_inputs[0], node.attributes.get("axis", -1)
    if new.opset >= 17 or x.rank is None or x.dtype not in FLOATS or any(y.users for y in node.outputs[1:]):
        return False
    wide = TensorProto.DOUBLE if x.dtype == TensorProto.DOUBLE else TensorProto.FLOAT
    number = helper.tensor_dtype_to_np_dtype(wide)
    axes = constant(range(axis % x.rank, x.rank))
    y = x if x.dtype == wide else new.add("Cast", x, to=wide)
    centred = new.add("Sub", y, new.add("ReduceMean", y, axes))
    variance = new.add("ReduceMean", new.add("Pow", centred, constant(2, number)), axes)
    deviation = new.add("Sqrt", new.add("Add", variance, constant(node.attributes.get("epsilon", 1e-5), number)))
    y = new.add("Div", centred, deviation)
    y = new.add("Mul", y if x.dtype == wide else new.add("Cast", y, to=x.dtype), node.inputs[1])
    if node.input(2):
        new.add("Add", y, node.inputs[2])
    return True


def _cast_like(new: Respelling, node: Node, low: int, high: int) -> bool:
    x, like = node.present_inputs
    return bool(new.opset < 15 and like.dtype and new.add("Cast", x, to=like.dtype))


def _hard_swish(new: Respelling, node: Node, low: int, high: int) -> bool:
    return new.opset < 14 and bool(new.add("Mul", *node.inputs, new.add("HardSigmoid", *node.inputs, alpha=1 / 6)))


def _mish(new: Respelling, node: Node, low: int, high: int) -> bool:
    (x,) = node.inputs
    return new.opset < 18 and bool(new.add("Mul", x, new.add("Tanh", new.add("Softplus", x))))


def _resize(new: Respelling, node: Node, low: int, high: int) -> bool:
    """Respell a Resize, whose unused `roi` and `scales` were empty before opset 13, and are absent since."""
    if not low < 13 <= high:
        return False
    x, *settings = map(node.input, range(4))
    if node.opset < 13:
        settings = [None if value and value.data and not value.data.size else value for value in settings]
    else:
        settings[:2] = [value or constant([], np.float32) for value in settings[:2]]
    return bool(new.add("Resize", x, *settings, **node.attributes))


def _grid_sample(new: Respelling, node: Node, low: int, high: int) -> bool:
    if not low < 20 <= high:
        return False
    mode = node.attributes.get("mode", "linear").removeprefix("bi")
    if new.opset < 20 and node.present_inputs[0].rank != 4:
        raise NoSuchForm
    mode = f"bi{mode}" if new.opset < 20 and mode != "nearest" else mode
    settings: dict[str, Any] = node.attributes | {"mode": mode}
    return bool(new.add("GridSample", *node.inputs, **settings))


def _scatter(new: Respelling, node: Node, low: int, high: int) -> bool:
    """Rule out opsets before 18 for the reductions that came with it."""
    if new.opset < 18 and node.attributes.get("reduction") in ("min", "max"):
        raise NoSuchForm
    return False


def _pad(new: Respelling, node: Node, low: int, high: int) -> bool:
    if new.opset < 19 and node.attributes.get("mode") == "wrap":
        raise NoSuchForm
    return False


# The operators whose meaning changed between opsets, or that an older opset spells in several nodes.
# Each rule gets the lower and the higher of the two opsets, and says whether it has respelt the node.
_RULES: dict[str, Callable[[Respelling, Node, int, int], bool]] = {
    **dict.fromkeys(_SOFTMAXES, _softmax),
    "CastLike": _cast_like,
    "GridSample": _grid_sample,
    "HardSwish": _hard_swish,
    "LayerNormalization": _layer_norm,
    "Mish": _mish,
    "Pad": _pad,
    "Resize": _resize,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Shape": _shape,
    "Split": _split,
}
