"""Opens what earlier releases stored: `state_dict`s whose keys have since changed, and pickled modules.

This file lets pickle find classes and functions under the paths that they had. It is imported with the package, so it
imports nothing of ours until a pickle asks.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_WRAPPER = "onnx_mps.compat.pretrained:PickledWrapper"
_TASKS = ("SequenceClassification", "TokenClassification", "MaskedLM", "MultipleChoice", "CTC", "QuestionAnswering")
# By each module that is gone, where its contents are now: by name, or in a list of modules that have them all.
_MOVED: dict[str, dict[str, str] | list[str]] = {
    # Format 1
    "onnx_mps.layers": {
        "BoundForward": "onnx_mps.compat.format1.transplant:BoundForward",
        "Scope": "onnx_mps.nn.containers:Group",
        "ScopeList": "onnx_mps.nn.containers:GroupList",
        # These are only ever handed to `BoundForward`, which does not use them.
        **{
            f"{layer}_forward": "builtins:None"
            for layer in "linear conv conv_transpose embedding batch_norm layer_norm group_norm prelu".split()  # noqa: SIM905
        },
    },
    "onnx_mps.module": {"empty_module": "onnx_mps.compat.format1.modules:Unopened"},
    "onnx_mps.pickling": {"Step": "onnx_mps.nn.pickling:ResultOf"},
    "onnx_mps.runtime": ["onnx_mps.ops.runtime", "onnx_mps.ops.control_flow"],
    # Format 2
    "onnx_mps.integrations.transformers.decoders": dict.fromkeys(
        ["OnnxEncoder", "OnnxModelForCausalLM", "OnnxModelForSeq2SeqLM"], _WRAPPER
    ),
    "onnx_mps.integrations.transformers.encoders": dict.fromkeys(
        ["OnnxModel", *(f"OnnxModelFor{task}" for task in _TASKS)], _WRAPPER
    ),
    "onnx_mps.integrations.transformers.whisper": {"OnnxWhisperForConditionalGeneration": _WRAPPER},
    "onnx_mps.nn.storage": {},
    "onnx_mps.nn.storage.format1": {},
    "onnx_mps.nn.storage.format1.transplant": ["onnx_mps.compat.format1.transplant"],
    "onnx_mps.nn.storage.tables": {"Step": "onnx_mps.nn.pickling:ResultOf"},
    # Formats 3 and 4
    "onnx_mps.nn.layers.restored": ["onnx_mps.nn.layers.batch_norms.layer", "onnx_mps.nn.layers.batch_norms.loading"],
}


class _MovedModules:
    """An import hook for the modules in `_MOVED`. Python asks it only about modules that it has not found."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make its default, empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find_moved, _MOVED[module.__name__])


def _find_moved(places: dict[str, str] | list[str], name: str) -> Any:
    if isinstance(places, dict) and name in places:
        return resolve_name(places[name])
    for module in map(resolve_name, places if isinstance(places, list) else ()):
        if name in vars(module):
            return vars(module)[name]
    raise AttributeError(name)


# Format 1 had a module of this package's name.
__getattr__ = partial(_find_moved, {"OnnxMapping": "onnx_mps.integrations.onnx2torch:OnnxMapping"})

sys.meta_path.append(_MovedModules())
