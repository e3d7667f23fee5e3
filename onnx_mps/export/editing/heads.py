"""The edits for a layer that is of the file's class and settings, but has other sizes or a bias that the file lacks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_mps.export.editing.call_sites import Boundaries
from onnx_mps.export.editing.snapshot import Snapshot, takes_bias
from onnx_mps.export.editing.weights import Weights, new_weight
from onnx_mps.export.grafting import add_node, attach, detach
from onnx_mps.ir import Binding, Graph, Node, Value, constant
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.graph import Model
from onnx_mps.nn.kept import LoadedLayer

_WITH_BIAS_INPUT = ("Conv", "ConvTranspose", "Gemm", "FusedConv", "FusedGemm", "NhwcConv")
_BARE_PRODUCTS = ("MatMul", "Gemm")


class Heads:
    def __init__(self, model: Model, snapshot: Snapshot, boundaries: Boundaries) -> None:
        self.model, self.snapshot, self.kept = model, snapshot, snapshot.kept
        self.boundaries = boundaries

    def misfits(self) -> Iterator[tuple[str, str]]:
        """The modules whose weights these edits cannot place, each with the reason."""
        for path, binding in self.kept.bindings:
            weight, loaded = self.snapshot.weights.get(path), self.kept.shapes[path]
            owner = path.rpartition(".")[0]
            if weight is None and owner in self.kept.layers and owner in self.snapshot.modules:
                if not (path.endswith(".bias") and f"{owner}.weight" in self.snapshot.weights):
                    yield owner, f"the weight {path!r} was removed"
            elif weight is not None and weight.shape != loaded and not self._can_resize(path, binding, weight.dim()):
                yield owner, f"{path!r} has shape {list(weight.shape)}, but the file can only hold {list(loaded)} there"
        for path in self._with_new_bias():
            if not all(node and self._place_of_bias(node[1], result) for node, result in self._calls(path)):
                yield path, f"{path!r} has a bias, for which the file's node has no place"

    def _can_resize(self, path: str, binding: Binding, rank: int) -> bool:
        leaf, loaded = self.model.stored[binding.site], self.kept.shapes[path]
        stored = binding.shape[::-1] if binding.transposed else binding.shape
        fits = self._layer_of_bias(path) or (stored == loaded and not _reshapes(leaf))
        in_function = self.model.functions and leaf not in self.model.graph.leaves()
        return bool(fits) and not in_function and not (binding.rows or binding.blocks) and rank == len(loaded)

    def resize(self, path: str, leaf: Value, binding: Binding, shape: tuple[int, ...]) -> Binding:
        """Make room for a weight of another shape. Gives its new place in its leaf."""
        if layer := self._layer_of_bias(path):
            along_channels = _along_channels(layer, shape[0])
            for node in _reshapes(leaf):
                set_inputs(node, [leaf, constant(along_channels, np.int64)])
            leading = len(binding.shape) - len(along_channels)
            shape = (1,) * leading + along_channels if leading >= 0 else shape
        for user in leaf.users:
            if isinstance(user, Node) and user.input(1) is leaf and "kernel_shape" in user.attributes:
                user.attributes["kernel_shape"] = shape[2:]
        return binding._replace(shape=shape[::-1] if binding.transposed else shape)

    def add_biases(self, weights: Weights) -> None:
        for path in self._with_new_bias():
            name, layer = f"{path}.bias", self.kept.layers[path]
            onnx_type = next(leaf.dtype for each, leaf, _ in weights.bound if each == f"{path}.weight") or 0
            bias, leaves = weights.tensors[name], dict[tuple[int, ...], Value]()
            for (graph, node), result in ((found, result) for found, result in self._calls(path) if found):
                as_input = self._place_of_bias(node, result) == "input"
                shape = (len(bias),) if as_input else _along_channels(layer, len(bias))
                leaf = leaves.setdefault(shape, new_weight(name, bias.reshape(shape), onnx_type))
                if as_input:
                    set_inputs(node, [*node.inputs[:2], leaf, *node.inputs[3:]])
                    node.attributes.pop("beta", None)
                else:
                    output, scope = node.output, node.origins[0].name
                    attach(graph, add_node(graph, scope and f"{scope}_bias", "Add", detach(output), leaf), output)

    def stop_training(self) -> Iterator[str]:
        """Switch off each Dropout and BatchNorm that the file runs in training mode, and the module does not.

        Gives a complaint for each whose node is out of reach.
        """
        for path, module in self.snapshot.modules.items():
            if path not in self.kept.layers or not self.kept.layers[path].training or module.training:
                continue
            for found, _ in self._calls(path):
                if found is None:
                    yield f"{path!r} left training mode, but its node is in a function"
                elif (node := found[1]).op == "Dropout":
                    set_inputs(node, node.inputs[:2])
                else:
                    del node.outputs[1:]
                    node.attributes.pop("training_mode", None)

    def _with_new_bias(self) -> Iterator[str]:
        for path, layer in self.kept.layers.items():
            is_new = f"{path}.bias" in self.snapshot.weights and f"{path}.bias" not in self.kept.shapes
            if is_new and takes_bias(layer) and f"{path}.weight" in self.kept.shapes:
                yield path

    def _layer_of_bias(self, path: str) -> LoadedLayer | None:
        layer = self.kept.layers.get(path.removesuffix(".bias"))
        return layer if layer and takes_bias(layer) else None

    def _calls(self, path: str) -> Iterator[tuple[tuple[Graph, Node] | None, str]]:
        """For each call of a layer, the node that gives its result (None inside a function), and the result's name."""
        for site in self.snapshot.sites_of(path):
            yield self.boundaries.node(site), "".join(site.gives[:1])

    @staticmethod
    def _place_of_bias(node: Node, result: str) -> str:
        # A Gemm whose result is the layer's has at most a bias of zeros.
        if node.op in _WITH_BIAS_INPUT and (node.input(2) is None or result == node.output.name):
            return "input"
        return "after" if node.op in _BARE_PRODUCTS else ""


def _reshapes(leaf: Value) -> list[Node]:
    return [user for user in leaf.users if isinstance(user, Node) and user.kind == "Reshape" and user.inputs[0] is leaf]


def _along_channels(layer: LoadedLayer, size: int) -> tuple[int, ...]:
    return (size,) + (1,) * len(layer.settings.get("kernel_size", ()))
