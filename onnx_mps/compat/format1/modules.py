"""Opens a pickled module of format 1: builds the tree of format 2, and moves the user's things into it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from onnx_mps.compat.format1.pickled import Pickled
from onnx_mps.compat.format1.replay import Format1Graph, imported
from onnx_mps.compat.format1.transplant import Transplant
from onnx_mps.ir import Role
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.lowering.options import Options
from onnx_mps.lowering.program import ANCHORS
from onnx_mps.lowering.tree import Tree
from onnx_mps.nn.building import build_tree
from onnx_mps.nn.kept import KeptGraph, LoadedLayer, roles_of, weights_consulted
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.ties import add_second_names


class Unopened(nn.Module):
    """Stands for a module of format 1 while pickle fills it.

    Other objects may refer to it by the time it gets its state, so it turns into the module and is not replaced.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.no_grad():
            module = _opened(Pickled(state))
        self.__class__, self.__dict__ = type(module), vars(module)  # type: ignore[assignment]


def _opened(old: Pickled) -> OnnxModule:
    options = replace(old.options(), format=2)
    # Where later passes merge or open a layer that the user has hooked or replaced, those of then are used.
    as_then = replace(options, format=1)
    attempts = [options, as_then] if old.has_values else [as_then]
    for attempt in [] if old.is_edited else attempts:
        module, tree = _built(old, attempt)
        if (transplant := Transplant(old, module)).loses_nothing:
            transplant.run()
            add_second_names(module, tree)
            return module
    return _with_old_code(old, _built(old, as_then)[0])


def _built(old: Pickled, options: Options) -> tuple[OnnxModule, Tree]:
    """Build the module as `load` does, except that what was a parameter or a buffer stays one."""
    file = old.file()
    roles = roles_of(imported(file, options, old.converted))
    for site, (path, _) in old.inventory.holders().items():
        roles[site] = (Role.LEARNED if old.was_learned(path) else Role.FROZEN).name
    kept = (KeptGraph if options.format > 1 else Format1Graph)(options, roles, old.converted)
    graph = kept.graph(file)
    with weights_consulted(graph) as consulted:
        tree = kept.lower(file, graph)
    module = build_tree(tree, kept)
    kept.keep(file, tree, module, consulted)

    # The anchors show what `.half()` and `.to()` have done.
    anchors = {TORCH_TYPES[code]: old.root.get_buffer(name) for code, name in ANCHORS.items()}
    if any(anchor.dtype != dtype for dtype, anchor in anchors.items()):
        module.to(anchors[torch.float32].dtype)
    return module.to(anchors[torch.float32].device), tree


def _with_old_code(old: Pickled, module: OnnxModule) -> OnnxModule:
    """Give the module its edited fx graph, flat and with the old tree, since the file cannot make that again."""
    Transplant(old, module).take_whole_tree()
    kept = module.onnx_source
    kept.bindings = tuple((path, each) for path, bindings in old.inventory.bindings.items() for each in bindings)
    kept.shapes = old.state["source"]["shapes"]
    kept.layers = {path: LoadedLayer(*layer) for path, layer in old.state["source"]["layers"].items()}
    module._onnx_install(old.program(), edited=True)
    return module
