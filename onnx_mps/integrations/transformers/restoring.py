"""Gives a graph's module what only training needs and exporters leave out: Dropouts, and settings of its layers.

A dry run of the original shows where each Dropout stands among the modules around it, which the graph has too.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_mps.importer.batch_norms import restore_batch_norms
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.ties import restore_ties
from onnx_mps.integrations.transformers.forms import is_frozen_norm
from onnx_mps.integrations.transformers.matching import Matcher
from onnx_mps.integrations.transformers.original import build_original, declared_class, dry_run, first_tensor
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


def restore_for_training(original: Any, modules: Mapping[str, OnnxModule], homes: Mapping[str, str]) -> None:
    """Edit the graphs' modules, which are given by part and have just been loaded, to train as `original` does."""
    fresh = {part: each for part, each in modules.items() if each.onnx_source.options.trainable}
    if not fresh or any(each.onnx_source.options.format < 3 for each in fresh.values()):
        return
    matcher, found = Matcher(original), _find_dropouts(original, list(fresh.values()))
    for part, module in fresh.items():
        matches = matcher.match(module, homes[part])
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
    with ExitStack() as stack:
        recorder = _Recorder(members)
        for path, module in members.items():
            stack.enter_context(module.register_forward_pre_hook(partial(recorder.enter, path), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(recorder.leave, path)))
            # Only attention hides its rate in eval mode. Other code draws random numbers in training mode.
            module.training = "Attention" in type(module).__name__
        stack.callback(original.eval)
        # Code that needs the values of a tensor ends the run, and what has been found until then still holds.
        with suppress(Exception), recorder:
            dry_run(original, smallest_inputs(original, modules))
    return recorder.dropouts()


def _is_rate(value: Any) -> bool:
    return isinstance(value, float) and 0 < value < 1


def smallest_inputs(original: Any, modules: list[OnnxModule]) -> dict[str, Tensor]:
    """The least that the original can be called with, in the ranks and fixed sizes of the graphs' inputs."""
    config, accepted = original.config, inspect.signature(original.forward).parameters
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", 224)
    usual = {
        "input_ids": (1, 4),
        "pixel_values": (1, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)),
        "input_values": (1, 16000),
        "input_features": (1, getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 1500)),
    }
    ports = {port.name: port for module in modules for port in module.onnx_inputs}
    # A decoder that also takes images looks for their places among its ids, which a dry run cannot.
    names = [original.main_input_name] if original.can_generate() else [name for name in usual if name in ports]
    example = {}
    for name in (name for name in names if name in accepted and name in usual):
        declared = (ports[name].shape if name in ports else None) or usual[name]
        sizes = (1,) * (len(declared) - len(usual[name])) + usual[name]
        shape = [size if isinstance(size, int) else other for size, other in zip(declared, sizes)]
        example[name] = torch.empty(shape, dtype=torch.long if name == "input_ids" else None, device="meta")
    if original.config.is_encoder_decoder and "decoder_input_ids" in accepted and original.can_generate():
        example["decoder_input_ids"] = torch.empty(1, 4, dtype=torch.long, device="meta")
    return example


class _Recorder(TorchFunctionMode):
    """Notes which modules take and give each tensor, and which are dropped. It holds tensors, to keep their ids."""

    def __init__(self, members: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._members, self._held = members, list[Any]()
        self._running: list[tuple[str, int, Counter[str]]] = []  # path, number of its call, and the calls that it made
        self._takers: dict[int, list[tuple[str, int]]] = {}
        self._givers: dict[int, list[tuple[str, int]]] = {}
        self._reads: Counter[int] = Counter()
        self._probabilities: set[int] = set()
        self._found: list[tuple[_Dropout, int, int]] = []  # with the ids of its input and its result
        self._before_projection: list[_Dropout] = []
        self._called: set[str] = set()
        self._views: dict[int, int] = {}  # the id of each view of a dropped tensor, and of that tensor itself

    def enter(self, path: str, module: nn.Module, arguments: Any, keywords: Any) -> None:
        calls = self._running[-1][2] if self._running else Counter()
        self._running.append((path, calls[path], Counter()))
        calls[path] += 1
        self._called.add(path)
        if (x := first_tensor([*arguments, *keywords.values()])) is not None:
            self._held.append(x)
            self._takers.setdefault(id(x), []).append(self._running[-1][:2])
        while self._before_projection and "weight" in module._parameters:
            self._before_projection.pop().places.append(DropoutCall("", "attention", path))

    def leave(self, path: str, module: nn.Module, arguments: Any, result: Any) -> None:
        call = self._running.pop()[:2]
        if (y := first_tensor(result)) is not None:
            self._held.append(y)
            self._givers.setdefault(id(y), []).insert(0, call)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, x = keywords or {}, first_tensor(arguments)
        if function is F.dropout and x is not None:
            result = torch.empty_like(x)
            self._views[id(result)] = id(result)
            self._note(keywords["p"], id(x) in self._probabilities, id(x), id(result))
        elif function is F.scaled_dot_product_attention:
            self._note(keywords.get("dropout_p", 0.0), True, 0, 0)
            result = function(*arguments, **keywords | {"dropout_p": 0.0})
        else:
            result = function(*arguments, **keywords)
        if isinstance(result, Tensor) and x is not None and result is not x:
            self._held += [arguments, result]
            self._reads.update({id(each) for each in arguments if isinstance(each, Tensor)})
            name = getattr(function, "__name__", "")
            if name in ("__getitem__", "unsqueeze") and id(x) in self._views:
                self._views[id(result)] = self._views[id(x)]
            if name == "softmax" or (id(x) in self._probabilities and name in ("to", "type", "type_as", "view")):
                self._probabilities.add(id(result))
        return result

    def _note(self, p: float, is_attention: bool, source: int, result: int) -> None:
        paths = [path for path, _, _ in self._running]
        layer = paths.pop() if isinstance(self._members[paths[-1]], nn.Dropout) else ""
        if layer or is_attention or p > 0:
            name = layer.removeprefix(f"{paths[-1]}.") if is_under(layer, paths[-1]) else ""
            self._found.append((dropout := _Dropout(paths[-1], name, p, is_attention=is_attention), source, result))
            self._before_projection += [dropout] if is_attention else []

    def dropouts(self) -> list[_Dropout]:
        # The attention function may be handed the rate of a layer that is never called.
        for dropout in (each for each, _, _ in self._found if each.is_attention and not each.name):
            for name, child in self._members[dropout.owner].named_children():
                if getattr(child, "p", None) == dropout.p and join(dropout.owner, name) not in self._called:
                    dropout.name = dropout.name or name
        for dropout, source, result in (each for each in self._found if not each[0].is_attention):
            is_only_reader, owner = self._reads[source] == 1, dropout.owner
            givers, takers = self._givers.get(source, []) if is_only_reader else [], self._takers.get(result, [])
            ends = [("end", owner, 0) for path, _ in self._givers.get(result, []) if path == owner]
            sides = [("after", *call) for call in givers], ends, [("before", *call) for call in takers]
            dropout.places = [
                DropoutCall("", "input" if place == "before" and not is_only_reader else place, path, number)  # type: ignore[arg-type]
                for side in sides
                for place, path, number in side
                if place == "end" or (is_under(path, owner) and not isinstance(self._members[path], nn.Dropout))
            ]
            # DeBERTa drops the positions that all its layers read, and then cuts out the rows that it needs.
            views = (view for view, base in self._views.items() if base == result != view)
            takers = [call for view in views for call in self._takers.get(view, []) if is_under(call[0], owner)]
            dropout.places += [DropoutCall("", "before", *call) for call in takers]
        return [dropout for dropout, _, _ in self._found if dropout.name or dropout.p > 0]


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
