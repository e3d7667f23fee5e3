"""Reads what a block does now, with all the blocks and layers inside it, as one graph for the compiler.

Nothing is run for it. It goes through the blocks' fx graphs, and puts in each layer's place the call that the layer
makes. A block in which any code of the user's would run, such as a hook, has no trace.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from onnx_mps.compiler.graph import Node, Weight, mapped
from onnx_mps.compiler.guard import Guard
from onnx_mps.compiler.rules.adapters import add_change, rescale
from onnx_mps.compiler.rules.convolution import max_pool_images
from onnx_mps.compiler.rules.elementwise import drop
from onnx_mps.compiler.rules.gathering import embed
from onnx_mps.compiler.rules.normalization import frozen_batch_norm, training_batch_norm
from onnx_mps.compiler.rules.products import Projection, project
from onnx_mps.compiler.translation import is_formula, operators_by_function
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.mps.workarounds.conv import convolve
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.nn.code import may_pass_on
from onnx_mps.nn.layers.batch_norms.identity import is_identity
from onnx_mps.nn.layers.batch_norms.layer import awaits_statistics
from onnx_mps.nn.layers.dispatch import STOCK_LAYERS, call_layer, has_own_forward, has_plain_geometry, is_hooked
from onnx_mps.nn.layers.quantized import QuantizedConv, QuantizedEmbedding, QuantizedLinear
from onnx_mps.nn.layers.scaled import SCALED_CLASSES
from onnx_mps.nn.reading import LoraParts, Reader, Untraceable, is_lora
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.quantized_products import quantized_product
from onnx_mps.ops.internal.quantized import quantized_rows
from onnx_mps.ops.standard import activations, arithmetic, binary, normalization, reductions, shape, unary

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_NORMS = (normalization.group_normalization, frozen_batch_norm, training_batch_norm)
# They read only the device and dtypes of a block's anchors, which the guard watches.
_OF_ANCHORS = (getattr, runtime.current_types, runtime.wide_type, runtime.wide_types)
# A shader takes the packed weights of so many layers, and a layer's product moves ahead by at most so many nodes.
_MOST_JOINED, _FARTHEST_JOINED = 3, 48

# For each activation layer, the operator's function and its attributes.
_ACTIVATIONS: dict[type[nn.Module], Callable[[Any], tuple[Callable[..., Tensor], dict[str, Any]]]] = {
    nn.CELU: lambda layer: (activations.celu, {"alpha": layer.alpha}),
    nn.ELU: lambda layer: (activations.elu, {"alpha": layer.alpha}),
    nn.GELU: lambda layer: (activations.gelu, {"approximate": layer.approximate}),
    nn.Hardsigmoid: lambda layer: (activations.hard_sigmoid, {"alpha": 1 / 6}),
    nn.Hardswish: lambda layer: (activations.hard_swish, {}),
    nn.LeakyReLU: lambda layer: (activations.leaky_relu, {"alpha": layer.negative_slope}),
    nn.Mish: lambda layer: (activations.mish, {}),
    nn.ReLU: lambda layer: (activations.relu, {}),
    nn.SELU: lambda layer: (activations.selu, {}),
    nn.Sigmoid: lambda layer: (unary.sigmoid, {}),
    nn.SiLU: lambda layer: (activations.swish, {}),
    nn.Softsign: lambda layer: (activations.softsign, {}),
    nn.Tanh: lambda layer: (unary.tanh, {}),
}


def trace(block: Any, graph: fx.Graph | None, inputs: int, guard: Guard) -> tuple[list[Node], list[nn.Module]]:
    """The nodes of a block's graph or a chain's children, and the blocks inside. The guard notes what was read."""
    tracer = _Tracer(guard, inputs)
    given = list(tracer.nodes)
    result = tracer.children(block, given) if graph is None else tracer.graph(block, graph, given)
    return tracer.finish(result), tracer.blocks


def _returned(result: Any) -> Any:
    return result


def _call_stock_layer(layer: nn.Module, x: Tensor, *weights: Tensor) -> Any:
    """Call a layer, which reads its weights itself.

    They are arguments so that the compiler sees which need gradients.
    """
    return call_layer(layer, x)


class _Tracer:
    def __init__(self, guard: Guard, inputs: int) -> None:
        self.guard, self.read, self.inputs = guard, Reader(guard), inputs
        self.nodes = [Node() for _ in range(inputs)]
        self.blocks: list[nn.Module] = []
        self._anchors: dict[Weight, Tensor] = {}
        self._constants: dict[int, Weight] = {}
        self._aliases: set[Node | Weight] = set()  # of constants
        self._shared: dict[Any, Node] = {}
        self._products: dict[Any, tuple[Node, int]] = {}
        self._overwritten: list[Any] = []

    def add(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Node:
        self.nodes.append(node := Node(function, arguments, keywords))
        return node

    def finish(self, result: Any) -> list[Node]:
        seen: set[Node | Weight] = set()

        def own(x: Any) -> Any:
            """A result of the block, copied if it is a constant or would be shared with another result."""
            if not isinstance(x, Node | Weight):
                return x
            is_shared = x in seen and x in self._shared.values()
            seen.add(x)
            return self.add(runtime.copy_of, x) if is_shared or x in self._aliases else x

        self.add(_returned, mapped(result, own))
        readers = Counter(each for node in self.nodes for each in node.inputs)
        if not all(isinstance(x, Node) and readers[x] == 1 and _is_new_tensor(x) for x in self._overwritten):
            raise Untraceable
        # Inputs are moved to the device first, since a segment must end before it can use one.
        inputs, calls = self.nodes[: self.inputs], self.nodes[self.inputs :]
        calls.sort(
            key=lambda node: not (node.function is runtime.move and all(x.function is None for x in node.inputs))
        )
        return [*inputs, *calls]

    # Blocks.

    def graph(self, block: Any, graph: fx.Graph, inputs: Sequence[Any]) -> Any:
        placeholders = graph.find_nodes(op="placeholder")
        if len(inputs) != len(placeholders):
            raise Untraceable
        results, looped = dict(zip(placeholders, inputs)), set()
        for node in graph.nodes:
            arguments, keywords = mapped(
                (node.args, node.kwargs), lambda x: results[x] if isinstance(x, fx.Node) else x
            )
            if node.op == "output":
                return arguments[0]
            if node.op == "get_attr":
                results[node] = self._attribute(block, str(node.target))
            elif node.op == "call_function":
                results[node] = self._function(node, arguments, keywords)
            elif node.op == "call_method" or keywords:
                raise Untraceable
            elif LOOP in node.meta:
                # The first call of a list's members stands for them all, whichever it has now.
                is_first = node.meta[LOOP] not in looped
                results[node] = (
                    self.children(self.read.child(block, node.meta[LOOP]), arguments) if is_first else arguments[0]
                )
                looped.add(node.meta[LOOP])
            elif node.target == program.OWN_LAYER:
                results[node] = self._norm(block, arguments[0])
            elif node.op == "call_module":
                child = self.read.child(block, str(node.target))
                results[node] = self._share(node, partial(self.module, child, arguments))
        raise Untraceable

    def children(self, container: Any, inputs: Sequence[Any]) -> Any:
        if type(container).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):
            raise Untraceable
        self.guard.watch_order(container)
        x, *others = inputs
        for child in container._modules.values():
            x = self.module(child, (x, *others))
        return x

    def _attribute(self, block: Any, path: str) -> Any:
        if path.startswith(f"{program.HOST_CONSTANTS}."):
            return getattr(block._onnx_host, path.partition(".")[2])
        parents, _, name = path.rpartition(".")
        owner = self.read.child(block, parents)
        if type(setting := self.guard.attribute(owner, name)) in (bool, int, float):
            return setting
        if (weight := self.read.weight(owner, name)) is None:
            raise Untraceable
        if name in program.ANCHORS.values():
            self._anchors[weight] = owner._buffers[name]
        elif name.startswith(program.CONSTANT_PREFIX):
            weight = self._constants.setdefault(id(owner._buffers[name]), weight)
            self._aliases.add(weight)
        return weight

    def _function(self, node: fx.Node, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        function: Any = node.target
        known = operators_by_function().get(function)
        is_helper = function is getattr or getattr(function, "__module__", "") in ("_operator", "math", "builtins")
        is_ours = program.OPERATOR not in node.meta and _is_ours(function)
        if not (known or is_helper or is_ours) or program.BODIES in node.meta:
            raise Untraceable
        tensors = [x for x in arguments if isinstance(x, Node | Weight)]
        if function in _OF_ANCHORS and all(x in self._anchors for x in tensors):
            return function(*(self._anchors[x] if isinstance(x, Weight) else x for x in arguments))
        if function is operator.getitem and isinstance(arguments[0], tuple | list) and type(arguments[1]) is int:
            return arguments[0][arguments[1]]
        if function is linear and not node.meta.get(program.NO_AUTOCAST) and not keywords:
            return self._project(arguments[0], Projection((*arguments[1:], None)[:2]), may_join=False)

        def add() -> Node:
            self.nodes.append(call := Node(function, arguments, keywords, bool(node.meta.get(program.NO_AUTOCAST))))
            return call

        call = self._share(node, add)
        if (known and known.random) or keywords.get("drops"):
            self._products.clear()
        if tensors and tensors[0] is arguments[0] and tensors[0] in self._aliases and may_pass_on(function):
            self._aliases.add(call)
        return call

    def _share(self, node: fx.Node, add: Callable[[], Any]) -> Any:
        """Add a node, or reuse an equal one.

        Each block has its own copy of some work, such as preparing a mask, and here that is done only once.
        """
        count, call = len(self.nodes), add()
        if not node.meta.get(program.REUSED) or self.nodes[count:] != [call] or call.function is drop:
            return call
        described = mapped(
            (call.arguments, call.keywords),
            lambda x: id(x) if isinstance(x, Node | Tensor | np.ndarray | nn.Module) else x,
        )
        first = self._shared.setdefault((call.function, repr(described)), call)
        if first is not call:
            self.nodes.pop()
        return first

    # Layers.

    def module(self, module: Any, inputs: Sequence[Any]) -> Any:
        module = self.read.unwrapped(module)
        kind = type(module)
        is_block = getattr(module, "_onnx_is_traceable", False)
        if not (is_block or kind in STOCK_LAYERS or kind is nn.Sequential or is_lora(kind)):
            raise Untraceable
        self.guard.watch(module)
        is_checkpointed = is_block and module._onnx_checkpointed and torch.is_grad_enabled()
        if is_hooked(module) or not has_own_forward(kind) or is_checkpointed:
            raise Untraceable
        if is_block and module._onnx_compiled:
            self.blocks.append(module)
        if isinstance(module, nn.Sequential) and len(inputs) == 1:
            return self.children(module, inputs)
        if is_block and not isinstance(module, nn.Sequential):
            return self.graph(module, module._onnx_code.graph, inputs)
        if len(inputs) != 1:
            raise Untraceable
        if getattr(module, "inplace", False) and (module.training or kind is not nn.Dropout):
            self._overwritten.append(inputs[0])
        return self._lora(module, inputs[0]) if is_lora(kind) else self._layer(module, inputs[0])

    def _layer(self, layer: Any, x: Any) -> Any:
        kind = type(layer)
        if kind is nn.Identity or (kind is nn.Dropout and not (layer.training and layer.p)):
            return x
        if kind is nn.Dropout and 0 < layer.p < 1:
            self._products.clear()
            return self.add(drop, x, layer.p)
        if kind in _ACTIVATIONS:
            function, attributes = _ACTIVATIONS[kind](layer)
            return self.add(function, x, **attributes)
        if kind is nn.Softplus and (layer.beta, layer.threshold) == (1, 20):
            return self.add(activations.softplus, x)
        if kind in (nn.Hardtanh, nn.ReLU6):
            return self.add(arithmetic.clip, x, float(layer.min_val), float(layer.max_val))
        if kind in (nn.Linear, QuantizedLinear):
            return self._project(x, self.read.projection(layer))
        if kind in (nn.LayerNorm, nn.RMSNorm) and len(layer.normalized_shape) == 1 and layer.eps is not None:
            return self._norm(layer, x)
        if kind is nn.GroupNorm and layer.affine:
            weights = self.read.weight(layer, "weight"), self.read.weight(layer, "bias")
            return self.add(
                normalization.group_normalization, x, *weights, num_groups=layer.num_groups, epsilon=layer.eps
            )
        if kind in (nn.Conv1d, nn.Conv2d) and has_plain_geometry(layer):
            geometry = layer.stride, layer.padding, layer.dilation, layer.groups
            return self.add(convolve, x, self.read.weight(layer, "weight"), self.read.weight(layer, "bias"), *geometry)
        if isinstance(layer, QuantizedConv) and has_plain_geometry(layer):
            return self.add(quantized_product, layer.windowed_product(), x, *self.read.stored(layer))
        if isinstance(layer, nn.Embedding) and layer.max_norm is None and (rows := self._rows(layer, x)):
            return self.add(binary.mul, rows, layer.embed_scale) if kind in SCALED_CLASSES.values() else rows
        if isinstance(layer, _BATCH_NORMS) and (result := self._batch_norm(layer, x)):
            return result
        if kind in (nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d) and layer.output_size in (1, (1,), (1, 1)):
            return self.add(reductions.reduce_mean, x, [-1] if kind is nn.AdaptiveAvgPool1d else [-2, -1])
        if kind is nn.MaxPool2d and layer.dilation in (1, (1, 1)) and not (layer.ceil_mode or layer.return_indices):
            window = layer.kernel_size, layer.stride or layer.kernel_size, layer.padding
            return self.add(max_pool_images, x, *((each, each) if type(each) is int else each for each in window))
        if kind is nn.Softmax and layer.dim is not None:
            return self.add(activations.softmax, x, axis=layer.dim)
        if kind is nn.Flatten and (layer.start_dim, layer.end_dim) == (1, -1):
            return self.add(shape.flatten, x)
        if getattr(layer, "max_norm", None) is not None or (kind is nn.Dropout and layer.inplace):
            raise Untraceable
        tensors = [self.read.weight(layer, name) for name in (*layer._parameters, *layer._buffers)]
        return self.add(_call_stock_layer, layer, x, *tensors)

    def _rows(self, layer: Any, x: Any) -> Any:
        """Add the node for an embedding's lookup. Gives None if the layer has unusual settings."""
        if not isinstance(layer, QuantizedEmbedding):
            is_plain = not (layer.sparse or layer.scale_grad_by_freq)
            return self.add(embed, x, self.read.weight(layer, "weight"), layer.padding_idx) if is_plain else None
        if layer.product.format.scheme == "nbits":
            return self.add(quantized_rows, layer.product.format, x, *self.read.stored(layer)[:3], layer.compute_dtype)
        return None

    def _batch_norm(self, layer: Any, x: Any) -> Any:
        """Add the node for a BatchNorm. Gives None if the layer has unusual settings."""
        if not (layer.training or torch.is_grad_enabled()) and is_identity(layer):
            self.guard.require(partial(is_identity, layer))
            return x
        tensors = [self.read.weight(layer, name) for name in ("weight", "bias", "running_mean", "running_var")]
        if None in tensors or not layer.track_running_stats:
            return None
        # A restored layer that takes its statistics changes itself. With frozen weights it goes on as in eval mode.
        if layer.training and awaits_statistics(layer) and layer._parameters.get("weight").requires_grad:
            raise Untraceable
        if not layer.training or awaits_statistics(layer):
            return self.add(frozen_batch_norm, x, *tensors, layer.eps)
        count = self.read.weight(layer, "num_batches_tracked")
        return layer.momentum and self.add(training_batch_norm, x, *tensors, count, layer.momentum, layer.eps)

    def _norm(self, layer: Any, x: Any) -> Any:
        if isinstance(layer, _BATCH_NORMS) and (result := self._batch_norm(layer, x)):
            return result
        if not isinstance(layer, nn.LayerNorm | nn.RMSNorm) or layer.eps is None:
            raise Untraceable
        weight = self.read.weight(layer, "weight")
        settings = {"axis": -len(layer.normalized_shape), "epsilon": layer.eps}
        if isinstance(layer, nn.RMSNorm):
            return self.add(normalization.rms_normalization, x, weight, **settings)
        results = self.add(normalization.layer_normalization, x, weight, self.read.weight(layer, "bias"), **settings)
        return self.add(operator.getitem, results, 0)

    def _project(self, x: Any, layer: Projection, *, may_join: bool = True) -> Node:
        """Add a linear layer's product. Layers that read one input become one node, in the place of the first."""
        node, position = self._products.get(x, (None, 0)) if may_join else (None, 0)
        if node is None or len(node.arguments) > _MOST_JOINED or len(self.nodes) - position > _FARTHEST_JOINED:
            if layer.adapter and layer.adapter.dropout:  # random numbers are drawn in the order of the calls
                self._products.clear()
            node, position = self.add(project, x), len(self.nodes)
            self._products |= {x: (node, position)} if may_join else {}
        node.arguments = (*node.arguments, layer)
        result = Node(operator.getitem, (node, len(node.arguments) - 2))
        self.nodes.insert(self.nodes.index(node, position - 1) + 1, result)
        return result

    def _lora(self, layer: Any, x: Any) -> Any:
        """Add the work of a LoRA layer of peft. The usual adapter joins its layer's product."""
        adapters, base = self.read.adapters(layer), layer.base_layer
        if len(adapters) != 1 or type(base) not in (nn.Linear, QuantizedLinear):
            return self._beside(base, adapters, x)
        (parts,) = adapters
        if any(type(each) is not nn.Linear or self.read.weight(each, "bias") for each in (parts.down, parts.up)):
            return self._beside(base, adapters, x)
        projection = self.read.adapted(layer, parts)
        if parts.lengths is not None:
            return self._dora(projection, parts.lengths, x, layer.training)
        if projection.adapter and projection.adapter.dropout:
            self._products = {x: self._products[x]} if x in self._products else {}
        return self._project(x, projection)

    def _beside(self, base: nn.Module, adapters: Sequence[LoraParts], x: Any) -> Any:
        """Add a layer, and beside it the layers of its adapters."""
        y = self.module(base, [x])
        for dropout, down, up, scale, lengths in adapters:
            if lengths is not None:
                raise Untraceable
            change = x = self.add(runtime.narrow, x, down.weight.dtype)
            for each in (dropout, down, up):
                change = self.module(each, [change])
            y = self.add(add_change, y, change, scale)
        return y

    def _dora(self, layer: Projection, lengths: Weight, x: Any, is_training: bool) -> Node:
        assert layer.adapter
        adapted, rest = layer.without_bias()._replace(adapter=layer.adapter._replace(dropout=0.0)), layer.bias
        if layer.adapter.dropout and is_training:
            # The adapter rescales only what dropout lets through. The remainder meets the layer as it was.
            self._products.clear()
            kept = self.add(drop, x, layer.adapter.dropout)
            x, rest = kept, self._project(self.add(binary.sub, x, kept), layer._replace(adapter=None))
        return self.add(rescale, self._project(x, adapted), lengths, adapted, rest)


def _is_ours(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("onnx_mps.")


def _is_new_tensor(node: Node) -> bool:
    """Whether no other value shares the memory of a node's result."""
    if node.function is operator.getitem:
        return node.inputs[0].function in (project, normalization.layer_normalization)
    makers = (*_NORMS, convolve, drop, rescale, add_change)
    return node.function in makers or (is_formula(node) and not may_pass_on(node.function))
