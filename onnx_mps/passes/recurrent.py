"""Recognises the nodes that an exporter makes of an `nn.LSTM`, `nn.GRU` or `nn.RNN`, and joins them into one.

Each of its layers is one node of the file, with the directions stacked and the gates in ONNX's order. Around those
stand a Transpose for `batch_first`, the slices of the first state, and the concatenation of the last.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.ir import Data, Graph, Node, Value
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.ir.editing import constant, prune, replace_uses, set_inputs
from onnx_mps.ir.sizes import static_shape
from onnx_mps.ops.internal.recurrent import GATE_ORDERS

# By the operator and its activations for one direction, torch's name for the kind of layer.
_MODES = {
    ("LSTM", "sigmoid", "tanh", "tanh"): "LSTM",
    ("GRU", "sigmoid", "tanh"): "GRU",
    ("RNN", "tanh"): "RNN_TANH",
    ("RNN", "relu"): "RNN_RELU",
}
_RESHAPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_DEEPEST = 8

# A run of elements of a stored tensor: the leaf, the position of the first, and how many.
Span = tuple[Value, int, int]


@dataclass
class _RecurrentNode:
    """One recurrent node that torch's layer can compute.

    weights: in torch's order, where each parameter's elements are stored, and its shape.
    sequence: its results at all steps as `[time, batch, directions × hidden]`, if anything reads them.
    """

    node: Node
    mode: str
    directions: int
    hidden: int
    weights: list[tuple[tuple[Span, ...], tuple[int, ...]]]
    sequence: Value | None

    @property
    def leaves(self) -> set[Value]:
        return {leaf for spans, _ in self.weights for leaf, _, _ in spans}

    @property
    def settings(self) -> tuple[object, ...]:
        return self.mode, self.directions, self.hidden, len(self.weights), self.node.scope, self.node.output.dtype


def recognize_recurrent_layers(graph: Graph) -> None:
    for node in [node for node in graph.walk() if node.kind in ("LSTM", "GRU", "RNN")]:
        _drop_size_arithmetic(node)
    prune(graph)
    layers = {node: layer for node in graph.walk() if (layer := _layer(node))}
    # A stored tensor is cut into parameters, so nothing else may read it.
    while shared := [node for node, layer in layers.items() if not all(_only_feeds(x, layers) for x in layer.leaves)]:
        layers = {node: layer for node, layer in layers.items() if node not in shared}
    if not layers:
        return
    stacks: dict[Node, list[_RecurrentNode]] = {}  # by the last node of each
    below = {layer.sequence: node for node, layer in layers.items()}
    for node, layer in layers.items():
        stack = stacks.get(below.get(node.inputs[0], node), [])
        stacks[node] = [*stacks.pop(stack[-1].node), layer] if stack and _continues(stack, layer) else [layer]
    parameters: dict[tuple[Span, ...], Value] = {}

    def visit(node: Node, editor: Editor) -> None:
        if node in stacks:
            _join(stacks[node], parameters, editor)

    rewrite(graph, visit)
    prune(graph)


def _drop_size_arithmetic(node: Node) -> None:
    """Drop what exporters compute from sizes around a layer: zero states, and the shape that merges directions."""
    if all(map(_is_zero, node.inputs[5:7])):
        set_inputs(node, [None if 5 <= position < 7 else value for position, value in enumerate(node.inputs)])
    transpose = node.output.only_user
    if transpose is None or not _has_permutation(transpose, (0, 2, 1, 3)):
        return
    for reshape in [user for user in transpose.output.readers if user.kind == "Reshape"]:
        before, after = transpose.output.shape, reshape.output.shape
        if not before or not after or len(after) != 3 or reshape.inputs[0] is not transpose.output:
            continue
        # Inside torch's own layer, the Reshape is known to keep time and batch, even where it has numbers for them.
        differ = [isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(before[:2], after)]
        is_own = bool(node.scope) and reshape.scope == node.scope and not any(differ)
        width = static_shape(node.present_inputs[2]) or (0,)
        if before[:2] == after[:2] or (is_own and (after[2] == width[0] * width[-1] or not isinstance(after[2], int))):
            set_inputs(reshape, [transpose.output, constant([0, 0, width[0] * width[-1] or -1], "int64")])
            reshape.attributes.pop("allowzero", None)


def _layer(node: Node) -> _RecurrentNode | None:
    get = node.attributes.get
    kinds = [kind for kind in _MODES if kind[0] == node.kind]
    if not kinds or get("direction") == "reverse" or get("layout") or get("input_forget") or get("clip") is not None:
        return None
    directions = 2 if get("direction") == "bidirectional" else 1
    activations = tuple(name.lower() for name in get("activations") or kinds[0][1:] * directions)
    mode = next((_MODES[kind] for kind in kinds if activations == kind[1:] * directions), None)
    has_lengths_or_peepholes = node.input(4) or node.input(7)
    if not mode or has_lengths_or_peepholes or (mode == "GRU" and not get("linear_before_reset")):
        return None
    x, shape = node.present_inputs[0], static_shape(node.present_inputs[2])
    if not shape or len(shape) != 3 or x.dtype not in CONVERTIBLE_FLOATS:
        return None
    sequence, weights = _sequence(node, directions), _weights(node, mode, directions, shape[2])
    # An `nn.LSTMCell` is exported as a sequence of one step.
    is_cell = not node.output.users and _made_by(x, "Unsqueeze", node) is not None
    # The model itself cannot be a layer, and its weights keep their names as they are.
    is_whole_model = not node.scope and any(leaf.name == "weight_hh_l0" for spans, _ in weights for leaf, _, _ in spans)
    if not weights or (node.output.users and not sequence) or is_cell or is_whole_model:
        return None
    return _RecurrentNode(node, mode, directions, shape[2], weights, sequence)


def _sequence(node: Node, directions: int) -> Value | None:
    reader = node.output.only_user
    if reader and reader.kind == "Squeeze" and directions == 1:
        return reader.output if reader.argument("axes", 1) in ([1], (1,)) else None
    reshape = reader.output.only_user if reader and _has_permutation(reader, (0, 2, 1, 3)) else None
    if not reader or not reshape or reshape.kind != "Reshape" or reshape.attributes.get("allowzero"):
        return None
    target = reshape.argument("shape", 1)
    return reshape.output if isinstance(target, list) and target[:-1] == [0, 0] else None


def _has_permutation(node: Node, permutation: tuple[int, ...]) -> bool:
    return node.kind == "Transpose" and node.attributes.get("perm") == permutation


def _made_by(value: Value | None, kind: str, beside: Node) -> Node | None:
    """The value's producer, if it is of this kind and runs in the same module as `beside`."""
    node = value and value.producer
    return node if node and node.kind == kind and node.scope == beside.scope else None


# Weights.


def _weights(node: Node, mode: str, directions: int, hidden: int) -> list[tuple[tuple[Span, ...], tuple[int, ...]]]:
    """The node's weights as torch's parameters.

    Empty unless each of torch's parameters is a whole stored tensor, or equal blocks of one.
    """
    order, width = GATE_ORDERS[mode], (static_shape(node.present_inputs[1]) or (0,))[-1]
    rows, sources = len(order) * hidden, [node.inputs[1], node.inputs[2], node.input(3)]
    expected = [(directions, rows, width), (directions, rows, hidden), (directions, 2 * rows)]
    if any(value and static_shape(value) != shape for value, shape in zip(sources, expected)) or not rows * width:
        return []
    stored = [_spans(value) if value else [] for value in sources]
    if any(value and not spans for value, spans in zip(sources, stored)):
        return []
    weights = []
    for direction in range(directions):
        places: list[tuple[list[Span], int, tuple[int, ...]]] = [
            (stored[0], direction, (rows, width)),
            (stored[1], direction, (rows, hidden)),
        ]
        places += [(stored[2], 2 * direction + half, (rows,)) for half in range(2) if stored[2]]
        for spans, index, shape in places:
            size = math.prod(shape) // len(order)
            gates = [_cut(spans, (index * len(order) + gate) * size, size) for gate in order]
            leaves = {leaf for gate in gates for leaf, _, _ in gate}
            is_in_blocks = all(len(gate) == 1 and gate[0][1] % size == 0 for gate in gates)
            if len(leaves) > 1 or not is_in_blocks or not _can_be_cut(leaves.pop(), size):
                return []
            weights.append((tuple(gate[0] for gate in gates), shape))
    return weights


def _can_be_cut(leaf: Value, size: int) -> bool:
    return bool(leaf.data and leaf.is_learned and len(leaf.data.bindings) == 1 and leaf.data.size % size == 0)


def _spans(value: Value, depth: int = 0) -> list[Span]:
    """Where the value's elements are stored, in order. Empty unless it is only cut and joined from stored tensors."""
    node, shape = value.producer, static_shape(value)
    if value.data is not None:
        return [(value, 0, value.data.size)]
    if node is None or shape is None or depth > _DEEPEST:
        return []
    if node.kind in _RESHAPING:
        return _spans(node.present_inputs[0], depth + 1)
    if node.kind == "Concat" and math.prod(shape[: node.attributes["axis"]]) == 1:
        parts = [_spans(part, depth + 1) for part in node.present_inputs]
        return [span for part in parts for span in part] if all(parts) else []
    if (start := _first_row(node)) is not None and shape[0]:
        return _cut(_spans(node.present_inputs[0], depth + 1), start * math.prod(shape[1:]), math.prod(shape))
    return []


def _first_row(node: Node) -> int | None:
    """For a Slice of consecutive rows, where it starts."""
    if node.kind != "Slice":
        return None
    starts, axes, steps = node.argument("starts", 1), node.argument("axes", 3, [0]), node.argument("steps", 4, [1])
    if not all(isinstance(each, list | tuple) and len(each) == 1 for each in (starts, axes, steps)):
        return None
    return starts[0] if (axes[0], steps[0]) == (0, 1) and starts[0] >= 0 else None


def _cut(spans: list[Span], start: int, count: int) -> list[Span]:
    parts = []
    for leaf, first, length in spans:
        if (taken := min(length, start + count) - max(start, 0)) > 0:
            parts.append((leaf, first + max(start, 0), taken))
        start -= length
    return parts


def _only_feeds(value: Value, layers: dict[Node, _RecurrentNode], depth: int = 0) -> bool:
    """Whether the value ends only in the weights of these layers."""
    for user in value.users:
        if not isinstance(user, Node) or depth > _DEEPEST:
            return False
        if user in layers:
            if value in (user.inputs[0], *user.inputs[4:]):
                return False
        elif user.kind not in (*_RESHAPING, "Slice", "Concat") or not _only_feeds(user.output, layers, depth + 1):
            return False
    return True


def _parameter(spans: tuple[Span, ...], shape: tuple[int, ...]) -> Value:
    leaf, _, size = spans[0]
    data, blocks = leaf.data, [first // size for _, first, _ in spans]
    assert data
    if data.shape == shape and blocks == sorted(blocks):
        return leaf

    def read() -> Tensor:
        return data.read().reshape(-1, size)[blocks].reshape(shape)

    bindings = (data.bindings[0]._replace(blocks=tuple(blocks)),)
    return Value("", data=Data(data.onnx_type, shape, read, "", bindings, data.role))


# Layers on top of each other.


def _continues(stack: list[_RecurrentNode], layer: _RecurrentNode) -> bool:
    """Whether a layer that reads the stack's results is its next, and not another module or a second call."""
    last = stack[-1]
    if not last.sequence or last.sequence.only_user is not layer.node or last.settings != layer.settings:
        return False
    if any(layer.leaves & each.leaves for each in stack):
        return False
    for position in (1, 2):
        readers = {tuple(state.users) for each in (last, layer) if (state := _last_state(each, position))}
        joint = _last_state(layer, position)
        concat = joint and joint.only_user
        if readers - {()} and (len(readers) > 1 or not concat or concat.kind != "Concat" or concat.attributes["axis"]):
            return False
    return True


def _last_state(layer: _RecurrentNode, position: int) -> Value | None:
    return layer.node.outputs[position] if position < len(layer.node.outputs) else None


def _join(stack: list[_RecurrentNode], parameters: dict[tuple[Span, ...], Value], editor: Editor) -> None:
    first, last = stack[0], stack[-1]
    x, sequence = first.node.present_inputs[0], last.sequence
    before = _made_by(x, "Transpose", first.node)
    after = sequence.only_user if sequence else None
    is_batch_first = bool(before and _has_permutation(before, (1, 0, 2)) and before.scope)
    if before and is_batch_first and sequence:
        is_batch_first = bool(after and _has_permutation(after, (1, 0, 2)) and after.scope == before.scope)
    if before and is_batch_first:
        x, sequence = before.present_inputs[0], after.output if after else None

    count = 2 if first.mode == "LSTM" else 1
    states = _first_states(stack, count, editor)
    for spans, shape in (weight for layer in stack for weight in layer.weights):
        if spans not in parameters:
            parameters[spans] = _parameter(spans, shape)
    weights = [parameters[spans] for layer in stack for spans, _ in layer.weights]
    settings = {"num_layers": len(stack), "bidirectional": first.directions == 2, "batch_first": is_batch_first}
    inputs = [x, *states, *[None] * (2 - len(states)), *weights]
    y, *finals = editor.add_many("onnx_mps.Recurrent", inputs, 1 + count, mode=first.mode, **settings)
    assert y.producer
    y.producer.origins = [origin for layer in reversed(stack) for origin in layer.node.origins]
    if sequence:
        _take_over(sequence, y)
    for position, final in enumerate(finals, 1):
        olds = [old for layer in stack if (old := _last_state(layer, position)) and old.users]
        if olds:
            _take_over_state(olds, final, editor)


def _take_over(old: Value, new: Value) -> None:
    new.name, new.facts = old.name, old.facts
    replace_uses(old, new)


def _take_over_state(olds: list[Value], final: Value, editor: Editor) -> None:
    """Have the joined layer give the last states.

    `olds` are the last states of the layers, which one Concat reads if there are several.
    """
    concat = olds[0].only_user
    if len(olds) == 1 or (concat and concat.inputs == olds):
        _take_over(concat.output if concat and len(olds) > 1 else olds[0], final)
        return
    for old, part in zip(olds, editor.add_many("Split", [final], len(olds), axis=0, num_outputs=len(olds))):
        _take_over(old, part)


def _first_states(stack: list[_RecurrentNode], count: int, editor: Editor) -> list[Value]:
    """The first states of all layers together, or nothing if they are zeros, which torch's layer makes itself."""
    given = [[layer.node.input(5 + position) for layer in stack] for position in range(count)]
    if all(_is_zero(value) for values in given for value in values):
        return []
    model = next(value for values in given for value in values if value)
    states = []
    for values in given:
        if source := _sliced_from(values, stack):
            states.append(source)
            continue
        parts = [value or editor.add("Sub", model, model) for value in values]
        states.append(parts[0] if len(parts) == 1 else editor.add("Concat", *parts, axis=0))
    return states


def _sliced_from(states: list[Value | None], stack: list[_RecurrentNode]) -> Value | None:
    """The tensor of which each layer's first state is the next slice."""
    slices = [node for state in states if (node := _made_by(state, "Slice", stack[0].node))]
    sources = {node.present_inputs[0] for node in slices}
    starts = [index * stack[0].directions for index in range(len(stack))]
    if len(sources) != 1 or list(map(_first_row, slices)) != starts:
        return None
    source = sources.pop()
    rows = (source.shape or (None,))[0]
    is_whole = rows == len(stack) * stack[0].directions or (stack[0].node.scope and not isinstance(rows, int))
    return source if is_whole else None


def _is_zero(value: Value | None, depth: int = 0) -> bool:
    if value is None or value.data is not None:
        return value is None or (value.constant is not None and not value.constant.any())
    node = value.producer
    if node is not None and node.kind == "ConstantOfShape":
        return "value" not in node.attributes or not node.attributes["value"].array.any()
    is_moved = node is not None and node.kind in (*_RESHAPING, "Slice", "Gather", "Expand", "Tile", "Cast", "Transpose")
    return node is not None and is_moved and depth < _DEEPEST and _is_zero(node.inputs[0], depth + 1)
