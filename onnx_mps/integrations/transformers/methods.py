"""Methods that take and return what the original's do, and leave the work to the model's runner."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions, BaseModelOutputWithPooling
from transformers.utils import ModelOutput

from onnx_mps.integrations.transformers.embeddings import adapt_embeddings
from onnx_mps.integrations.transformers.original import output_class


def make_forward(original: Callable[..., Any], inputs: tuple[str, ...]) -> Callable[..., Any]:
    """A `forward` with the original's signature and the graphs' further inputs, since `Trainer` drops other columns."""
    signature, parameter = inspect.signature(original), inspect.Parameter
    positional = [each for each in signature.parameters.values() if each.kind is parameter.POSITIONAL_OR_KEYWORD]
    names, kind = [each.name for each in positional[1:]], output_class(original)

    def forward(self: Any, *arguments: Any, **given: Any) -> Any:
        if len(arguments) > len(names) or not given.keys().isdisjoint(names[: len(arguments)]):
            raise TypeError(f"forward() takes {', '.join(names)}, and each of them once.")
        given.update(zip(names, arguments))
        return_dict = given.pop("return_dict", None)
        if return_dict is None and not self._onnx_shell.path:  # the model's own code reads its parts' results by name
            return_dict = self.config.return_dict
        adapt_embeddings(self, given)
        results = self._onnx_runner(self, _present(given))
        if isinstance(results, ModelOutput):
            return results.to_tuple() if return_dict is False else results
        usual = BaseModelOutputWithPastAndCrossAttentions if self._onnx_shell.path else self._onnx_runner.output_class
        return _as_output(kind or usual, results, return_dict)

    further = [name for name in dict.fromkeys(inputs) if name not in (*names, "self", "kwargs")]
    keywords = [parameter(name, parameter.KEYWORD_ONLY, default=None) for name in further]
    # From a `**kwargs`, `Trainer` concludes that the loss takes `num_items_in_batch`.
    rest = [each for each in signature.parameters.values() if each.kind is parameter.VAR_KEYWORD]
    forward.__signature__ = signature.replace(parameters=[*positional, *keywords, *rest])  # type: ignore[attr-defined]
    forward.__doc__ = original.__doc__
    return forward


def make_features(medium: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """A `get_image_features` or its like, which runs the medium's own graph if there is one."""
    names = list(inspect.signature(original).parameters)[1:]

    @wraps(original)
    def features(self: Any, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(names, arguments)) | options
        return_dict = given.pop("return_dict", None)
        if (results := self._onnx_runner.features(self, medium, _present(given))) is None:
            return original(self, *arguments, **options)
        return _as_output(BaseModelOutputWithPooling, results, return_dict)

    return features


def _present(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def _as_output(kind: type[ModelOutput], results: Mapping[str, Any], return_dict: bool | None) -> Any:
    """transformers' output class, which also carries any results that it has no field for."""
    fields = kind.__dataclass_fields__  # type: ignore[attr-defined]
    if "past_key_values" in fields and "cache" not in fields:  # as older releases of transformers call it
        results = {"past_key_values" if name == "cache" else name: value for name, value in results.items()}
    output = kind(**{name: results.get(name) for name in fields})
    for name, value in results.items():
        if name not in fields and value is not None:
            output[name] = value
    return output.to_tuple() if return_dict is False else output
