"""Folds a BatchNormalization into the layer in front of it.

A saved file keeps the node. It gets the folded weights, and statistics under which the node only adds its bias.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.ir import Data, Graph, Node, Value
from onnx_mps.ops.standard.normalization import EPSILON
from onnx_mps.passes.weights import own_weights


def fold_batch_norms(graph: Graph) -> None:
    def visit(norm: Node, editor: Editor) -> None:
        layer = _layer_before(norm)
        if layer and (weights := own_weights(layer)) and (statistics := own_weights(norm)):
            _fold(layer, weights, statistics, editor)

    rewrite(graph, visit)


def _layer_before(norm: Node) -> Node | None:
    """The layer whose features are the channels of this node, if it is a BatchNormalization in inference mode."""
    if norm.kind != "BatchNormalization" or len(norm.outputs) > 1 or norm.attributes.get("training_mode"):
        return None
    x = norm.present_inputs[0]
    layer = x.producer
    if layer is None or x.only_user is not norm or not norm.attributes.get("spatial", 1):
        return None
    fits = {"Conv": True, "ConvTranspose": layer.attributes.get("group", 1) == 1, "onnx_mps.Linear": x.rank == 2}
    return layer if fits.get(layer.kind) else None


def _fold(layer: Node, weights: list[Data], statistics: list[Data], editor: Editor) -> None:
    (weight, *bias), (scale, shift, mean, variance) = weights, statistics
    axis, epsilon = int(layer.op == "ConvTranspose"), editor.current.attributes.get("epsilon", EPSILON)
    # A folded half-precision weight could overflow.
    if {data.onnx_type for data in weights + statistics} not in ({TensorProto.FLOAT}, {TensorProto.DOUBLE}):
        return
    if any(data.shape != weight.shape[axis : axis + 1] for data in bias + statistics):
        return
    factor = scale.read().double() / (variance.read().double() + epsilon).sqrt()
    if not factor.isfinite().all():
        return

    def folded_weight() -> Tensor:
        stored = weight.read()
        return stored.mul_(factor.to(stored.dtype).reshape(-1, *[1] * (stored.dim() - 1 - axis)))

    def folded_bias() -> Tensor:
        offset, own = shift.read(), bias[0].read() if bias else 0
        return torch.addcmul(offset.double(), own - mean.read().double(), factor).to(offset.dtype)

    neutral = [(scale, math.sqrt(1 + epsilon)), (mean, 0.0), (variance, 1.0), *([(shift, 0.0)] if bias else [])]
    dtype = helper.tensor_dtype_to_np_dtype(weight.onnx_type)
    overwrites = {binding.site: np.full(data.shape, fill, dtype) for data, fill in neutral for binding in data.bindings}
    new_weight = weight.derived(folded_weight, overwrites=weight.overwrites | overwrites)
    new_bias = bias[0].derived(folded_bias) if bias else shift.derived(folded_bias, name="")
    editor.current.scope = layer.scope
    editor.current.origins[:0] = layer.origins
    leaves = [Value(data.name, data=data) for data in (new_weight, new_bias)]
    editor.become(layer.kind, layer.inputs[0], *leaves, **layer.attributes)
