"""A copy of a user's module that can be exported without the loaded parts inside it.

In the copy a stand-in takes the place of each loaded part. When the copy just runs, a stand-in calls the real part and
notes the call. While it is exported, what a stand-in returns is a further input of the graph and what it is given a
further output, so that the part's own nodes can be put in between.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_mps.export.calls import Axis, CallArguments, tensors_in, with_tensors
from onnx_mps.export.unwrapping import loaded_from, unwrapped
from onnx_mps.lowering.tree import join
from onnx_mps.nn.containers import Sequential
from onnx_mps.nn.layers.read_only import ReadOnlyTensor
from onnx_mps.torch_internals import pytree, version_of

# For each call of a part, in order, the axes that its file fixes, and their sizes.
Limits = Sequence[Mapping[Axis, int]]


class PartTakesOneSize(Exception):
    """A probe reached a loaded part with another size on an axis that its file fixes."""


class PartCall(NamedTuple):
    """A call of a loaded part, which is at `path` in the user's module."""

    part: nn.Module
    path: str
    call: CallArguments
    result: Any


class Run(NamedTuple):
    """One run of the copy. `mutated` has the positions of the tensors that it changed in place."""

    call: CallArguments
    result: Any
    parts: list[PartCall]
    mutated: list[int]

    @property
    def inputs(self) -> list[Tensor]:
        """The inputs of the exported graph: the call's tensors, and what the parts returned."""
        return [*self.call.tensors, *(tensor for each in self.parts for tensor in tensors_in(each.result))]

    @property
    def outputs(self) -> list[Tensor]:
        return [*tensors_in(self.result), *(tensor for each in self.parts for tensor in each.call.tensors)]


class HostCopy:
    """The module on the CPU and in eval mode. Tensors of the `widened` types become float32."""

    def __init__(self, module: nn.Module, widened: Sequence[torch.dtype]) -> None:
        self._widened = widened
        self._memo: dict[int, Any] = {}
        self._originals: list[object] = []  # held, so that their ids stay theirs
        self._on_host = _OnHost()
        self.answer: Callable[[_StandIn, CallArguments], Any] = self._call_part
        self.module = self.copy(module, "")

    def tensor(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, ReadOnlyTensor):  # a quantised layer's `weight`, which has no memory of its own
            tensor = tensor.clone()
        return tensor.detach().cpu().to(torch.float32 if tensor.dtype in self._widened else tensor.dtype)

    def copy(self, module: nn.Module, path: str) -> nn.Module:
        self._prepare(module, path)
        duplicate = copy.deepcopy(module, self._memo).eval()
        for chain in (inner for inner in duplicate.modules() if type(inner) is Sequential):
            chain.__class__ = nn.Sequential  # type: ignore[assignment]  # whose calls the exporter records
        return duplicate

    def _prepare(self, module: nn.Module, path: str) -> None:
        if id(module) in self._memo:
            return
        self._originals.append(inner := unwrapped(module, path))
        if loaded_from(inner):
            self._memo[id(module)] = _StandIn(inner, path, self)
        elif inner is not module:
            self._memo[id(module)] = self.copy(inner, path)
        else:
            for tensor in tensors_in([module._parameters | module._buffers, vars(module)]):
                self._memo.setdefault(id(tensor), self.weight(tensor))
            for name, child in module.named_children():
                self._prepare(child, join(path, name))

    def weight(self, tensor: Tensor) -> Tensor:
        moved = self.tensor(tensor)
        return nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved

    def run(self, call: CallArguments, limits: Limits = ()) -> Run:
        """Run the copy, and note the calls of its parts. None of them is run beyond its `limits`."""
        call = call.with_tensors(map(self.tensor, call.tensors))
        parts: list[PartCall] = []

        def answer(stand_in: _StandIn, given: CallArguments) -> Any:
            fixed = limits[len(parts)].items() if limits else ()
            if any(given.tensors[position].shape[axis] != size for (position, axis), size in fixed):
                raise PartTakesOneSize
            given = given.with_tensors(tensor.clone() for tensor in given.tensors)
            parts.append(PartCall(stand_in.part, stand_in.path, given, self._call_part(stand_in, given)))
            return pytree.tree_map_only(Tensor, Tensor.clone, parts[-1].result)

        given = [tensor.clone() for tensor in call.tensors]
        result = self.call(call.with_tensors(given), answer)
        return Run(call, result, parts, [position for position, tensor in enumerate(given) if version_of(tensor)])

    def call(self, call: CallArguments, answer: Callable[[_StandIn, CallArguments], Any]) -> Any:
        self.answer = answer
        with self._on_host:
            return self.module(*call.args, **call.kwargs)

    def _call_part(self, stand_in: _StandIn, call: CallArguments) -> Any:
        self._on_host.paused = True
        try:
            return pytree.tree_map_only(Tensor, self.tensor, call.moved_to(stand_in.part).run(stand_in.part))
        finally:
            self._on_host.paused = False


class Harness(nn.Module):
    """What is exported: a function from a run's `inputs` to its `outputs`."""

    def __init__(self, host: HostCopy, run: Run) -> None:
        super().__init__()
        self.module = host.module
        # Inside a function, where the exporter does not take the example's tensors for constants of the module.
        self._context = lambda: (host, run)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        host, run = self._context()
        supplied, parts = (tensor.clone() for tensor in tensors), iter(run.parts)
        given: list[Tensor] = []

        def answer(stand_in: _StandIn, call: CallArguments) -> Any:
            given.extend(tensor.clone() for tensor in call.tensors)
            return with_tensors(next(parts).result, supplied)

        return (*tensors_in(host.call(run.call.with_tensors(supplied), answer)), *given)


class _StandIn(nn.Module):
    """Takes a loaded part's place in the copy. It shows the part's children and attributes, copied on demand."""

    def __init__(self, part: nn.Module, path: str, host: HostCopy) -> None:
        super().__init__()
        self.path, self._context = path, lambda: (part, host)
        self.device = torch.device("cpu")
        self.anchor = nn.Parameter(torch.zeros(0), requires_grad=False)  # for `next(self.parameters()).device`

    @property
    def part(self) -> nn.Module:
        return self._context()[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._context()[1].answer(self, CallArguments(args, kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in self._modules or name in self._parameters or name.startswith("_"):
            return super().__getattr__(name)
        part, host = self._context()
        found = getattr(part, name)
        if isinstance(found, nn.Module):
            self._modules[name] = found = host.copy(found, join(self.path, name))
        elif isinstance(found, Tensor):
            self._parameters[name] = found = nn.Parameter(host.tensor(found), requires_grad=False)
        return found

    def __iter__(self) -> Iterator[nn.Module]:
        return (getattr(self, name) for name in self.part._modules)

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]


class _OnHost(TorchFunctionMode):
    """Keeps the copy on the CPU although its code names a device, as in `x.to(self.device)`."""

    paused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if not self.paused and kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if not self.paused and getattr(function, "__name__", "") == "to":
            args = tuple("cpu" if isinstance(argument, str | torch.device) else argument for argument in args)
        return function(*args, **kwargs)
