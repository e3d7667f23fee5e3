"""Gives a graph's module what only training needs and exporters leave out: Dropouts, and settings of its layers.

A dry run of the original shows where each Dropout stands among the modules around it, which the graph has too.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from onnx_mps.importer.batch_norms import restore_batch_norms
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.ties import restore_ties
from onnx_mps.integrations.transformers.dry_runs import DryRun, Operation, Passage, first_tensor, run_on_smallest_inputs
from onnx_mps.integrations.transformers.forms import is_frozen_norm
from onnx_mps.integrations.transformers.matching import Matches
from onnx_mps.integrations.transformers.original import build_original, declared_class
from onnx_mps.lowering.dropouts import DropoutCall, DropoutInserter
from onnx_mps.lowering.overrides import make_buffers
from onnx_mps.lowering.program import PATH
from onnx_mps.lowering.tree import is_under, join
from onnx_mps.nn.block import Block
from onnx_mps.nn.kept import LoadedLayer
from onnx_mps.nn.layers.batch_norms.layer import is_restored
from onnx_mps.nn.layers.batch_norms.loading import follow_original
from onnx_mps.nn.layers.scaled import SCALED_CLASSES, take_scale
from onnx_mps.nn.module import OnnxModule
from onnx_mps.text import unique


def name_batch_norms(file: ModelFile, config: Any, load_options: Mapping[str, Any]) -> None:
    """Put back the BatchNorms whose names the TorchScript exporter has lost, before `load` has to guess those."""
    is_wanted = load_options.get("trainable", True) and load_options.get("batch_norms") is None
    has_folded = any(tensor.name.startswith("onnx::Conv_") for tensor in file.proto.graph.initializer)
    if not (is_wanted and has_folded and (kind := declared_class(config))) or load_options.get("dequantize"):
        return
    known = {}
    with suppress(Exception):  # the class may need a package that is not installed
        for path, module in build_original(kind, config).named_modules():
            # Modules make a BatchNorm right after its convolution.
            for (name, layer), (following, norm) in pairwise(module.named_children()):
                if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and hasattr(norm, "running_mean"):
                    known[join(path, name)] = following
    restore_ties(file)
    restore_batch_norms(file, everywhere=False, known=known)


def restore_for_training(original: Any, modules: Mapping[str, OnnxModule], all_matches: Matches) -> None:
    """Edit the graphs' modules, which are given by part and have just been loaded, to train as `original` does."""
    if not all(each.onnx_source.options.trainable and each.onnx_source.options.format > 2 for each in modules.values()):
        return
    found = _find_dropouts(original, list(modules.values()))
    for part, module in modules.items():
        matches = all_matches[part]
        for ours, theirs in matches.items():
            table, model = module.get_submodule(ours), original.get_submodule(theirs)
            if isinstance(table, nn.Embedding) and isinstance(model, nn.Embedding):
                table.padding_idx = model.padding_idx
                if hasattr(model, "embed_scale"):
                    _scale_in_layer(module, ours)
            elif is_frozen_norm(table, model):
                make_buffers(table, list(table._parameters))
        _follow_batch_norms(module, original, matches)
        if found:
            _add_dropouts(module, found, _paths_in_graph(matches))


def _scale_in_layer(module: OnnxModule, path: str) -> None:
    """Have an embedding scale its rows itself, as its original does, in place of the code behind it."""
    kept, layer = module.onnx_source, module.get_submodule(path)
    if type(layer) in SCALED_CLASSES and (scale := take_scale(kept.lowered.programs, path)):
        layer.__class__ = SCALED_CLASSES[type(layer)]
        vars(layer)["embed_scale"] = kept.layers[path].settings["embed_scale"] = scale
        _install(module, {each for each in kept.lowered.programs if is_under(path, each)})


def _install(module: OnnxModule, paths: set[str]) -> None:
    """Have the blocks at these paths run their edited programs."""
    programs = module.onnx_source.lowered.programs
    for path in sorted(paths, reverse=True):
        programs[path].code = None
        if isinstance(block := module.get_submodule(path), Block):
            block._onnx_install(programs[path])


def _follow_batch_norms(module: OnnxModule, original: Any, matches: Mapping[str, str]) -> None:
    """Leave each restored BatchNorm and its convolution with the original's keys, so that checkpoints cross over."""
    for node in module.onnx_program.nodes():
        paths = [each.meta.get(PATH, "") for each in (node, *node.all_input_nodes[:1]) if each.op == "call_module"]
        if len(paths) == 2 and all(path in matches for path in paths) and is_restored(module.get_submodule(paths[0])):
            norm, convolution = (original.get_submodule(matches[path]) for path in paths)
            if hasattr(norm, "running_mean") and hasattr(norm, "momentum") and hasattr(convolution, "bias"):
                follow_original(module.get_submodule(paths[0]), module.get_submodule(paths[1]), (norm, convolution))


@dataclass
class _Dropout:
    """A Dropout of the original, which the module at `owner` calls.

    name: its path below the owner, or nothing if the owner calls the function.
    places: where it could be put, best first. Their anchors are paths of the original.
    """

    owner: str
    name: str
    p: float
    places: list[DropoutCall] = field(default_factory=list)
    is_attention: bool = False


# Finding them in the original


def _find_dropouts(original: Any, modules: list[OnnxModule]) -> list[_Dropout]:
    members = dict(original.named_modules())
    rates = [value for each in members.values() for name, value in vars(each).items() if "dropout" in name]
    if not any(isinstance(each, nn.Dropout) for each in members.values()) and not any(map(_is_rate, rates)):
        return []
    for module in members.values():
        # Only attention hides its rate in eval mode. Other code draws random numbers in training mode.
        module.training = "Attention" in type(module).__name__
    run = run_on_smallest_inputs(original, modules)
    original.eval()

    flow, found, before_projection = _Flow(run), [], list[_Dropout]()
    for event in run.events:
        if isinstance(event, Passage):
            while before_projection and not event.is_result and "weight" in event.module._parameters:
                before_projection.pop().places.append(DropoutCall("", "attention", event.path))
        elif dropout := _dropout_of(event, flow, members):
            found.append(dropout)
            before_projection += [dropout] if dropout.is_attention else []
    return [dropout for dropout in found if dropout.name or dropout.p > 0]


def _is_rate(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


class _Flow:
    """What a dry run has done with each tensor, by its id.

    takers, givers: the calls of modules of which it is the first input, or the first result. Outer ones come first.
    reads: how many operations read it.
    views: the tensor that it is cut out of.
    probabilities: the results of a softmax, in whatever type or shape.
    """

    def __init__(self, run: DryRun) -> None:
        self.takers, self.givers = defaultdict[int, list[Passage]](list), defaultdict[int, list[Passage]](list)
        self.called = {passage.path for passage in run.passages}
        for passage in run.passages:
            if passage.is_result:
                self.givers[id(passage.tensor)].insert(0, passage)
            else:
                self.takers[id(passage.tensor)].append(passage)
        self.reads, self.probabilities, self.views = Counter[int](), set[int](), dict[int, int]()
        for name, arguments, _, result, _ in run.operations:
            if not isinstance(result, Tensor) or (x := first_tensor(arguments)) is None or result is x:
                continue
            self.reads.update({id(each) for each in arguments if isinstance(each, Tensor)})
            if name in ("getitem", "unsqueeze"):
                self.views[id(result)] = self.views.get(id(x), id(x))
            if name == "softmax" or (id(x) in self.probabilities and name in ("to", "type", "type_as", "view")):
                self.probabilities.add(id(result))

    def places(self, owner: str, source: int, result: int) -> list[DropoutCall]:
        """Where the Dropout that makes `result` of `source` could be put in its owner, best first."""

        def beside(side: Any, passages: list[Passage]) -> list[DropoutCall]:
            inside = (p for p in passages if is_under(p.path, owner) and not isinstance(p.module, nn.Dropout))
            return [DropoutCall("", side, passage.path, passage.call_in_caller) for passage in inside]

        is_only_reader = self.reads[source] == 1
        places = beside("after", self.givers[source]) if is_only_reader else []
        places += [DropoutCall("", "end", owner, 0) for passage in self.givers[result] if passage.path == owner]
        places += beside("before" if is_only_reader else "input", self.takers[result])
        # DeBERTa drops the positions that all its layers read, and then cuts out the rows that it needs.
        for view in (view for view, base in self.views.items() if base == result):
            places += beside("before", self.takers[view])
        return places


def _dropout_of(operation: Operation, flow: _Flow, members: Mapping[str, nn.Module]) -> _Dropout | None:
    """The Dropout that an operation is, or that it contains as fused attention."""
    if operation.name == "scaled_dot_product_attention":
        p, is_attention = operation.keywords.get("dropout_p", 0.0), True
    elif operation.name == "dropout" and "p" in operation.keywords:
        p, is_attention = operation.keywords["p"], id(operation.arguments[0]) in flow.probabilities
    else:
        return None
    paths = list(operation.running)
    layer = paths.pop() if isinstance(members[paths[-1]], nn.Dropout) else ""
    owner = paths[-1]
    name = layer.removeprefix(f"{owner}.") if is_under(layer, owner) else ""
    if not is_attention:
        return _Dropout(owner, name, p, flow.places(owner, id(operation.arguments[0]), id(operation.result)))
    # The attention function may be handed the rate of a layer that is never called.
    idle = (each for each, child in members[owner].named_children() if getattr(child, "p", None) == p)
    name = name or next((each for each in idle if join(owner, each) not in flow.called), "")
    return _Dropout(owner, name, p, is_attention=True)


# Adding them to a graph


def _paths_in_graph(matches: Mapping[str, str]) -> dict[str, str]:
    """By the original's path, the graph's path of each matched layer and of the modules around it."""
    paths: dict[str, str] = {}
    for ours, theirs in matches.items():
        paths[theirs] = ours
        while ours and theirs and ours.rpartition(".")[2] == theirs.rpartition(".")[2]:
            ours, theirs = ours.rpartition(".")[0], theirs.rpartition(".")[0]
            paths.setdefault(theirs, ours)
    return paths


def _add_dropouts(module: OnnxModule, found: list[_Dropout], paths: Mapping[str, str]) -> None:
    kept, members = module.onnx_source, dict(module.named_modules())
    inserter, changed = DropoutInserter(kept.lowered.programs), set[str]()
    added: dict[tuple[str, str, float, bool], str] = {}
    for dropout in (dropout for dropout in found if dropout.owner in paths):
        key = dropout.owner, dropout.name, dropout.p, dropout.is_attention
        path = added.get(key) or _path_for(dropout, paths[dropout.owner], members)
        parent, _, name = path.rpartition(".")
        holder, present = members.get(parent), members.get(path)
        if holder is None or (present is not None and key not in added and type(present) is not nn.Identity):
            continue
        # A chain calls whatever it holds, and has kept the place of a dropped layer unless that was its last.
        if isinstance(holder, nn.Sequential | nn.ModuleList) and present is None and name != str(len(holder)):
            continue
        is_called = isinstance(holder, nn.Sequential) and present is not None
        for place in [] if is_called else dropout.places:
            anchor = paths.get(place.anchor)
            if anchor is None and (around := place.anchor.rpartition("."))[0] in paths:  # a layer without weights
                anchor = join(paths[around[0]], around[2])
            call = place._replace(layer=path, anchor=anchor or "")
            if call in kept.dropouts:  # as in each further call of a shared block
                break
            if anchor is not None and (programs := inserter.insert(call)):
                kept.dropouts, changed, is_called = (*kept.dropouts, call), changed | programs, True
                break
        if is_called and key not in added:
            added[key], members[path] = path, nn.Dropout(dropout.p).eval()
            holder._modules[name] = members[path]
            vars(holder)["_onnx_absent"] = getattr(holder, "_onnx_absent", frozenset()) - {name}
            kept.layers[path] = LoadedLayer("Dropout", {"p": dropout.p}, False)
    if changed:
        _install(module, changed | {""})


def _path_for(dropout: _Dropout, owner: str, members: Mapping[str, nn.Module]) -> str:
    """The original's name for the layer. Where it calls the function, the layer gets a name that is free."""
    if dropout.name:
        return join(owner, dropout.name)
    return unique(join(owner, "attention_dropout" if dropout.is_attention else "dropout"), members.__contains__)
