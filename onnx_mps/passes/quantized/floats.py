"""Finds the float value that a tensor of codes stands for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import MOVING
from onnx_mps.ir import Data, Graph, Node, Value
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.facts import Facts
from onnx_mps.ir.quantizers import QUANTIZE, float_name, float_names
from onnx_mps.ops.helpers.quantized_weights import dequantized
from onnx_mps.ops.standard.quantize import dequantize_linear
from onnx_mps.passes.quantized.forms import Codes, FormInput
from onnx_mps.passes.quantized.weights import QuantizedWeight, fits_dequantize, stored_size
from onnx_mps.passes.weights import is_view

# They commute with dequantising. Each with the inputs that are codes.
_ON_CODES = {
    **dict.fromkeys([*MOVING, "AveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Relu"], slice(1)),
    **dict.fromkeys(["Clip", "Concat", "Max", "Min"], slice(None)),
    "Pad": slice(0, 3, 2),
    "Resize": slice(1),
    "Where": slice(1, 3),
}


class FloatValues:
    """The float values for a graph's codes.

    Makes each float tensor once, so that weights which the file shares stay shared. None is read until needed.
    """

    def __init__(self, graph: Graph) -> None:
        self._names = float_names(leaf.name for leaf in graph.leaves())
        self._declared = {info.name: info for info in graph.source.proto.value_info} if graph.source else {}
        self._made: dict[Hashable, Any] = {}

    def of(self, editor: Editor, operand: FormInput) -> Value | None:
        """The float value for an input of a float form."""
        if isinstance(operand, QuantizedWeight):
            return self._matrix(editor, operand)
        return self.of_codes(editor, operand) if isinstance(operand, Codes) else operand

    def of_codes(self, editor: Editor, given: Codes) -> Value:
        """An activation as it was before rounding, or a stored tensor dequantised.

        Integers that come from elsewhere, such as the graph's inputs, keep their DequantizeLinear.
        """
        codes, scale, node = given.codes, given.scale, given.codes.producer
        if codes.data is not None and fits_dequantize(*given):
            return self._stored(*given)
        if node is None or not node.present_inputs:
            return given.dequantized(editor.add)
        x = node.present_inputs[0]
        if codes is node.output and (node.kind in QUANTIZE or node.op == "DynamicQuantizeLinear"):
            return x if scale.dtype in (None, x.dtype) else editor.add("Cast", x, to=scale.dtype)
        if node.kind in ("Cast", "Identity") and x.dtype == codes.dtype:
            return self.of_codes(editor, given._replace(codes=x))
        if node.kind in _ON_CODES and stored_size(scale) == 1:
            return self._repeated(editor, node, given)[node.outputs.index(codes)]
        if node.kind == "Transpose" and is_view(node) and not given.block_size:
            return editor.add("Transpose", self.of_codes(editor, given._replace(codes=x, axis=-1 - given.axis)))
        return given.dequantized(editor.add)

    def _repeated(self, editor: Editor, node: Node, given: Codes) -> Sequence[Value]:
        """The results of the same node on floats."""
        key = editor, node, given.scale, given.zero_point
        if key not in self._made or self._made[key].removed:
            inputs, codes = list(node.inputs), _ON_CODES[node.kind]
            inputs[codes] = [value and self.of_codes(editor, given._replace(codes=value)) for value in inputs[codes]]
            for old, new in zip(node.outputs, editor.add_copy(node, inputs)):
                new.name, self._made[key] = float_name(old.name), new.producer
        return self._made[key].outputs

    def _stored(self, codes: Value, scale: Value, zero_point: Value | None, axis: int, block_size: int) -> Value:
        def read() -> Tensor:
            stored = contents(codes), contents(scale), _contents_if_any(zero_point)
            return dequantize_linear(*stored, axis=axis, block_size=block_size, input_types=(codes.dtype,))

        key = codes, scale, zero_point, stored_size(scale) == 1 or axis % (codes.rank or 1)
        if key not in self._made:
            self._made[key] = self.leaf(codes, Facts(scale.dtype, codes.shape), read)
        return self._made[key]

    def _matrix(self, editor: Editor, weight: QuantizedWeight) -> Value:
        """A weight in blocks. It is stored as its first reader wants it, and transposed for one that is tied to it."""
        format, key = weight.format, (weight.codes, weight.scale, weight.format.shape)

        def read() -> Tensor:
            zero_point, groups = _contents_if_any(weight.zero_point), _contents_if_any(weight.groups)
            scale = contents(weight.scale)
            return dequantized(format, contents(weight.codes), scale, zero_point, groups, scale.dtype).contiguous()

        if key not in self._made:
            leaf = self.leaf(weight.codes, Facts(weight.scale.dtype, format.layer_shape), read)
            self._made[key] = leaf, format.transposed
        leaf, transposed = self._made[key]
        return leaf if transposed == format.transposed else editor.add("Transpose", leaf, perm=(1, 0))

    def leaf(self, codes: Value, facts: Facts, read: Callable[[], Tensor]) -> Value:
        """A new tensor under the name that `codes` had as floats."""
        assert facts.dtype in TORCH_TYPES
        name = self._names[codes.name] or "onnx::MatMul"
        leaf = Value(name, data=Data(facts.dtype, facts.shape, read))  # type: ignore[arg-type]
        # The dynamo exporter notes there which parameter a tensor was folded from.
        leaf.declared = self._declared.get(name)
        return leaf


def contents(leaf: Value) -> Tensor:
    assert leaf.data
    return leaf.data.read()


def _contents_if_any(leaf: Value | None) -> Tensor | None:
    return None if leaf is None else contents(leaf)
