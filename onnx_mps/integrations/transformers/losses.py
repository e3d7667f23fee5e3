"""The original's own loss, for the results of a graph.

A loss is some lines at the end of the original's `forward`. To run only those, each of its layers returns a `Pending`,
which has no value and only remembers how it was made. A run without labels shows which of these the output's fields
are. In a run with labels, each of them is swapped for the graph's result as it is made, and the code goes on with that.
A loss that needs more than the graph's results is left to `training_pass`.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, partial, partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.original import UnknownModel, build_original, calls_loss_function
from onnx_mps.integrations.transformers.training_pass import LackingError, TrainingPass, may_detach

# For the current run: the graph's results, by the expression that the original computes each with.
_RESULTS: ContextVar[Mapping[str, Tensor]] = ContextVar("results")
_SERIALS = itertools.count()


class _NeedsValueError(Exception):
    """The original's code branches on a value that the graph does not give."""


class Pending:
    """A value of the original that is not computed. Whatever is done with it gives another."""

    dtype = torch.float32  # that of the results which reach a loss

    def __init__(self, expression: str) -> None:
        self._expression, self._serial = expression, next(_SERIALS)

    def __repr__(self) -> str:
        return self._expression

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _step(name, self)

    def __iter__(self) -> Iterator[Any]:
        """Unpack into as many pending values as the statement `a, b = pending` has targets.

        Nothing else says how many. A loop gets a first, a middle and a last one, so that a sum over all but the
        layer that gave the results is pending too.
        """
        frame = sys._getframe(1)
        instruction, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        count = count if dis.opname[instruction] == "UNPACK_SEQUENCE" else 3
        return iter([self[index] for index in range(count)])  # type: ignore[index]

    def __bool__(self, *_: Any, **__: Any) -> NoReturn:
        raise _NeedsValueError

    __len__ = __index__ = __array__ = __bool__

    def keys(self) -> tuple[()]:
        """No keys, so that `Output(**pending)` works. Its further fields are of no interest."""
        return ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return _step(function.__name__, *arguments, **(keywords or {}))

    def _operate(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return _step(name, self, *arguments, **keywords)


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER = ("call", "getitem", "setitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHER):
    setattr(Pending, f"__{_name}__", partialmethod(Pending._operate, _name))


def _step(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """The result of an operation on pending values: the graph's, if it has that one."""
    expression = f"{name}:{hash(_describe((arguments, tuple(keywords.values()))))}"
    return _RESULTS.get().get(expression, Pending(expression))


def _describe(value: Any) -> Any:
    """What tells an operand from others in every run. Tensors differ from run to run, so they all count as alike."""
    if isinstance(value, slice):
        return _describe((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    return repr(value) if isinstance(value, Pending | int | str) else None


def _call_layer(path: str, /, *arguments: Any, **keywords: Any) -> Any:
    """The pending result of a layer.

    Only its main input counts, since a backbone's keywords depend on whether there are labels.
    """
    first = next(iter(arguments), None)
    result = _step(path, first if isinstance(first, Pending) else None)
    if isinstance(result, Pending):  # Qwen2-Audio's backbone hands these on to the loss
        vars(result).update({name: keywords[name] for name in ("attention_mask", "labels") if name in keywords})
    return result


class OriginalLoss:
    """Computes what the `forward` of a class of transformers does after its results."""

    def __init__(self, kind: type[PreTrainedModel], config: PreTrainedConfig) -> None:
        self._original = original = build_original(kind, config)
        self._switches = _auxiliary_switches(config)
        self._needs_more, self._may_detach = bool(self._switches), may_detach(original)
        # A criterion that is a module may have tables, such as the classes' weights, which the original can fill.
        self._criteria = [
            child for child in original.children() if type(child).__name__.endswith("Loss") and not _has_weights(child)
        ]
        for path, module in original.named_modules():
            if module in self._criteria:
                original._init_weights(module.to_empty(device="cpu"))
                continue
            if path and _has_weights(module):
                module.forward = partial(_call_layer, path)
            vars(module).update({name: Pending(f"{path}.{name}") for name in _stored_names(module)})
        self._expressions: dict[frozenset[str], list[tuple[str, str]]] = {}

    def __call__(
        self, model: Any, results: Mapping[str, Any], inputs: Mapping[str, Any], labels: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The fields that `labels` add to the output, such as `loss`. `inputs` are the call's other arguments."""
        if fields := self.with_results(model, inputs, labels):
            return fields
        original, device = self._original, model.device
        self._follow(model)
        if original.loss_type == "ForCTC":  # torch has no CTC loss for mps
            results, inputs, labels = (_moved(each, "cpu") for each in (results, inputs, labels))
        else:
            labels = _moved(labels, device)
        expressions = self._expressions_of(results, inputs)
        failure = None
        # A result from which weights make another is of no use, and hides that one. CLIP's embeddings are such.
        for first in range(len(expressions)):
            known = {key: _widened(results[name]) for name, key in expressions[first:]}
            try:
                fields = self._run(known, {**inputs, **labels})
            except Exception as error:  # the labels are wrong, or the code checks the type of a pending value
                fields, failure = {}, error
            # A head that takes the labels itself, as XLM's does, returns its loss where its logits were.
            if isinstance(loss := fields.get("loss"), Tensor) and all(loss is not x for x in known.values()):
                del expressions[:first]
                return {name: x for name, x in fields.items() if name.startswith("loss")} | {"loss": loss.to(device)}
        if (usual := self._usual_loss(results, labels, device)) is not None:
            return usual
        if isinstance(original, UnknownModel) or original.can_generate():
            raise failure or self._refusal(labels, "")
        return self._from_training_pass(model, inputs, labels, failure)

    def with_results(self, model: Any, inputs: Mapping[str, Any], labels: Mapping[str, Any]) -> dict[str, Any]:
        """The results and the loss, if that is known to need more of the graph than its results. Else nothing."""
        if self._switches != _auxiliary_switches(config := self._original.config):  # they decide which heads it has
            self.__dict__ = vars(OriginalLoss(type(self._original), config))
        if not (self._needs_more or self._may_detach) or self._original.can_generate():
            return {}
        needs_gradients = torch.is_grad_enabled() and not model.onnx_module._onnx_is_flat
        if self._needs_more or (needs_gradients and self._training_pass.detaches(model, _moved(inputs, model.device))):
            return self._from_training_pass(model, inputs, labels)
        return {}

    @cached_property
    def _training_pass(self) -> TrainingPass:
        return TrainingPass(type(self._original), self._original.config)

    def _from_training_pass(
        self, model: Any, inputs: Mapping[str, Any], labels: Mapping[str, Any], failure: Exception | None = None
    ) -> dict[str, Any]:
        try:
            fields = self._training_pass(model, _moved(inputs, model.device), _moved(labels, model.device))
        except LackingError as error:
            if failure and not error.paths:
                raise failure from None
            raise self._refusal(labels, f"{self._why_not(model, error.paths)} ") from error.__cause__
        self._needs_more = True
        return fields

    def _refusal(self, labels: Mapping[str, Any], cause: str) -> InputError:
        return InputError(
            f"No loss is known for {type(self._original).__name__} that needs only the weights and results of this "
            f"file. {cause}You can leave out {' and '.join(labels)}, and compute a loss from the outputs."
        )

    def _why_not(self, model: Any, lacking: list[str]) -> str:
        if lacking:
            more = f" and {len(lacking) - 1} more layers" if len(lacking) > 1 else ""
            cause = f"The export has dropped the original's {lacking[0]}{more}."
        elif model.onnx_module._onnx_is_flat:
            cause = "It needs inner results, which a model loaded with trainable=False does not have."
        else:
            cause = "The original's code for training gives other results with these layers than the file does."
        # A setting such as `num_denoising` is named after the layer that it adds.
        settings = {
            name: type(value)()
            for name, value in vars(self._original.config).items()
            if name.startswith(("num_", "use_")) and value and any(f".{name[4:]}" in f".{path}" for path in lacking)
            if not name.endswith(("layers", "labels"))
        } or dict.fromkeys(self._switches, False)
        changes = " and ".join(f"model.config.{name} = {value}" for name, value in settings.items())
        return f"{cause} To train without the terms that need this, set {changes}." if settings else cause

    def _expressions_of(self, results: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[tuple[str, str]]:
        """The names of the results with their expressions, in the order in which the original computes them."""
        if (key := frozenset(inputs)) not in self._expressions:
            try:
                fields = self._run({}, inputs)
            except Exception:  # the code before the results checks values, in whatever way
                fields = {}
            names = [
                name for name, x in fields.items() if isinstance(x, Pending) and isinstance(results.get(name), Tensor)
            ]
            names.sort(key=lambda name: fields[name]._serial)
            self._expressions[key] = [(name, repr(fields[name])) for name in names]
        return self._expressions[key]

    def _usual_loss(self, results: Mapping[str, Any], labels: Mapping[str, Any], device: Any) -> dict[str, Any] | None:
        """transformers' loss for the task, where the original's code cannot be followed and the task has only one."""
        config, name = self._original.config, type(self._original).__name__
        name = (config.architectures or [""])[0] if isinstance(self._original, UnknownModel) else name
        task = name if name in LOSS_MAPPING else next((task for task in LOSS_MAPPING if name.endswith(task)), "")
        if config.is_encoder_decoder and self._original.can_generate():
            task = "ForMaskedLM"  # the labels are not shifted
        has_more_terms = getattr(config, "two_stage", False)
        if has_more_terms or not task.endswith(("Classification", "MaskedLM", "Answering", "ForObjectDetection")):
            return None
        given = {name: _widened(result) for name, result in results.items()} | {"config": config, "device": device}
        if "logits" in given:
            given |= {"pooled_logits": given["logits"], "vocab_size": given["logits"].shape[-1]}
        if not calls_loss_function(type(self._original)):  # its own code takes a plain mean
            labels = {name: value for name, value in labels.items() if name != "num_items_in_batch"}
        function: Any = LOSS_MAPPING[task]
        loss = function(**given, **labels)
        return {"loss": loss} if isinstance(loss, Tensor) else {"loss": loss[0], "loss_dict": loss[1]}

    def _follow(self, model: Any) -> None:
        """Take on what may have changed since the model was loaded."""
        original = self._original
        original.training, original.num_labels = model.training, model.config.num_labels
        # transformers reads the device off the first parameter.
        marker = nn.Parameter(torch.empty(0, device=model.device), requires_grad=False)
        original._parameters = {"_device": marker} | {n: x for n, x in original._parameters.items() if n != "_device"}
        for criterion in self._criteria:
            criterion.to(model.device)
        if "_loss_function" in vars(model):
            original.loss_function = model.loss_function

    def _run(self, known: Mapping[str, Tensor], given: Mapping[str, Any]) -> dict[str, Any]:
        token = _RESULTS.set(known)
        try:
            return dict(vars(self._original.forward(**given, return_dict=True)))
        except _NeedsValueError:
            return {}
        finally:
            _RESULTS.reset(token)


def _auxiliary_switches(config: PreTrainedConfig) -> list[str]:
    """The settings that are on, of those that add terms for the results of inner layers to the loss."""
    return [name for name in ("auxiliary_loss", "use_auxiliary_loss", "use_auxiliary_head") if getattr(config, name, 0)]


def _stored_names(module: nn.Module) -> list[str]:
    return [name for name, tensor in (module._parameters | module._buffers).items() if tensor is not None]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _widened(result: Any) -> Any:
    is_float = isinstance(result, Tensor) and result.is_floating_point()
    return result.to(torch.promote_types(result.dtype, torch.float32)).contiguous() if is_float else result


def _moved(value: Any, device: torch.device | str) -> Any:
    """The value on a device. It may be nested, as a detector's labels are a list of dictionaries of tensors."""
    if isinstance(value, Mapping):
        return {name: _moved(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    return value.to(device) if isinstance(value, Tensor) else value
