"""Converts standard nodes between opsets, since a file has one opset for all of them.

Most new versions of an operator only take more types, add an attribute, or turn an attribute into an input, and the
schemas say which. The few that changed their meaning have a rule here. onnx's own converter works on whole protos,
and has no way down for Shape, Split, Pad or LayerNormalization.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnx.defs import OpSchema, onnx_opset_version

from onnx_mps.errors import SaveError
from onnx_mps.ir.editing import constant, set_inputs, sweep
from onnx_mps.ir.facts import Facts
from onnx_mps.ir.graph import Graph, Node, Value
from onnx_mps.ir.model import Model
from onnx_mps.ir.schemas import find_schema

_OLDEST = 7  # before it, broadcasting and much else had other rules
# The version at which an operator's meaning changed in a way that no rule here follows.
_BARRIERS = {"DFT": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16, "Scan": 9}
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_INPUT_OF_ATTRIBUTE = {"value": "constant_value", "k": "K"}
_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}


class _NoSuchForm(Exception):
    """The node cannot be written under the opset that is being tried."""


def settle_opset(model: Model) -> None:
    """Bring every node to the model's opset, or failing that, to the first later one that can express them all."""
    own, first_failure = model.opsets[""], None
    # Functions have an opset of their own, which must stay that of the graph.
    for version in [own] if model.functions else range(own, onnx_opset_version() + 1):
        plans = {}
        for node in _foreign(model.graph, version, own):
            try:
                plans[node] = _Plan(node, version)
            except _NoSuchForm:
                first_failure = first_failure or node
                break
        else:
            _apply(model.graph, plans)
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


def _apply(graph: Graph, plans: dict[Node, _Plan]) -> None:
    nodes = []
    for node in list(graph.nodes):
        for subgraph in node.subgraphs.values():
            _apply(subgraph, plans)
        nodes += plans[node].apply() if node in plans else [node]
    graph.nodes = nodes
    sweep(graph)


class _Plan:
    """The steps that compute a node under another opset, the last of which the node itself becomes.

    Making a plan leaves the graph as it is, since another node may rule the opset out.
    """

    def __init__(self, node: Node, version: int) -> None:
        self.node, self.version = node, version
        self.steps: list[tuple[str, list[Value | None], dict[str, Any], Value]] = []
        low, high = sorted((node.opset, version))
        if low < _OLDEST or low < _BARRIERS.get(node.op, 0) <= high:
            raise _NoSuchForm
        rule = _RULES.get(node.op)
        if not (rule and rule(self, node, low, high)):
            self._respell(node.op, node.inputs, node.attributes, node.opset, None)

    def add(self, op: str, *inputs: Value | None, dtype: int | None = None, **attributes: Any) -> Value:
        """A further step, spelt as in the newest opset. It has the type of its first input unless `dtype` is given."""
        return self._respell(op, list(inputs), attributes, onnx_opset_version(), dtype)

    def _respell(
        self, op: str, inputs: list[Value | None], attributes: dict[str, Any], opset: int, dtype: int | None
    ) -> Value:
        old, new = find_schema("", op, opset), find_schema("", op, self.version)
        if old is None or new is None or new.deprecated:
            raise _NoSuchForm
        first = next(filter(None, inputs), None)
        result = Value("", Facts(dtype or (first.dtype if first else None)))
        inputs, attributes = _arguments(old, new, inputs, attributes)
        # Axes count from the end only since opset 11.
        if self.version < 11 <= opset and min([attributes.get("axis", 0), *attributes.get("axes", ())]) < 0:
            raise _NoSuchForm
        self.steps.append((op, inputs, attributes, result))
        return result

    def apply(self) -> list[Node]:
        node, nodes = self.node, []
        for op, inputs, attributes, result in self.steps[:-1]:
            nodes.append(Node(op, inputs, [result], attributes, "", self.version, node.origins[:1], node.scope))
        op, inputs, node.attributes, _ = self.steps[-1]
        if op != node.op:
            del node.outputs[1:]
        node.op, node.opset = op, self.version
        set_inputs(node, inputs)
        return [*nodes, node]


def _arguments(
    old: OpSchema, new: OpSchema, inputs: list[Value | None], attributes: dict[str, Any]
) -> tuple[list[Value | None], dict[str, Any]]:
    """The inputs and attributes that say to the `new` schema what these said to the `old`."""
    old_names, new_names = ([formal.name for formal in schema.inputs] for schema in (old, new))
    given, kept = list(inputs), {}
    for name, value in attributes.items():
        slot = _INPUT_OF_ATTRIBUTE.get(name, name)
        if name in new.attributes:
            kept[name] = value
        elif slot in new_names:
            given += [None] * (new_names.index(slot) + 1 - len(given))
            given[new_names.index(slot)] = _as_input(slot, value, inputs[0])
        elif not _is_default(old, name, value):
            raise _NoSuchForm
    attribute_of_input = {slot: name for name, slot in _INPUT_OF_ATTRIBUTE.items()}
    for slot, value in list(zip(old_names, inputs))[len(new_names) :]:
        name = attribute_of_input.get(slot, slot)
        if value is not None and value.constant is not None and name in new.attributes:
            is_list = new.attributes[name].type == OpSchema.AttrType.INTS
            kept[name] = tuple(value.constant.ravel().tolist()) if is_list else _number(value, new, name)
        elif value is not None and not (slot == "steps" and value.constant is not None and (value.constant == 1).all()):
            raise _NoSuchForm
    if len(new_names) < len(old_names):
        del given[len(new_names) :]
    _check_types(new, given)
    return given, {name: value for name, value in kept.items() if value != () or name != "axes"}


def _number(value: Value, schema: OpSchema, name: str) -> float | int:
    assert value.constant is not None
    return (float if schema.attributes[name].type == OpSchema.AttrType.FLOAT else int)(value.constant.item())


def _as_input(slot: str, contents: Any, first: Value | None) -> Value:
    if slot in ("min", "max", "constant_value"):
        dtype = helper.tensor_dtype_to_np_dtype((first and first.dtype) or TensorProto.FLOAT)
        with np.errstate(over="ignore"):
            return constant(np.float32(contents).astype(dtype))
    return constant(contents, np.float32) if slot in ("ratio", "scales") else constant(np.ravel(contents), np.int64)


def _is_default(schema: OpSchema, name: str, value: Any) -> bool:
    """Whether the attribute says what was the case before it existed."""
    if name == "allowzero":  # it only matters to an empty tensor
        return True
    if name == "dilations":
        return set(value) <= {1}
    default = schema.attributes[name].default_value if name in schema.attributes else None
    expected = helper.get_attribute_value(default) if default is not None and default.name else None
    return value == (expected.decode() if isinstance(expected, bytes) else expected)


def _check_types(schema: OpSchema, inputs: list[Value | None]) -> None:
    bound: dict[str, int] = {}
    for index, value in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        if value is None and formal.option == OpSchema.FormalParameterOption.Single:
            raise _NoSuchForm
        if value is None or not value.dtype or value.facts.containers:
            continue
        if f"tensor({TensorProto.DataType.Name(value.dtype).lower()})" not in formal.types:
            raise _NoSuchForm
        if formal.is_homogeneous and bound.setdefault(formal.type_str, value.dtype) != value.dtype:
            raise _NoSuchForm
    if len(inputs) < schema.min_input:
        raise _NoSuchForm


# Each rule gets the lower and the higher of the two opsets, and says whether it made the plan.


def _softmax(plan: _Plan, node: Node, low: int, high: int) -> bool:
    """Before opset 13 the axes from `axis` on were taken together."""
    if not low < 13 <= high:
        return False
    x, is_old = node.present_inputs[0], node.opset < 13
    axis = node.attributes.get("axis", 1 if is_old else -1)
    if axis == -1 or axis + 1 == x.rank:
        plan.add(node.op, x, axis=axis if x.rank is None else x.rank - 1)
    elif is_old:
        flat = plan.add(node.op, plan.add("Flatten", x, axis=axis), axis=1)
        plan.add("Reshape", flat, plan.add("Shape", x, dtype=TensorProto.INT64))
    elif x.rank is None:
        raise _NoSuchForm
    else:
        order = list(range(x.rank))
        order[axis], order[-1] = order[-1], order[axis]
        last = plan.add(node.op, plan.add("Transpose", x, perm=tuple(order)), axis=x.rank - 1)
        plan.add("Transpose", last, perm=tuple(order))
    return True


def _shape(plan: _Plan, node: Node, low: int, high: int) -> bool:
    if plan.version >= 15 or not node.attributes:
        return False
    bounds = node.attributes.get("start", 0), node.attributes.get("end", np.iinfo(np.int64).max)
    plan.add("Slice", plan.add("Shape", *node.inputs, dtype=TensorProto.INT64), *(constant([n]) for n in bounds))
    return True


def _split(plan: _Plan, node: Node, low: int, high: int) -> bool:
    """Parts of equal size need `num_outputs` from opset 18, and only since then may the last be smaller."""
    if not low < 18 <= high or node.input(1) or "split" in node.attributes:
        return False
    x, axis, count = node.present_inputs[0], node.attributes.get("axis", 0), len(node.outputs)
    if node.opset < 18:
        plan.add("Split", x, axis=axis, num_outputs=count)
    elif isinstance(size := x.shape and x.shape[axis], int):
        part = -(-size // count)
        plan.add("Split", x, constant([part] * (count - 1) + [size - part * (count - 1)]), axis=axis)
    else:
        raise _NoSuchForm
    return True


def _layer_norm(plan: _Plan, node: Node, low: int, high: int) -> bool:
    x, axis = node.present_inputs[0], node.attributes.get("axis", -1)
    if plan.version >= 17 or x.rank is None or x.dtype not in _FLOATS or any(y.users for y in node.outputs[1:]):
        return False
    wide = TensorProto.DOUBLE if x.dtype == TensorProto.DOUBLE else TensorProto.FLOAT
    number = helper.tensor_dtype_to_np_dtype(wide)
    axes = constant(range(axis % x.rank, x.rank))
    y = x if x.dtype == wide else plan.add("Cast", x, dtype=wide, to=wide)
    centred = plan.add("Sub", y, plan.add("ReduceMean", y, axes))
    variance = plan.add("ReduceMean", plan.add("Pow", centred, constant(2, number)), axes)
    deviation = plan.add("Sqrt", plan.add("Add", variance, constant(node.attributes.get("epsilon", 1e-5), number)))
    y = plan.add("Div", centred, deviation)
    y = plan.add("Mul", y if x.dtype == wide else plan.add("Cast", y, dtype=x.dtype, to=x.dtype), node.inputs[1])
    if node.input(2):
        plan.add("Add", y, node.inputs[2])
    return True


def _cast_like(plan: _Plan, node: Node, low: int, high: int) -> bool:
    x, like = node.present_inputs
    return bool(plan.version < 15 and like.dtype and plan.add("Cast", x, to=like.dtype))


def _hard_swish(plan: _Plan, node: Node, low: int, high: int) -> bool:
    return plan.version < 14 and bool(plan.add("Mul", *node.inputs, plan.add("HardSigmoid", *node.inputs, alpha=1 / 6)))


def _mish(plan: _Plan, node: Node, low: int, high: int) -> bool:
    (x,) = node.inputs
    return plan.version < 18 and bool(plan.add("Mul", x, plan.add("Tanh", plan.add("Softplus", x))))


def _resize(plan: _Plan, node: Node, low: int, high: int) -> bool:
    """Before opset 13, `roi` and `scales` are empty where they do not apply, not absent."""
    if not low < 13 <= high:
        return False
    x, *settings = map(node.input, range(4))
    if node.opset < 13:
        settings = [None if value and value.data and not value.data.size else value for value in settings]
    else:
        settings[:2] = [value or constant([], np.float32) for value in settings[:2]]
    return bool(plan.add("Resize", x, *settings, **node.attributes))


def _grid_sample(plan: _Plan, node: Node, low: int, high: int) -> bool:
    if not low < 20 <= high:
        return False
    mode = node.attributes.get("mode", "linear").removeprefix("bi")
    if plan.version < 20 and node.present_inputs[0].rank != 4:
        raise _NoSuchForm
    mode = f"bi{mode}" if plan.version < 20 and mode != "nearest" else mode
    settings: dict[str, Any] = node.attributes | {"mode": mode}
    return bool(plan.add("GridSample", *node.inputs, **settings))


def _scatter(plan: _Plan, node: Node, low: int, high: int) -> bool:
    """Reductions other than sums and products came with opset 18."""
    if plan.version < 18 and node.attributes.get("reduction") in ("min", "max"):
        raise _NoSuchForm
    return False


def _pad(plan: _Plan, node: Node, low: int, high: int) -> bool:
    if plan.version < 19 and node.attributes.get("mode") == "wrap":
        raise _NoSuchForm
    return False


_RULES: dict[str, Callable[[_Plan, Node, int, int], bool]] = {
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
