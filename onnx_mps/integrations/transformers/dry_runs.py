"""Runs the original's own code on meta tensors, which have shapes and no values, and records what it does."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.utils import ModelOutput

from onnx_mps.nn.module import OnnxModule
from onnx_mps.torch_internals import pytree, version_of


class Passage(NamedTuple):
    """The start or the end of a module's call, with its first input or its first result.

    call, call_in_caller: how often the module has been called before, in the whole run and in its caller's call.
    version: of the tensor at that moment.
    """

    path: str
    module: nn.Module
    is_result: bool
    call: int
    call_in_caller: int
    tensor: Tensor | None
    version: object
    is_keyword: bool = False


class Operation(NamedTuple):
    """A call of a function of torch that has given a tensor. `running` has the paths of the modules around it."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any
    running: list[str]

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in (*self.arguments, *self.keywords.values()) if isinstance(x, Tensor)]


class DryRun(TorchFunctionMode):
    """One call of the original, with meta tensors like those that are given.

    Code that needs the values of a tensor ends the run, and what has been recorded until then still holds.

    until: the names of functions at which to end the run.
    output: what the original has returned. It is None if the run has ended early, and then `error` says why.
    """

    def __init__(self, original: nn.Module, given: Mapping[str, Any], until: Collection[str] = ()) -> None:
        super().__init__()
        self.events: list[Passage | Operation] = []
        self.output: Any = None
        self.error: Exception | None = None
        self._until, self._calls = until, Counter[str]()
        self._running: list[tuple[Passage, Counter[str]]] = []  # each with the calls that it has made
        # Tensors of inference mode would not count their changes.
        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            self.given = {name: _blank(x) if isinstance(x, Tensor) else x for name, x in given.items()}
            for path, module in original.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            try:
                with self:
                    self.output = original(**self.given, return_dict=True)
            except Exception as error:
                self.error = error

    @property
    def passages(self) -> list[Passage]:
        return [event for event in self.events if isinstance(event, Passage)]

    @property
    def operations(self) -> list[Operation]:
        return [event for event in self.events if isinstance(event, Operation)]

    def _enter(self, path: str, module: nn.Module, arguments: Any, keywords: Any) -> None:
        in_caller = self._running[-1][1] if self._running else Counter()
        x = first_tensor([*arguments, *keywords.values()])
        start = Passage(path, module, False, self._calls[path], in_caller[path], x, _version(x), not arguments)
        self._calls[path] += 1
        in_caller[path] += 1
        self._running.append((start, Counter()))
        self.events.append(start)

    def _leave(self, module: nn.Module, arguments: Any, result: Any) -> None:
        start, y = self._running.pop()[0], first_tensor(result)
        self.events.append(start._replace(is_result=True, tensor=y, version=_version(y), is_keyword=False))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        # Questions about values, such as whether a batch is padded, only decide on warnings and shortcuts.
        if function in (Tensor.__contains__, Tensor.__bool__) and arguments[0].is_meta:
            return False
        name, keywords = getattr(function, "__name__", "").strip("_"), keywords or {}
        if name in self._until:
            raise StopIteration
        # What the code makes from nothing stays real until it meets a meta tensor, because some classes cache it for
        # all their instances, as BEiT does with its index.
        if len({x.is_meta for x in pytree.tree_leaves((arguments, keywords)) if isinstance(x, Tensor)}) == 2:
            arguments, keywords = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), (arguments, keywords))
        # In eval mode a dropout would give back its input, from which its result could not be told.
        result = arguments[0].view_as(arguments[0]) if function is F.dropout else function(*arguments, **keywords)
        if first_tensor(result) is not None:
            running = [start.path for start, _ in self._running]
            self.events.append(Operation(name, arguments, keywords, result, running))
        return result


def _blank(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=torch.float32 if x.is_floating_point() else x.dtype, device="meta")


def _version(x: Tensor | None) -> object:
    return None if x is None or x.is_inference() else version_of(x)


def first_tensor(values: Any) -> Tensor | None:
    """A module's main input or result, of its arguments or of whatever it returned."""
    while isinstance(values, tuple | list | ModelOutput) and len(values):
        values = values[0]
    return values if isinstance(values, Tensor) else None


def run_on_smallest_inputs(original: Any, modules: list[OnnxModule]) -> DryRun:
    """A dry run for the graphs of these modules."""
    try:
        return DryRun(original, _smallest_inputs(original, modules))
    except (AttributeError, TypeError):  # its configuration gives a size in another form, so the run finds nothing
        return DryRun(original, {})


def _smallest_inputs(original: Any, modules: list[OnnxModule]) -> dict[str, Tensor]:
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


def is_ignored(original: nn.Module, name: str, given: Mapping[str, Any]) -> bool:
    """Whether the module never computes with the argument `name`. In doubt it does."""
    run = DryRun(original, {key: value for key, value in given.items() if key != "attention_mask" or key == name})
    operands = pytree.tree_leaves([(each.arguments, each.keywords) for each in run.operations])
    return run.error is None and not any(x is run.given[name] for x in operands)


class OutputSource(NamedTuple):
    """A tensor of the original's output: its shape in the dry run, and every passage of that very tensor."""

    shape: tuple[int, ...]
    passages: list[Passage]


def find_sources(run: DryRun) -> dict[str, OutputSource | list[OutputSource]]:
    """For each field of the run's output that is a tensor or a tuple of them, where it comes from."""
    passages = [each for each in run.passages if each.path and not each.is_keyword]

    def source(x: Tensor) -> OutputSource:
        return OutputSource(
            tuple(x.shape), [p for p in passages if _are_same(p.tensor, x) and p.version == _version(x)]
        )

    return {
        name: source(value) if isinstance(value, Tensor) else [source(tensor) for tensor in value]
        for name, value in run.output.items()
        if isinstance(value, Tensor) or (isinstance(value, tuple) and all(isinstance(x, Tensor) for x in value))
    }


def _are_same(first: Tensor | None, second: Tensor) -> bool:
    """Whether two tensors are one, or views that show the same elements in the same order."""
    if first is None or first.untyped_storage() is not second.untyped_storage():
        return False
    return (first.shape, first.stride(), first.storage_offset()) == (
        second.shape,
        second.stride(),
        second.storage_offset(),
    )
