"""The few edits to the file's nodes that a new head needs: other sizes, and a bias where there was none."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_mps.export.refusal import refusal
from onnx_mps.export.snapshot import Snapshot
from onnx_mps.importer.protos import all_nodes, origin_of, subgraphs, walk
from onnx_mps.ir import Binding
from onnx_mps.lowering import program
from onnx_mps.nn.kept import Layer
from onnx_mps.text import unique

_WITH_BIAS_INPUT = ("Conv", "ConvTranspose", "Gemm", "FusedConv", "FusedGemm", "NhwcConv")
_BARE_PRODUCTS = ("MatMul", "Gemm")


def takes_bias(layer: Layer) -> bool:
    return layer.kind == "Linear" or layer.kind.startswith("Conv")


class HeadEditor:
    """`resized` has the paths of the weights whose shape changed, by their names in the file."""

    def __init__(self, model: ModelProto, snapshot: Snapshot) -> None:
        self.model, self.snapshot = model, snapshot
        self.resized: dict[str, str] = {}

    def resize(self, tensor: TensorProto, path: str, binding: Binding, shape: tuple[int, ...]) -> Binding:
        loaded = self.snapshot.source.shapes[path]
        stored = binding.shape[::-1] if binding.transposed else binding.shape
        layer = self.snapshot.source.layers.get(path.rpartition(".")[0])
        is_bias = layer is not None and takes_bias(layer) and path.endswith(".bias")
        name = self._name_of(tensor)
        reshapes = [node for node in all_nodes(self.model) if node.op_type == "Reshape" and node.input[0] == name]
        fits = is_bias or (stored == loaded and not reshapes)
        if not fits or not name or binding.rows or len(shape) != len(loaded):
            raise refusal(f"{path!r} has shape {list(shape)}, but the file can only hold {list(loaded)} there")
        if is_bias and layer:
            along_channels = self._along_channels(layer, shape[0])
            for node in reshapes:
                node.input[1] = self._store(numpy_helper.from_array(np.array(along_channels), f"{path}_shape")).name
            leading = len(stored) - len(along_channels)
            shape = (1,) * leading + along_channels if leading >= 0 else shape
        tensor.dims[:] = shape[::-1] if binding.transposed else shape
        self.resized[name] = path
        return binding._replace(shape=tuple(tensor.dims))

    def add_bias(self, path: str, onnx_type: int, size: int) -> Iterator[TensorProto]:
        """Gives the new tensors, still empty: one for each call of the layer."""
        layer = self.snapshot.source.layers[path]
        for graph, node, result in self._calls(path):
            # A Gemm whose result is the layer's has at most a bias of zeros.
            in_place = node.op_type in _WITH_BIAS_INPUT and (not any(node.input[2:3]) or result == node.output[0])
            if not in_place and node.op_type not in _BARE_PRODUCTS:
                raise refusal(f"{path!r} has a bias, for which {origin_of(node)} has no place")
            dims = (size,) if in_place else self._along_channels(layer, size)
            bias = self._store(TensorProto(name=f"{path}.bias", data_type=onnx_type, dims=dims))
            if in_place:
                node.input[2:3] = [bias.name]
                _remove_attribute(node, "beta")
            else:
                output, node.output[0] = node.output[0], self._fresh(f"{node.output[0]}_product")
                add = helper.make_node("Add", [node.output[0], bias.name], [output], self._fresh(f"{node.name}_bias"))
                graph.node.insert(list(graph.node).index(node) + 1, add)
            yield bias

    def stop_training(self, path: str) -> None:
        """For a Dropout or BatchNorm that the file runs in training mode, and the module no longer does."""
        for _, node, _ in self._calls(path):
            if node.op_type == "Dropout":
                del node.input[2:]
            else:
                del node.output[1:]
                _remove_attribute(node, "training_mode")

    def _calls(self, path: str) -> Iterator[tuple[GraphProto, NodeProto, str | None]]:
        """The nodes that give the layer's results, each with its graph, and the name of the result."""
        for call in self.snapshot.root.onnx_program.nodes():
            if call.op != "call_module" or call.meta[program.PATH] != path:
                continue
            origin = call.meta[program.ORIGINS][0]
            found = [(graph, node) for graph in self._graphs for node in graph.node if origin_of(node) == origin]
            if len(found) != 1:
                raise refusal(f"the change to {path!r} needs an edit of {origin}, which is in a function or ambiguous")
            yield *found[0], call.meta.get(program.VALUE)

    @cached_property
    def _graphs(self) -> list[GraphProto]:
        return [self.model.graph, *(graph for node in walk(self.model.graph.node) for graph in subgraphs(node))]

    @cached_property
    def _names(self) -> set[str]:
        names = {name for node in walk(self.model.graph.node) for name in (node.name, *node.output)}
        return names | {value.name for graph in self._graphs for value in (*graph.input, *graph.initializer)}

    def _fresh(self, wanted: str) -> str:
        name = unique(wanted, self._names.__contains__)
        self._names.add(name)
        return name

    def _name_of(self, tensor: TensorProto) -> str:
        """What nodes call the tensor; nothing for one in a function."""
        for graph in self._graphs:
            if any(stored is tensor for stored in graph.initializer):
                return tensor.name
            for node in graph.node:
                if node.op_type == "Constant" and node.attribute[0].t is tensor:
                    return node.output[0]
        return ""

    def _store(self, tensor: TensorProto) -> TensorProto:
        graph = self.model.graph
        tensor.name = self._fresh(tensor.name)
        graph.initializer.append(tensor)
        if self.model.ir_version < 4:  # where every initializer is an input too
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        return graph.initializer[-1]

    @staticmethod
    def _along_channels(layer: Layer, size: int) -> tuple[int, ...]:
        return (size,) + (1,) * len(layer.settings.get("kernel_size", ()))


def _remove_attribute(node: NodeProto, name: str) -> None:
    for attribute in [attribute for attribute in node.attribute if attribute.name == name]:
        node.attribute.remove(attribute)
