"""Brings the ways in which files spell a layer to one form each, the one that its stock `nn` class computes."""

from __future__ import annotations

import math

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.names import is_generated
from onnx_mps.ops.helpers.windows import conv_pads, transposed_conv_pads
from onnx_mps.passes.fuse.matching import Match, anything, op, rule
from onnx_mps.passes.weights import learned_shape, lies_along, reshaped

_GEOMETRY = ("auto_pad", "pads", "strides", "dilations")


def recognize_layers(graph: Graph) -> None:
    def visit(node: Node, editor: Editor) -> None:
        if rule := _RULES.get(node.kind):
            rule(node, editor)

    rewrite(graph, visit)


def _matmul(node: Node, editor: Editor) -> None:
    x, weight = node.present_inputs
    if len(learned_shape(weight) or ()) == 2 and x.dtype in (None, weight.dtype) and not _is_bare_parameter(weight):
        editor.become("onnx_mps.Linear", x, editor.add("Transpose", weight))


def _is_bare_parameter(weight: Value) -> bool:
    """Whether the weight is no layer's, as in `x @ self.projection`, and so keeps its name and layout."""
    data = weight.data
    if data is None or not data.provenance.is_module_state or data.name != weight.name:
        return False
    return not is_generated(data.name) and not data.name.endswith("weight")


def _gemm(node: Node, editor: Editor) -> None:
    x, weight, *bias = node.present_inputs
    shape, get = learned_shape(weight), node.attributes.get
    if shape is None or len(shape) != 2 or get("alpha", 1) != 1 or (bias and get("beta", 1) != 1):
        return
    features = shape[0 if get("transB") else 1]
    if get("transA"):
        x = editor.add("Transpose", x, perm=(1, 0))
    if not get("transB"):
        weight = editor.add("Transpose", weight)
    if bias and not lies_along(learned_shape(bias[0]) or (0,), features, 1):
        # A constant zero is how exporters spell "no bias".
        if bias[0].constant is None or bias[0].constant.any():
            editor.become("Add", editor.add("onnx_mps.Linear", x, weight), bias[0])
            return
        bias = []
    editor.become("onnx_mps.Linear", x, weight, *(reshaped(editor, value, (features,)) for value in bias))


def _bias(node: Node, editor: Editor) -> None:
    for product, bias in (node.present_inputs, node.present_inputs[::-1]):
        layer, shape = product.producer, learned_shape(bias)
        if layer is None or shape is None or product.only_user is not node or len(layer.inputs) != 2:
            continue
        weight = learned_shape(layer.inputs[1])
        if weight is None or layer.kind not in ("onnx_mps.Linear", "Conv", "ConvTranspose"):
            continue
        features = weight[1] * layer.attributes.get("group", 1) if layer.op == "ConvTranspose" else weight[0]
        rank = (product.rank or 1) if layer.op == "Linear" else len(weight)
        if len(shape) <= rank and lies_along(shape, features, len(weight) - 1):
            node.scope = layer.scope or node.scope
            editor.become(layer.kind, *layer.inputs, reshaped(editor, bias, (features,)), **layer.attributes)
            return


def _conv(node: Node, editor: Editor) -> None:
    weight = learned_shape(node.input(1))
    if weight is None:
        return
    if pads := even_pads(node, weight[2:]):
        node.attributes["pads"] = pads * 2
    else:
        editor.set_input(0, padded_input(editor, node, node.inputs[0], weight[2:]))
        node.attributes.pop("pads", None)
    node.attributes.pop("auto_pad", None)


def even_pads(conv: Node, kernel: tuple[int, ...]) -> tuple[int, ...] | None:
    """A convolution's padding, if torch's layer can do it: the same on both sides, and for inputs of any size."""
    get, auto_pad = conv.attributes.get, conv.attributes.get("auto_pad", "NOTSET")
    begins, ends = conv_pads(kernel, kernel, get("strides"), get("dilations"), auto_pad, get("pads"))
    # SAME padding depends on the input's size, but only under a stride.
    is_fixed = not auto_pad.startswith("SAME") or set(get("strides") or ()) <= {1}
    return tuple(begins) if is_fixed and begins == ends and min(begins) >= 0 else None


def padded_input(editor: Editor, conv: Node, x: Value | None, kernel: tuple[int, ...]) -> Value:
    """Add a node that does a convolution's padding for it."""
    geometry = {name: conv.attributes[name] for name in _GEOMETRY if name in conv.attributes}
    return editor.add("onnx_mps.PadForConv", x, kernel_shape=kernel, **geometry)


def _conv_transpose(node: Node, editor: Editor) -> None:
    weight, get = learned_shape(node.input(1)), node.attributes.get
    if weight is None or get("output_shape"):
        return
    kernel, auto_pad = weight[2:], get("auto_pad", "NOTSET")
    begins, ends = transposed_conv_pads(
        kernel, kernel, get("strides"), get("dilations"), auto_pad, get("pads"), get("output_padding"), None
    )
    if min(*begins, *ends) < 0:
        return
    even = tuple(map(min, begins, ends))
    node.attributes.pop("auto_pad", None)
    node.attributes["pads"] = even * 2
    if begins != ends:
        uneven = {name: tuple(n - m for n, m in zip(side, even)) for name, side in (("begins", begins), ("ends", ends))}
        editor.become("onnx_mps.Crop", editor.add("ConvTranspose", *node.inputs, **node.attributes), **uneven)


def _prelu(node: Node, editor: Editor) -> None:
    x, slope = node.present_inputs
    shape = learned_shape(slope)
    if shape is not None and len(shape) <= (x.rank or 0):
        size = math.prod(shape)
        if size == 1 or ((x.rank or 0) > 1 and lies_along(shape, size, (x.rank or 0) - 1)):
            editor.become("onnx_mps.ChannelPRelu", x, reshaped(editor, slope, (size,)))


def _trailing_norm(node: Node, editor: Editor) -> None:
    """Drop the leading ones from a norm's weights of a shape like [1, 1, C]."""
    x, *weights = node.inputs
    axis = node.attributes.get("axis", -1)
    if x is None or (axis >= 0 and x.rank is None):
        return
    count = -axis if axis < 0 else (x.rank or 0) - axis
    node.attributes["axis"] = -count

    def trimmed(value: Value | None) -> Value | None:
        shape = learned_shape(value)
        fits = value and shape and set(shape[:-count]) == {1} and len(shape) <= (x.rank or 0)
        return reshaped(editor, value, shape[-count:]) if fits and value and shape else value

    set_inputs(node, [x, *map(trimmed, weights)])


_RULES = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Add": _bias,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "PRelu": _prelu,
    "LayerNormalization": _trailing_norm,
    "RMSNormalization": _trailing_norm,
    "SimplifiedLayerNormalization": _trailing_norm,
}


_ROWS = op("Reshape", anything("x"))


@rule(op("Reshape", op("onnx_mps.Linear", _ROWS) | op("onnx_mps.QuantizedLinear", _ROWS)))
def flattened_linear(match: Match, editor: Editor) -> bool:
    """Drop the two Reshapes around a Linear that only join and part its leading axes, as GPT-2's `Conv1D` has.

    Its hooks and adapters then see the original's tensors.
    """
    x, (parted, linear, joined) = match.names["x"], match.nodes
    before, after, rows = x.shape, parted.output.shape, joined.output.shape
    if not (before and after and rows and joined.output.only_user is linear and _leads_only_to(linear, parted)):
        return False
    if before[-1] != rows[-1] or after != (*before[:-1], (linear.output.shape or (0,))[-1]):
        return False
    parted.scope, parted.origins = linear.scope, [*linear.origins, *parted.origins]
    editor.become(linear.kind, x, *linear.inputs[1:], **linear.attributes)
    return True


def _leads_only_to(node: object, last: Node, steps: int = 6) -> bool:
    """Whether nothing but `last` depends on a node. Besides its result, that may read its width for a new shape."""
    if node is last or not isinstance(node, Node) or not steps:
        return node is last
    return all(_leads_only_to(user, last, steps - 1) for value in node.outputs if value for user in value.users)


LATE_RULES = (flattened_linear,)  # after the weights are laid out
