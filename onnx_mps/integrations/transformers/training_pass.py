"""The original's loss where it needs more than a graph's outputs: auxiliary terms, and gradients that are cut off.

An export keeps only the way to its outputs, and no `detach()`. So the graph runs, and then the original's `forward`.
Up to its first `detach()`, each of its modules just returns what the graph's module of that path has computed. All else
runs the original's code, on the model's layers. A weight that the file lacks is NaN, which shows where it is needed.
"""

from __future__ import annotations

import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.original import build_original, is_stock
from onnx_mps.integrations.transformers.taps import called_module, recording
from onnx_mps.lowering.tree import is_under
from onnx_mps.nn.containers import Part
from onnx_mps.nn.layers.dispatch import call_layer, is_hooked
from onnx_mps.nn.module import OnnxModule
from onnx_mps.torch_internals import pytree

# By path, a module's result in each of its calls. In place of each tensor it has the number of a result of the graph's.
_Forms = dict[str, list[Any]]
_RUN: ContextVar[_JointRun] = ContextVar("run")


class LackingError(Exception):
    """The original's loss cannot be computed. `paths` are its layers that it has called and the file does not have."""

    def __init__(self, paths: Collection[str] = ()) -> None:
        self.paths = list(paths)


def may_detach(original: nn.Module) -> bool:
    """Whether the code of any of its modules, or a function beside that, has a `detach()`."""

    def names(holder: Any) -> list[tuple[str, ...]]:
        return [inspect.unwrap(x).__code__.co_names for x in vars(holder).values() if inspect.isfunction(x)]

    kinds = {type(module) for module in original.modules() if not is_stock(module)}
    files = {sys.modules[kind.__module__] for kind in kinds}
    beside = [each for file in files for each in names(file) if "tolist" not in each]  # those only read values
    return any("detach" in each for each in (*beside, *(each for kind in kinds for each in names(kind))))


class TrainingPass:
    """The original, which has no weights of its own and is given a model's at each call."""

    @torch.inference_mode(False)  # whose tensors could not be used in training later
    def __init__(self, kind: type[PreTrainedModel], config: PreTrainedConfig) -> None:
        self._original = original = build_original(kind, config)
        self._modules = dict(original.named_modules())
        names = defaultdict(list)
        for path, module in original.named_modules(remove_duplicate=False):
            names[_identity(module)].append(path)
        self._paths = {path: [path, *names[_identity(module)]] for path, module in self._modules.items()}
        self._stored = _fill_tables(original)
        for path, module in self._modules.items():
            if path and (module.state_dict() or isinstance(module, nn.Dropout)):
                module.forward = partial(_call, path, _is_layer(module), module.forward)
        self._forms: _Forms | None = None
        self._detaches, self._is_right = False, False

    def detaches(self, model: Any, inputs: Mapping[str, Any]) -> bool:
        """Whether the original cuts a gradient off on the way to its results."""
        self._compare(model, inputs)
        return self._detaches

    def __call__(self, model: Any, inputs: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of the original's output."""
        forms = self._compare(model, inputs)
        if not self._is_right:
            raise LackingError
        run = _JointRun(self._follow(model), forms)
        results = run.record(model, inputs, forms)
        try:
            fields = run.through(self._original, {**inputs, **labels})
        except Exception as error:  # a matcher refuses NaN
            if run.lacking and _are_finite(results):
                raise LackingError(run.lacking) from error
            raise
        # With labels, the original may call a head more often. Then nothing says which of those calls the graph has.
        if others := [path for path in forms if run.calls[path] != len(run.recorded[path])]:
            self._forms = {path: each for path, each in forms.items() if path not in others}
            return self(model, inputs, labels)
        if "loss" not in fields or (fields["loss"].isnan() and _are_finite(results)):
            raise LackingError(run.lacking)
        # Other fields may be unknown, and looking would wait for the device.
        known = {name for name, x in results.items() if isinstance(x, Tensor)}
        return {**results, **{n: x for n, x in fields.items() if n in known or n.startswith(("loss", "auxiliary"))}}

    def _compare(self, model: Any, inputs: Mapping[str, Any]) -> _Forms:
        """Find once, by their values, which of the original's results the graph has."""
        if self._forms is None:
            with without_effects(model.onnx_module):
                inputs = pytree.tree_map_only(Tensor, Tensor.clone, dict(inputs))  # they may be of inference mode
                run = _Comparison(self._follow(model))
                self._original.eval()
                results = run.record(model, inputs, run.single_paths())
                with suppress(Exception), torch.enable_grad(), _Detaches(run):  # the code may fail on NaN
                    self._is_right = run.agrees(run.through(self._original, inputs), results)
            if not _are_finite(results):
                raise InputError("The model's results for this batch are not finite, so it has no loss.")
            self._forms, self._detaches = run.outermost(), run.is_cut
        return self._forms

    def _follow(self, model: Any) -> dict[str, nn.Module]:
        """Give the original the model's weights and modes. Returns the model's modules by the original's paths."""
        members, device, dtype = dict(model.named_modules(remove_duplicate=False)), model.device, model.dtype
        unknown, ours = torch.full((), torch.nan, device=device, dtype=dtype), {}
        for path, module in self._modules.items():
            twin = ours[path] = next((members[each] for each in self._paths[path] if each in members), None)
            module.training = (self._modules[path.rpartition(".")[0]] if twin is None else twin).training
            for name, child in twin._modules.items() if twin is not None else ():
                if isinstance(child, nn.Dropout) and isinstance(vars(module).get(name), float):
                    vars(module)[name] = child.p  # the original calls the function
        for (path, table, name), own in self._stored.items():
            found = getattr(ours[path], name, None)
            if ours[path] is None:
                found = _loose_weight(ours[path.rpartition(".")[0]], own)
            if not (isinstance(found, Tensor) and found.shape == own.shape):
                found = (
                    unknown.expand(own.shape) if own.is_meta else own.to(unknown if own.is_floating_point() else device)
                )
            vars(self._modules[path])[table][name] = found
        if "_loss_function" in vars(model):
            self._original.loss_function = model.loss_function
        return {path: twin for path, twin in ours.items() if twin is not None}


def _identity(module: nn.Module) -> tuple[int, ...]:
    """What is the same for all names of a module, and for layers whose weights are all tied."""
    weights = tuple(map(id, module.parameters())) if _is_layer(module) else ()
    return (id(type(module)), *weights) if weights else (id(module),)


def _is_layer(module: nn.Module) -> bool:
    return not module._modules.keys() - {"parametrizations"} and (is_stock(module) or hasattr(module, "weight"))


def _fill_tables(original: Any) -> dict[tuple[str, str, str], Tensor]:
    """All its stored tensors, by path, table and name. Those that follow from the configuration get their values."""
    places = [
        (path, module, table, name)
        for path, module in original.named_modules()
        for table in ("_parameters", "_buffers")
        for name, tensor in vars(module)[table].items()
        if tensor is not None
    ]
    for _, module, table, name in places:
        tensor = vars(module)[table][name]
        device = "meta" if tensor.requires_grad or _is_layer(module) else "cpu"
        vars(module)[table][name] = torch.full_like(
            tensor, torch.nan if tensor.is_floating_point() else 0, device=device
        )
    with torch.random.fork_rng(devices=[]):
        for model in (module for module in original.modules() if isinstance(module, PreTrainedModel)):
            model.apply(model._init_weights)
    return {(path, table, name): vars(module)[table][name] for path, module, table, name in places}


def _loose_weight(parent: Any, own: Tensor) -> Tensor | None:
    """A table that its parent reads whole, as DETR does its queries. The exporter leaves it there without a name."""
    weights = [] if parent is None else parent.parameters(recurse=False)
    alike = [weight for weight in weights if weight.squeeze().shape == own.shape and own.ndim == 2]
    return alike[0].view(own.shape) if len(alike) == 1 else None


def _call(path: str, is_layer: bool, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return _RUN.get().call(path, is_layer, partial(forward, *arguments, **keywords), [*arguments, *keywords.values()])


class _JointRun:
    """One run of the graph, and one of the original behind it."""

    def __init__(self, ours: Mapping[str, nn.Module], forms: _Forms) -> None:
        self._ours, self._forms = ours, forms
        self.recorded: dict[str, list[list[Any]]] = defaultdict(list)
        self.calls, self.lacking = Counter[str](), dict[str, None]()

    def record(self, model: Any, inputs: Mapping[str, Any], paths: Collection[str]) -> Any:
        """Run the graph, and keep the results of the modules at these paths."""
        with recording({path: self._ours[path] for path in paths if path in self._ours}) as calls:
            results = model(**inputs)
        self.recorded.update({path: [pytree.tree_leaves(y) for _, y in each] for path, each in calls.items()})
        return results

    def through(self, original: nn.Module, given: Mapping[str, Any]) -> dict[str, Any]:
        token = _RUN.set(self)
        try:
            taken = {name: x for name, x in given.items() if name not in ("output_attentions", "output_hidden_states")}
            return dict(original.forward(**taken, return_dict=True))
        finally:
            _RUN.reset(token)

    def call(self, path: str, is_layer: bool, forward: Callable[[], Any], given: list[Any]) -> Any:
        number = self.calls[path]
        self.calls[path] += 1
        if number >= min(len(self._forms.get(path, ())), len(self.recorded[path])):
            return self._compute(path, is_layer, forward, given)
        return pytree.tree_map_only(int, self.recorded[path][number].__getitem__, self._forms[path][number])

    def _compute(self, path: str, is_layer: bool, forward: Callable[[], Any], given: list[Any]) -> Any:
        """Call our module where it takes what the original's does, and else run the original's code."""
        if path not in self._ours and (own := forward.func.__self__)._parameters:  # type: ignore[attr-defined]
            self.lacking[path], own.training = None, False
            return pytree.tree_map_only(Tensor, Tensor.detach, forward())  # or even a gradient of 0 would return as NaN
        module = called_module(self._ours.get(path))
        if module is not None and not isinstance(module, Part) and len(given) == 1:
            return call_layer(module, *given)
        if module is not None and not isinstance(self, _Comparison) and not _is_as_loaded(module):
            raise InputError(
                f"For this loss the original's own code runs in place of {path!r}, so it would ignore that this module "
                "is hooked, edited or replaced. Change the layers inside it instead."
            )
        return forward()


def _is_as_loaded(module: nn.Module) -> bool:
    return isinstance(module, Part) and not (is_hooked(module) or getattr(module, "onnx_graph_edited", False))


class _Comparison(_JointRun):
    """A run in which the original computes everything, to see which of its modules' results the graph has.

    is_cut: the original has cut a gradient off, so that the graph's gradients are wrong from here on.
    """

    def __init__(self, ours: Mapping[str, nn.Module]) -> None:
        super().__init__(ours, {})
        self.is_cut, self.is_in_layer, self._differing = False, False, set[str]()

    def call(self, path: str, is_layer: bool, forward: Callable[[], Any], given: list[Any]) -> Any:
        number = self.calls[path]
        self.calls[path] += 1
        self.is_in_layer = is_layer or path not in self._ours
        result = self._match(path, is_layer, number, self._compute(path, is_layer, forward, given))
        self.is_in_layer = False
        # Each result has a gradient, whatever is frozen today. A `detach()` of anything else changes nothing.
        return pytree.tree_map_only(Tensor, _with_gradient, result)

    def _match(self, path: str, is_layer: bool, number: int, result: Any) -> Any:
        """The graph's result in place of the original's, if they are the same."""
        if self.is_cut or number >= len(self.recorded[path]):
            return result
        recorded = self.recorded[path][number]
        form = pytree.tree_map(lambda x: x if x is None else _number_of(x, recorded, is_layer), result)
        if -1 in pytree.tree_leaves(form):
            if is_layer and [getattr(x, "shape", None) for x in recorded] == [result.shape]:
                self._differing.add(path)
            return result
        self._forms.setdefault(path, []).append(form)
        return pytree.tree_map_only(int, recorded.__getitem__, form)

    def single_paths(self) -> list[str]:
        """The paths of our modules, but for those that stand for several tied ones."""
        counts = Counter(self._ours.values())
        return [path for path, module in self._ours.items() if path and counts[module] == 1]

    def agrees(self, fields: Mapping[str, Any], results: Mapping[str, Any]) -> bool:
        """Whether the original has given the graph's results, and each layer that both call alike its own."""
        shared = [name for name, x in results.items() if isinstance(x, Tensor) and name in fields]
        if any(self.calls[path] == len(self.recorded[path]) for path in self._differing):
            return False
        return bool(shared) and all(_agree(fields[name], results[name]) for name in shared)

    def outermost(self) -> _Forms:
        """The forms of the largest modules that the graph stands for in all their calls."""
        whole = {p: forms for p, forms in self._forms.items() if len(forms) == self.calls[p] == len(self.recorded[p])}
        return {path: forms for path, forms in whole.items() if not any(is_under(path, other) for other in whole)}


def _with_gradient(x: Tensor) -> Tensor:
    return x + x.new_zeros((), requires_grad=True) if x.is_floating_point() and not x.requires_grad else x


def _number_of(value: Any, recorded: list[Any], is_layer: bool) -> int:
    """Which of a graph's results the original's value is, or -1. A layer's is even if the value is unknown."""
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return -1
    alike = {id(x): number for number, x in enumerate(recorded) if isinstance(x, Tensor) and x.shape == value.shape}
    is_unknown = is_layer and len(recorded) == 1 and value.isnan().any()
    found = [number for number in alike.values() if is_unknown or _agree(value, recorded[number])]
    return found[0] if len(found) == 1 else -1


class _Detaches(TorchFunctionMode):
    def __init__(self, run: _Comparison) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.detach and arguments[0].requires_grad and not self._run.is_in_layer:
            self._run.is_cut = True
        return function(*arguments, **(keywords or {}))


@contextmanager
def without_effects(graph: OnnxModule) -> Iterator[None]:
    """A context in which a graph runs in eval mode and at its own precision, and draws no numbers from the CPU."""
    training = [module for module in graph.modules() if module.training]
    for module in training:
        module.training = False
    try:
        precision = torch.autocast(graph.device.type, enabled=False)
        with torch.inference_mode(False), torch.no_grad(), precision, torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module in training:
            module.training = True


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether two results differ only by rounding. Both may mark an entry as invalid with a huge number."""
    limit = max(1e-3, 8 * torch.finfo(second.dtype).eps)
    first, second = (x.float().where(~(x.abs() > 1e30), 0) for x in (first, second))
    return first.shape == second.shape and bool((first - second).norm() <= limit * second.norm())


def _are_finite(results: Mapping[str, Any]) -> bool:
    return all(x.isfinite().all() for x in results.values() if isinstance(x, Tensor))
