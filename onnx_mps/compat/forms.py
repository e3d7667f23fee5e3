"""Parts the forms of one parameter again, such as `log_std` and `exp(log_std)`, which trained apart up to format 3.

A state that has both holds another model than the one that computes the second from the first.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx import ModelProto, TensorProto, numpy_helper
from torch import nn

from onnx_mps.compat.keys import State
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.ir import Binding, Role
from onnx_mps.ir.names import FOLDED
from onnx_mps.lowering.tree import Tree
from onnx_mps.nn.block import Block
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.ties import train_too


def part_forms(module: OnnxModule, given: State) -> None:
    """Give the module a parameter for each form that it computes, if the given state has them all."""
    kept = module.onnx_source
    if not any(FOLDED in key for key in given.keys() - kept.shapes.keys()) or not (parted := _with_stored_forms(kept)):
        return
    file = parted.file()
    tree = parted.lower(file, parted.graph(file))
    added = {path for path, _ in tree.bindings} - kept.shapes.keys()
    blocks = [each for each in module.modules() if isinstance(each, Block) and each._onnx_kept is kept]
    is_same_tree = parted.lowered.programs.keys() == kept.lowered.programs.keys()
    if not (is_same_tree and added <= given.keys()) or any(block.onnx_graph_edited for block in blocks):
        return
    parted.bindings, parted.shapes = tuple(tree.bindings), kept.shapes | {key: (*given[key].shape,) for key in added}
    del parted.lowered  # which lacks what `from_pretrained` has added to the code
    for member in module.modules():
        if vars(member).get("_onnx_kept") is kept:
            vars(member)["_onnx_kept"] = parted
        if vars(member).get("_onnx_loaded_at", (None,))[0] is kept:
            vars(member)["_onnx_loaded_at"] = parted, vars(member)["_onnx_loaded_at"][1]
    for block in blocks:
        block._onnx_install(parted.lowered.programs[block._onnx_path])
    for path in sorted(added):
        _add_form(module, tree, path, given[path])


def _with_stored_forms(kept: KeptGraph) -> KeptGraph | None:
    """The kept graph with a stored tensor in place of each chain of nodes that `unfold_parameters` has written."""
    model = ModelProto.FromString(kept.skeleton)
    graph, before = model.graph, stored_tensors(model)
    producers = {node.output[0]: node for node in graph.node if node.output}
    declared, forms = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}, []
    for name, last in producers.items():
        if last.op_type == "Reshape" and last.input[1] == f"{name}_shape" in producers and name in declared:
            shape = numpy_helper.to_array(producers[last.input[1]].attribute[0].t).tolist()
            graph.initializer.append(TensorProto(name=name, data_type=declared[name], dims=shape))
            forms.append((len(graph.initializer) - 1, tuple(shape)))
            _remove_chain(graph, producers, name, name)
    if not forms:
        return None
    after = {id(tensor): site for site, tensor in enumerate(stored_tensors(model))}
    moved = {site: after[id(tensor)] for site, tensor in enumerate(before) if id(tensor) in after}

    def by_new_site(table: dict[int, Any]) -> dict[int, Any]:
        return {moved[site]: value for site, value in table.items() if site in moved}

    bindings = [(path, binding._replace(site=moved[binding.site])) for path, binding in kept.bindings]
    return replace(
        kept,
        skeleton=model.SerializeToString(),
        roles=by_new_site(kept.roles) | {site: Role.LEARNED.name for site, _ in forms},
        bindings=(*bindings, *(("", Binding(site, shape)) for site, shape in forms)),
        kept=by_new_site(kept.kept),
        consulted=by_new_site(kept.consulted),
    )


def _remove_chain(graph: Any, producers: dict[str, Any], form: str, name: str) -> None:
    node = producers[name]
    for source in node.input:
        if source.startswith(f"{form}_") and source in producers and producers[source] in graph.node:
            _remove_chain(graph, producers, form, source)
    graph.node.remove(node)


def _add_form(module: OnnxModule, tree: Tree, path: str, value: Any) -> None:
    """Add the parameter in its old place among its siblings, since an optimizer's state goes by position."""
    owner, _, name = path.rpartition(".")
    weights: Any = module.get_submodule(owner)._parameters
    stem = name.rpartition(FOLDED)[0]
    base = next((weight for key, weight in weights.items() if key.startswith(stem)), next(module.parameters()))
    weights[name] = nn.Parameter(value.detach().to(base, copy=True), base.requires_grad)
    for key in tree.add(owner).weights:
        if key in weights:
            weights[key] = weights.pop(key)
    train_too(module, weights[name], base)
