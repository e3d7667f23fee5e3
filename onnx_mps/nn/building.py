"""Makes the modules that a lowered graph plans, and reads their weights."""

from __future__ import annotations

from typing import Any, cast

import torch
from onnx import TensorProto
from torch import Tensor, nn

from onnx_mps.importer.converters import CONVERTED
from onnx_mps.ir import Role, Value
from onnx_mps.lowering.layer_specs import LayerSpec
from onnx_mps.lowering.tree import Entry, Tree, join
from onnx_mps.nn.block import Block, Traits, empty_block
from onnx_mps.nn.containers import Group, GroupList, LayerList, Numbered, Part, Sequential
from onnx_mps.nn.conversion import ON_HOST, PINS, WIDE
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.layers.quantized import QUANTIZED_CLASSES, QuantizedLayer, mark_device
from onnx_mps.nn.module import OnnxModule, empty_module

# GraphModule keeps these on the instance.
_GRAPH_MODULE_STATE = frozenset(vars(Block()))


def build_tree(tree: Tree, kept: KeptGraph) -> OnnxModule:
    """Build the planned modules, in eval mode except for the layers that the file runs in training mode."""
    root = cast(OnnxModule, _ModuleMaker(tree, kept).module(tree.root, ""))
    if tree.converted:
        root._modules[CONVERTED] = nn.ModuleList(tree.converted).eval()
    mark_device(root)
    return root


class _ModuleMaker:
    def __init__(self, tree: Tree, kept: KeptGraph) -> None:
        self.tree, self.kept = tree, kept
        self.tensors: dict[Value, Tensor] = {}

    def module(self, entry: Entry, path: str) -> nn.Module:
        if entry.layer is not None and entry.program is None:
            layer = self._layer(entry.layer)
            if isinstance(layer, QuantizedLayer):  # like a block, it is saved as its own nodes wherever it is put
                vars(layer).update(_onnx_kept=self.kept, _onnx_path=path)
            return layer
        module = self._block(entry, path) if entry.program and not (entry.is_chain and path) else _container(entry)
        module.training = bool(entry.layer and entry.layer.training)
        if isinstance(module, Sequential):  # as long as it is not edited, it can be saved as the file's nodes
            vars(module)["_onnx_loaded_at"] = self.kept, path
            module._onnx_compiled = module._onnx_compiled if self.kept.options.optimize else None
        if entry.absent:
            module._onnx_absent = frozenset(entry.absent)
        if self.kept.options.flat:
            module._onnx_is_flat = True
        elif entry.was_never_called and isinstance(module, Group):
            module._onnx_was_never_called = True
        # Straight into the tables, since a name may be that of an attribute.
        module._modules.update((name, self.module(child, join(path, name))) for name, child in entry.children.items())
        for name, value in entry.weights.items():
            tensor = self._tensor(value, module, name)
            if isinstance(tensor, nn.Parameter):
                module._parameters[name] = tensor
            else:
                module._buffers[name] = tensor
        return module

    def _block(self, entry: Entry, path: str) -> Block:
        assert entry.program
        kind = Block if path else OnnxModule
        names = (*entry.children, *entry.weights)
        taken = [name for name in names if hasattr(kind, name) or name in _GRAPH_MODULE_STATE]
        traits = Traits(entry.is_numbered, tuple(taken), entry.layer.kind.__name__ if entry.layer else "")
        block = empty_block(traits) if path else empty_module(traits)
        if entry.layer:
            vars(block).update(vars(self._layer(entry.layer)))
        block._onnx_kept, block._onnx_path = self.kept, path
        if entry.original_class:
            block._onnx_original_class = entry.original_class
        if entry.is_chain and isinstance(block, Numbered):
            block._onnx_is_chain = True
        block._onnx_install(entry.program)
        return block

    def _layer(self, spec: LayerSpec) -> nn.Module:
        arguments: dict[str, Any] = dict(spec.arguments) | ({"device": "meta"} if spec.weights else {})
        if spec.kind is nn.Embedding:
            # Initialising it, even on the meta device, would import torch's compiler.
            arguments["_weight"] = torch.empty(arguments["num_embeddings"], arguments["embedding_dim"], device="meta")
        layer = (QUANTIZED_CLASSES[spec.kind] if "product" in arguments else spec.kind)(**arguments)
        for attribute, value in spec.weights:
            setattr(layer, attribute, self._tensor(value, layer, attribute))
        if getattr(layer, "num_batches_tracked", None) is not None:
            layer.num_batches_tracked = torch.zeros((), dtype=torch.int64)
        return layer.train(spec.training)

    def _tensor(self, value: Value, owner: nn.Module, name: str) -> Tensor:
        assert value.data
        if value not in self.tensors:
            tensor = (value.data.read_packed or value.data.read)()
            is_learned = value.data.role is Role.LEARNED
            self.tensors[value] = nn.Parameter(tensor, self.kept.options.trainable) if is_learned else tensor
        if value.dtype == TensorProto.DOUBLE or (value in self.tree.scales and not value.is_learned):
            vars(owner).setdefault(PINS, {})[name] = ON_HOST if value.dtype == TensorProto.DOUBLE else WIDE
        return self.tensors[value]


def _container(entry: Entry) -> Part:
    if entry.is_chain:
        return Sequential()
    if entry.is_looped:
        return LayerList()
    return GroupList() if entry.is_numbered else Group()
