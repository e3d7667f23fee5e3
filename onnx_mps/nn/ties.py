"""Weights that have several names, above all an output matrix that the file stores again as an embedding.

Each of those two layers stays bound to its own tensor of the file, so they can part again and still be saved.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from onnx import ModelProto
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from onnx_mps.errors import OnnxMpsError
from onnx_mps.importer.exporters import ExportRecord
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.lowering.tree import Tree, is_under

if TYPE_CHECKING:
    from onnx_mps.nn.kept import KeptGraph

SECOND_NAMES = "_onnx_second_names"  # an attribute of a module: the weights that it holds only for their name
_UNTRAINABLE = "_onnx_untrainable"  # another: by path, why a weight must not get a gradient
_CUTTING = {"chunk", "getitem", "narrow", "select", "slice", "split", "split_with_sizes", "unbind"}


def tie_copies(module: nn.Module, kept: KeptGraph, model: ModelProto) -> None:
    """Make one Parameter of the matrices that are equal bit for bit, and were one in the original.

    The dynamo exporter records which those are. Otherwise they are an embedding and an output matrix, or the copies
    for each call of a layer, which still share their bias.
    """
    firsts: dict[object, Tensor] = {}

    def tie(layer: Any, group: object) -> None:
        if _is_same_matrix(first := firsts.setdefault(group, layer.weight), layer.weight):
            layer.weight = first

    if (record := ExportRecord(model)).is_parameter:
        tensors = stored_tensors(model)
        for path, binding in kept.bindings:
            original = record.describe(tensors[binding.site].name, tensors[binding.site])[0]
            if record.is_parameter.get(original) and (owner := path.removesuffix(".weight")) in kept.layers:
                tie(module.get_submodule(owner), original)
        return
    layers = [module.get_submodule(path) for path in kept.layers]
    tables = [layer.weight for layer in layers if type(layer) is nn.Embedding]
    for layer in (layer for layer in layers if type(layer) is nn.Linear):
        layer.weight = next((table for table in tables if _is_same_matrix(table, layer.weight)), layer.weight)
        if layer.bias is not None:
            tie(layer, layer.bias)


def refuse_to_train_apart(module: nn.Module, kept: KeptGraph, model: ModelProto, named: set[int]) -> None:
    """Have `backward` refuse the forms of one parameter that the dynamo exporter stored and `load` could not join.

    Trained apart, `log_std` and `exp(2 * log_std)` would be another model. The sites `named` in `roles` may.
    """
    if not (record := ExportRecord(model)).is_parameter:
        return
    tensors, parameters = stored_tensors(model), dict(module.named_parameters())
    forms: dict[str, dict[str, bool]] = defaultdict(dict)  # by original and path, whether it is a part cut out
    for site, path in {binding.site: path for path, binding in kept.bindings}.items():
        if path in parameters and site not in named:
            tensor = tensors[site]
            original, steps = record.describe(tensor.name, tensor)[0], record.folded_steps(tensor.name)
            forms[original][path] = not steps.isdisjoint(_CUTTING)
    for original, paths in forms.items():
        if len(paths) > 1 and record.is_parameter.get(original) and not all(paths.values()):
            message = (
                f"The exporter has stored the parameter {original!r} as {', '.join(map(repr, paths))}, which would "
                "train apart. Export the model with optimize=False, or freeze these tensors with requires_grad_(False)."
                ' To train them apart all the same, load it with roles={NAME: "parameter"} for each.'
            )
            vars(module).setdefault(_UNTRAINABLE, {}).update(dict.fromkeys(paths, message))
    hook_untrainable(module)


def hook_untrainable(module: nn.Module) -> None:
    """Put the refusals of `refuse_to_train_apart` on the module's weights. Copies and pickles lose such hooks."""
    messages = vars(module).get(_UNTRAINABLE, {})
    for path, weight in module.named_parameters() if messages else ():
        if path in messages:
            trains = weight.requires_grad  # a frozen weight takes no hook, but may yet be trained
            weight.requires_grad_().register_post_accumulate_grad_hook(partial(_refuse, messages[path]))
            weight.requires_grad_(trains)


def _refuse(message: str, weight: Tensor) -> None:
    raise OnnxMpsError(message)


def _is_same_matrix(table: Tensor, matrix: Tensor) -> bool:
    if table is matrix or table.shape != matrix.shape or table.dtype != matrix.dtype:
        return False
    first, second = (weight.detach().view(torch.uint8) for weight in (table, matrix))
    # Two matrices that were merely filled with one number are equal by chance.
    return torch.equal(first, second) and bool(table.amin() < table.amax())


def add_second_names(module: nn.Module, tree: Tree) -> None:
    """Let a module hold a layer's weight too, as in the original, if the file names the weight after that module.

    BERT's `cls.predictions.bias` is its `cls.predictions.decoder.bias`. Nothing reads the second name.
    """
    for value, path in tree.paths.items():
        owner, _, name = value.data.name.rpartition(".") if value.data else ("", "", "")
        layer, _, key = path.rpartition(".")
        if owner and is_under(layer, owner) and name == key:
            holder, weight = module.get_submodule(owner), getattr(module.get_submodule(layer), name, None)
            if isinstance(weight, nn.Parameter) and not hasattr(holder, name):
                holder._parameters[name] = weight
                vars(holder).setdefault(SECOND_NAMES, set()).add(name)


def untie_where_different(module: nn.Module, kept: KeptGraph, state: Mapping[str, Any], prefix: str) -> None:
    """End each tie whose two weights differ in `state`, which is about to be loaded.

    One tensor cannot take two values, and torch would keep the last without a word.
    """
    sites = {path: binding.site for path, binding in kept.bindings}
    holders = defaultdict(list)
    for path, layer in module.named_modules(remove_duplicate=False):
        weight, given = layer._parameters.get("weight"), state.get(f"{prefix}{path}.weight")
        # peft's wrappers hold the layer as a child.
        bound = (sites.get(f"{owner}.weight") for owner in (path, path.rpartition(".")[0]))
        site = next((site for site in bound if site is not None), None)
        if weight is not None and isinstance(given, Tensor) and site is not None:
            holders[id(weight)].append((layer, site, given))
    for (_, first_site, first), *others in holders.values():
        leaving = defaultdict(list)
        for layer, site, given in others:
            if site != first_site and not given.is_meta and not torch.equal(given, first.to(given)):
                leaving[site].append(layer)
        for layers in leaving.values():
            _untie(module, layers)


def _untie(module: nn.Module, layers: list[Any]) -> None:
    """Give the layers a copy of their weight, which every optimizer that trains the weight now trains too."""
    tied = layers[0].weight
    own = nn.Parameter(tied.detach().clone(), tied.requires_grad)
    for layer in layers:
        layer.weight = own
    train_too(module, own, tied)


def all_instances(*kinds: type) -> list[Any]:
    """The process's objects of these classes. Nothing else leads from a Parameter to those who train it."""
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [each for each in everything if type(each) in wanted]


def train_too(module: nn.Module, own: Tensor, tied: Tensor) -> None:
    """Add `own`, a parameter of the module that has just parted from `tied`, to every optimizer that trains that."""
    trainers = all_instances(Optimizer, DistributedDataParallel)
    if any(isinstance(each, nn.Module) and _holds(each.parameters(), tied) for each in trainers):
        raise OnnxMpsError(
            "This state_dict has different values for two weights that are now one Parameter, and "
            "DistributedDataParallel cannot take on a new one. Load the state before you wrap the model."
        )
    paths: dict[Tensor, str] = {weight: path for path, weight in module.named_parameters()}
    ranks = {weight: rank for rank, weight in enumerate(paths)}
    for group in (group for each in trainers if isinstance(each, Optimizer) for group in each.param_groups):
        weights = group["params"]
        if _holds(weights, tied) and not _holds(weights, own):
            names = dict(zip(weights, group.get("param_names", ()))) | {own: paths[own]}
            # In the module's order, because an optimizer's state goes by position. Its siblings may have moved.
            places = {index: ranks[weight] for index, weight in enumerate(weights) if weight in ranks}
            weights.insert(max((at + 1 for at, rank in places.items() if rank < ranks[own]), default=min(places)), own)
            owner = paths[own].rpartition(".")[0]
            siblings = [at for at, x in enumerate(weights) if x in paths and paths[x].rpartition(".")[0] == owner]
            for at, weight in zip(siblings, sorted((weights[at] for at in siblings), key=ranks.__getitem__)):
                weights[at] = weight
            if "param_names" in group:
                group["param_names"] = [names[weight] for weight in weights]


def _holds(weights: Iterable[Tensor], wanted: Tensor) -> bool:
    return any(weight is wanted for weight in weights)
