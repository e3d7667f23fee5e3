"""Takes the layers that `load` restored for training out of a graph again, before it is saved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from onnx_mps.export.editing.weights import Weights, weight_data
from onnx_mps.importer.batch_norms import RESTORED
from onnx_mps.importer.exporters import SCOPES, metadata
from onnx_mps.ir import Binding, Graph, Node, Value
from onnx_mps.ir.editing import prune, replace_uses, set_inputs


def fold_restored_layers(graph: Graph, weights: Weights) -> None:
    """Fold each restored BatchNorm into the layer before it. One that no longer follows a plain layer stays a node."""
    # The module's own tensors, since a half-precision file would round the statistics before they are folded.
    exact = {leaf: weights.tensors[path] for path, leaf, binding in weights.bound if not binding.transposed}
    calls: dict[tuple[Value, ...], list[tuple[Node, Node, Node]]] = defaultdict(list)
    for norm in (node for node in graph.walk() if _is_restored_norm(node)):
        if found := _layer_before(norm):
            layer, end = found
            calls[_leaf(layer.inputs[1]), _leaf(_bias_of(layer, end)), *norm.present_inputs[1:]].append((norm, *found))
    for leaves, same in calls.items():
        _fold(leaves, same, exact)
    prune(graph)


def _is_restored_norm(node: Node) -> bool:
    source = node.present_inputs[3].source if node.kind == "BatchNormalization" else None
    return bool(source and source.tensor and source.tensor.doc_string == RESTORED)


def _layer_before(norm: Node) -> tuple[Node, Node] | None:
    """The convolution or Gemm that only the BatchNorm reads, and the node that adds its bias, which may be itself."""
    x = norm.present_inputs[0]
    end = layer = x.producer if x.only_user is norm else None
    if end and end.kind == "Add":
        layer = next((v.producer for v in end.present_inputs if v.only_user is end and not _leaf(v).data), None)
    if not (end and layer and layer.kind in ("Conv", "ConvTranspose", "Gemm")) or layer.attributes.get("beta", 1) != 1:
        return None
    bias, channels = _bias_of(layer, end), norm.present_inputs[1].data
    stored = _leaf(bias).data if bias and _leaf(layer.inputs[1]).data else None
    if bias and stored and bias.shape != stored.shape and len(_leaf(bias).users) > 1:
        return None
    return (layer, end) if stored and channels and stored.size == channels.size else None


def _bias_of(layer: Node, end: Node) -> Value | None:
    if end is layer:
        return layer.input(2)
    return None if layer.input(2) else next(value for value in end.present_inputs if value is not layer.output)


def _leaf(value: Value | None) -> Value:
    """The stored tensor that the value may be under another name or shape."""
    assert value
    while value.producer and value.producer.kind in ("Identity", "Reshape"):
        value = value.producer.present_inputs[0]
    return value


def _fold(leaves: tuple[Value, ...], calls: list[tuple[Node, Node, Node]], exact: Mapping[Value, Tensor]) -> None:
    def read(leaf: Value) -> Tensor:
        assert leaf.data
        return (exact[leaf].detach().cpu() if leaf in exact else leaf.data.read()).float().reshape(leaf.data.shape)

    (kernel, bias), (scale, shift, mean, variance) = leaves[:2], map(read, leaves[2:])
    norm, layer, _ = calls[0]
    factor = scale / (variance + norm.attributes["epsilon"]).sqrt()
    folded = {kernel: _scaled(layer, read(kernel), factor), bias: (read(bias).ravel() - mean) * factor + shift}
    for leaf, values in folded.items():
        assert leaf.data
        data = weight_data(leaf.name, values, Binding(0, leaf.data.shape), leaf.data.onnx_type)
        data = replace(data, name=leaf.data.name)
        if len(leaf.users) <= len(calls):
            leaf.data = data
            continue
        own = Value(leaf.name, data=data)  # other layers read the tensor too
        for _, layer, end in calls:
            for node in {layer, end}:
                set_inputs(node, [own if value and _leaf(value) is leaf else value for value in node.inputs])
    for norm, layer, end in calls:
        end.output.name, end.output.declared = norm.output.name, norm.output.declared
        replace_uses(norm.output, end.output)
        if layer.source and norm.source and metadata(norm.source.proto.metadata_props, SCOPES):
            layer.source.proto.ClearField("metadata_props")
            layer.source.proto.metadata_props.extend(norm.source.proto.metadata_props)


def _scaled(layer: Node, kernel: Tensor, factor: Tensor) -> Tensor:
    """The kernel with each output channel multiplied by its factor."""
    if layer.op == "Conv" or layer.attributes.get("transB"):
        return kernel * factor.reshape(-1, *[1] * (kernel.dim() - 1))
    groups = layer.attributes.get("group", 1)
    by_group = kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1)
    return (by_group * factor.reshape(groups, 1, -1, 1)).reshape(kernel.shape)
