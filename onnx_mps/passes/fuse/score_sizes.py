"""Works out the sizes that are read off attention's scores from their operands, so that the scores need not exist.

TorchScript exports of DeBERTa read such sizes, to reshape the scores for their mask.
"""

from __future__ import annotations

import numpy as np

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.sizes import contents_of, is_size
from onnx_mps.passes.fuse.matching import Match, anything, number_in, op, rule

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Where")
_STEPS = (*_BROADCASTING, "Cast", "Reshape", "Softmax")
_MOST_STEPS = 6
_SHAPE = op("Shape", anything("x")).whose_node(lambda node: not any(node.attributes.values()))


@rule(op("Gather", _SHAPE) | op("Slice", _SHAPE))
def size_of_scores(match: Match, editor: Editor) -> bool:
    node, x = match.nodes[0], match.names["x"]
    if not (x.rank and _follows_product(x, node) and _meets_softmax(x)) or (axis := _axis_read(node, x.rank)) is None:
        return False
    if axis < -2 or (size := _size(x, axis, editor)) is None:
        return False
    editor.forward(size if node.output.rank else editor.add("Gather", size, constant(0, np.int64)))
    return True


def _axis_read(node: Node, rank: int) -> int | None:
    """The axis whose size the node reads, counted from the end. None unless it reads exactly one."""
    settings = [number_in(value) for value in node.present_inputs[1:]]
    if None in settings or len(settings) < 1 + (node.op == "Slice") or node.output.rank not in (0, 1):
        return None
    axes = range(-rank, 0)
    if node.op == "Gather":
        return axes[settings[0]] if -rank <= settings[0] < rank else None
    read = axes[settings[0] : settings[1]]
    return read[0] if len(read) == 1 and (node.input(4) is None or settings[-1] == 1) else None


def _follows_product(x: Value, reader: Node, steps: int = _MOST_STEPS) -> bool:
    """Whether the value comes from a matrix product within the reader's own module."""
    node = x.producer
    if node is None or node.stack != reader.stack or not steps:
        return False
    if node.kind not in _STEPS:
        return node.kind == "MatMul"
    return any(_follows_product(each, reader, steps - 1) for each in node.present_inputs)


def _meets_softmax(x: Value, steps: int = _MOST_STEPS) -> bool:
    if x.producer is not None and x.producer.kind == "Softmax":
        return True
    users = [user for user in x.readers if user.kind in _STEPS] if steps else []
    return any(_meets_softmax(user.output, steps - 1) for user in users)


def _size(x: Value, axis: int, editor: Editor, steps: int = _MOST_STEPS) -> Value | None:
    """One of the last two sizes, as a vector of one number. None if only the scores themselves can tell."""
    node = x.producer
    if x.shape is None:
        return None
    if len(x.shape) < -axis:
        return constant([1], np.int64)
    if node is None or not _follows_product(x, editor.current, steps):
        return _item(editor.add("Shape", x), axis, editor)
    operands = node.present_inputs
    if node.kind == "MatMul":
        factor = operands[0] if axis == -2 else operands[1]
        return _item(editor.add("Shape", factor), axis, editor) if all((y.rank or 0) > 1 for y in operands) else None
    if node.kind == "Reshape":
        return _reshaped_size(node, axis, editor, steps - 1)
    size, *others = [_size(operand, axis, editor, steps - 1) for operand in operands]
    for other in others:
        size = size and other and _unless(1, size, other, editor)
    return size


def _reshaped_size(node: Node, axis: int, editor: Editor, steps: int) -> Value | None:
    if len(node.present_inputs) != 2:  # an attribute before opset 5
        return None
    source, shape = node.present_inputs
    asked = contents_of(shape)
    if asked is None or asked.ndim != 1 or source.rank is None or not is_size(asked[axis]):
        return None
    size, position = _item(shape, axis, editor), len(asked) + axis
    if node.attributes.get("allowzero") or position >= source.rank:
        return size
    # A 0 stands for the source's size at the same position.
    copied = _size(source, position - source.rank, editor, steps) if position - source.rank >= -2 else None
    return copied and _unless(0, size, copied, editor)


def _item(sizes: Value, axis: int, editor: Editor) -> Value:
    return editor.add("Gather", sizes, constant([axis], np.int64))


def _unless(special: int, size: Value, other: Value, editor: Editor) -> Value:
    """Add the nodes that give `size`, or `other` where that has the special value."""
    return editor.add("Where", editor.add("Equal", size, constant([special], np.int64)), other, size)


RULES = (size_of_scores,)
