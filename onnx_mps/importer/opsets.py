"""Converts standard nodes between opsets, since a file has one opset for all of them.

Most new versions of an operator only take more types, add an attribute, or turn an attribute into an input, and the
schemas say which. The few that changed their meaning have a rule. onnx's own converter works on whole protos, and
has no way down for Shape, Split, Pad or LayerNormalization.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from onnx import TensorProto, helper
from onnx.defs import onnx_opset_version

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.errors import SaveError
from onnx_mps.importer.respelling import NoSuchForm, Respelling
from onnx_mps.ir.editing import constant, remove_if_unused
from onnx_mps.ir.graph import Graph, Model, Node, Value
from onnx_mps.ir.schemas import find_schema

_OLDEST = 7  # before it, broadcasting and much else had other rules
# The version at which an operator's meaning changed in a way that no rule follows.
_BARRIERS = {"DFT": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16, "Scan": 9}
# Attributes of Pad and of the scatters, each with a value and the version that brought it.
_NEW_VALUES = [("mode", "wrap", 19), ("reduction", "max", 18), ("reduction", "min", 18)]


def settle_opset(model: Model) -> None:
    """Bring every node to the model's opset, or failing that, to the first later one that can express them all."""
    own, failures = model.opsets[""], []
    # Functions have an opset of their own, which must stay that of the graph.
    for version in [own] if model.functions else range(own, onnx_opset_version() + 1):
        foreign = list(_foreign(model.graph, version, own))
        if failure := next((node for node in foreign if not _can_respell(node, version)), None):
            failures.append(failure)
            continue
        rewrite(model.graph, partial(_respell_if_among, set(foreign), version))
        model.opsets[""] = version
        return
    raise SaveError(
        f"{failures[0].op} of opset {failures[0].opset}, which {failures[0].origins[0]} needs, cannot be written "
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


def _can_respell(node: Node, version: int) -> bool:
    """Try it, and leave the graph as it was, since another node may rule the opset out."""
    added: list[Node] = []
    try:
        _respelt(Respelling(added, node, version), node)
    except NoSuchForm:
        return False
    finally:
        for each in added:
            remove_if_unused(each)
    return True


def _respell_if_among(foreign: set[Node], version: int, node: Node, editor: Editor) -> None:
    if node in foreign:
        editor.become_as(_respelt(Respelling(editor.nodes, node, version), node))


def _respelt(new: Respelling, node: Node) -> Value:
    """Add the nodes that compute a node under the other opset, and give their result."""
    low, high = sorted((node.opset, new.opset))
    changed_in, rule = _RULES.get(node.op, (0, None))
    if low < _OLDEST or low < _BARRIERS.get(node.op, 0) <= high:
        raise NoSuchForm
    if any(node.attributes.get(name) == value and new.opset < since for name, value, since in _NEW_VALUES):
        raise NoSuchForm
    result = rule(new, node) if rule and low < changed_in <= high else None
    return result or new.respell(node.op, node.inputs, node.attributes, node.opset)


def _softmax(new: Respelling, node: Node) -> Value:
    """Respell a Softmax, which before opset 13 took the axes from `axis` on together."""
    x, is_old = node.present_inputs[0], node.opset < 13
    axis = node.attributes.get("axis", 1 if is_old else -1)
    if axis == -1 or axis + 1 == x.rank:
        return new.add(node.op, x, axis=axis if x.rank is None else x.rank - 1)
    if is_old:
        flat = new.add(node.op, new.add("Flatten", x, axis=axis), axis=1)
        return new.add("Reshape", flat, new.add("Shape", x))
    if x.rank is None:
        raise NoSuchForm
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    last = new.add(node.op, new.add("Transpose", x, perm=tuple(order)), axis=x.rank - 1)
    return new.add("Transpose", last, perm=tuple(order))


def _shape(new: Respelling, node: Node) -> Value | None:
    if not node.attributes:
        return None
    bounds = node.attributes.get("start", 0), node.attributes.get("end", np.iinfo(np.int64).max)
    return new.add("Slice", new.add("Shape", *node.inputs), *(constant([n]) for n in bounds))


def _split(new: Respelling, node: Node) -> Value | None:
    """Respell a Split into equal parts.

    Parts of equal size need `num_outputs` from opset 18, and only since then may the last be smaller.
    """
    if node.input(1) or "split" in node.attributes:
        return None
    x, axis, count = node.present_inputs[0], node.attributes.get("axis", 0), len(node.outputs)
    if node.opset < 18:
        return new.add("Split", x, axis=axis, num_outputs=count)
    if not isinstance(size := x.shape and x.shape[axis], int):
        raise NoSuchForm
    part = -(-size // count)
    return new.add("Split", x, constant([part] * (count - 1) + [size - part * (count - 1)]), axis=axis)


def _layer_norm(new: Respelling, node: Node) -> Value:
    x, axis = node.present_inputs[0], node.attributes.get("axis", -1)
    if x.rank is None or x.dtype not in FLOATS or any(y.users for y in node.outputs[1:]):
        raise NoSuchForm
    wide = TensorProto.DOUBLE if x.dtype == TensorProto.DOUBLE else TensorProto.FLOAT
    number = helper.tensor_dtype_to_np_dtype(wide)
    axes = constant(range(axis % x.rank, x.rank))
    y = x if x.dtype == wide else new.add("Cast", x, to=wide)
    centred = new.add("Sub", y, new.add("ReduceMean", y, axes))
    variance = new.add("ReduceMean", new.add("Pow", centred, constant(2, number)), axes)
    deviation = new.add("Sqrt", new.add("Add", variance, constant(node.attributes.get("epsilon", 1e-5), number)))
    y = new.add("Div", centred, deviation)
    y = new.add("Mul", y if x.dtype == wide else new.add("Cast", y, to=x.dtype), node.inputs[1])
    return new.add("Add", y, node.inputs[2]) if node.input(2) else y


def _cast_like(new: Respelling, node: Node) -> Value | None:
    x, like = node.present_inputs
    return new.add("Cast", x, to=like.dtype) if like.dtype else None


def _hard_swish(new: Respelling, node: Node) -> Value:
    return new.add("Mul", *node.inputs, new.add("HardSigmoid", *node.inputs, alpha=1 / 6))


def _mish(new: Respelling, node: Node) -> Value:
    return new.add("Mul", *node.inputs, new.add("Tanh", new.add("Softplus", *node.inputs)))


def _resize(new: Respelling, node: Node) -> Value:
    """Respell a Resize, whose unused `roi` and `scales` were empty before opset 13, and are absent since."""
    x, *settings = map(node.input, range(4))
    if node.opset < 13:
        settings = [None if value and value.data and not value.data.size else value for value in settings]
    else:
        settings[:2] = [value or constant([], np.float32) for value in settings[:2]]
    return new.add("Resize", x, *settings, **node.attributes)


def _grid_sample(new: Respelling, node: Node) -> Value:
    mode = node.attributes.get("mode", "linear").removeprefix("bi")
    if new.opset < 20 and node.present_inputs[0].rank != 4:
        raise NoSuchForm
    mode = f"bi{mode}" if new.opset < 20 and mode != "nearest" else mode
    return new.add("GridSample", *node.inputs, **node.attributes | {"mode": mode})


# By operator, the version in which its meaning changed or in which it appeared, and the rule that crosses that.
# A rule gives None where the schemas say enough.
_RULES: dict[str, tuple[int, Callable[[Respelling, Node], Value | None]]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    "CastLike": (15, _cast_like),
    "GridSample": (20, _grid_sample),
    "HardSwish": (14, _hard_swish),
    "LayerNormalization": (17, _layer_norm),
    "Mish": (18, _mish),
    "Resize": (13, _resize),
    "Shape": (15, _shape),
    "Split": (18, _split),
}
