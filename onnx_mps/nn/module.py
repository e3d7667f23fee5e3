"""The module that `load` returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from onnx import TensorProto
from torch import nn

from onnx_mps.compiler.source import define
from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.ir.arrays import to_numpy
from onnx_mps.lowering.program import ANCHORS, Program
from onnx_mps.nn import display
from onnx_mps.nn.block import Block, Traits, class_for
from onnx_mps.nn.calling import Port, bind_inputs
from onnx_mps.nn.checkpointing import repeated_blocks, set_checkpointing
from onnx_mps.nn.defaults import with_defaults
from onnx_mps.nn.layers.batch_norms.layer import is_in_first_batches, run_first_batches
from onnx_mps.nn.on_mps import reading_results, running
from onnx_mps.nn.sizes import run_at_any_size
from onnx_mps.nn.ties import untie_where_different
from onnx_mps.sizes.rules import SizeRules
from onnx_mps.text import attribute_name, unique

if TYPE_CHECKING:
    from onnx_mps.nn.kept import KeptGraph

_NOT_FOR_PARAMETERS = ("self", "extra_inputs", "named_inputs", "print")


class OnnxModule(Block):
    """An ONNX model as a PyTorch module. Call it with its inputs in the graph's order, or by their ONNX names."""

    _onnx_is_traceable = False  # a model in a block's place still checks its inputs
    onnx_inputs: tuple[Port, ...]
    onnx_outputs: tuple[Port, ...]

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.onnx_inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.onnx_outputs]

    @property
    def device(self) -> torch.device:
        return self._buffers[ANCHORS[TensorProto.FLOAT]].device  # type: ignore[union-attr]

    @property
    def onnx_source(self) -> KeptGraph:
        return self._onnx_kept

    @property
    def onnx_sizes(self) -> SizeRules:
        return self._onnx_kept.lowered.sizes

    @property
    def _version(self) -> int:  # type: ignore[override]
        """The format of the module's keys, which torch writes into a `state_dict`'s metadata."""
        return max(self._onnx_kept.options.format, 2)  # a module with the layers of format 1 has the names of format 2

    def _onnx_install(self, program: Program, edited: bool = False) -> None:
        super()._onnx_install(program, edited)
        self.onnx_inputs, self.onnx_outputs = self._onnx_kept.lowered.inputs, self._onnx_kept.lowered.outputs
        # Every model has a class of its own.
        type(self).forward = _make_forward(self.input_names)  # type: ignore[method-assign]
        if "self" in self.input_names:
            type(self).__call__ = _call_with_input_named_self  # type: ignore[method-assign]

    def _onnx_run(self, given: Sequence[Any], extra: Sequence[Any], named: Mapping[str, Any]) -> Any:
        defaults = self._onnx_kept.lowered.defaults
        if named and defaults and (fed := {name: named[name] for name in named if name in defaults}):
            twin = with_defaults(self, {name: value for name, value in fed.items() if value is not None})
            return twin._onnx_run(given, extra, {name: named[name] for name in named if name not in fed})
        inputs = bind_inputs(self.onnx_inputs, given, extra, named, self._onnx_code.unread_inputs)
        with running(self._onnx_kept, self.device):
            if self.training and not torch.compiler.is_compiling() and is_in_first_batches(self):
                return run_first_batches(self, inputs, lambda: run_at_any_size(self, Block.forward, inputs))
            return run_at_any_size(self, Block.forward, inputs)

    def run_numpy(self, feeds: Mapping[str, Any]) -> list[Any]:
        """Run the model without gradients on inputs by name, and give its outputs as a list of NumPy arrays."""
        with torch.no_grad():
            results = self(**feeds)
        results = [results] if len(self.onnx_outputs) == 1 else results
        with reading_results(self.device):
            return [to_numpy(result, port.onnx_type) for result, port in zip(results, self.onnx_outputs)]

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None) -> None:
        """Have the repeated blocks run again in backward, in place of keeping their activations.

        The argument is what transformers' Trainer passes. Checkpoints are never reentrant, which works wherever
        reentrant ones do.
        """
        if unknown := set(gradient_checkpointing_kwargs or ()) - {"use_reentrant"}:
            raise OnnxMpsError(f"Gradient checkpointing has no option {min(unknown)!r}.")
        if not (blocks := repeated_blocks(self)):
            cause = "It was loaded with trainable=False" if self._onnx_is_flat else "Its file names no repeated blocks"
            raise OnnxMpsError(f"This model has nothing to checkpoint. {cause}.")
        set_checkpointing(blocks, True)

    def gradient_checkpointing_disable(self) -> None:
        set_checkpointing(list(self.modules()), False)

    @property
    def is_gradient_checkpointing(self) -> bool:
        return any(vars(module).get("_onnx_checkpointed") for module in self.modules())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """Upgrade an old `state_dict`, and end the ties that it breaks.

        torch calls this before it loads any child, with a dictionary that we may edit.
        """
        from onnx_mps.compat.states import upgrade_state  # it builds on this package

        upgrade_state(self, state, prefix, metadata.get("version"))
        untie_where_different(self, self._onnx_kept, state, prefix)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _onnx_empty_maker(self) -> Callable[[tuple[Any, ...]], Block]:
        return empty_module

    def _get_name(self) -> str:
        return "OnnxModule"

    def __repr__(self) -> str:
        return display.as_text(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return display.as_html(self)


def empty_module(traits: tuple[Any, ...]) -> OnnxModule:
    return cast(OnnxModule, class_for(OnnxModule, Traits(*traits))())


def _parameter_names(names: Sequence[str]) -> list[str]:
    """The names of `forward`'s parameters: each input's own where Python allows it, or else a near and unique one."""
    parameters: list[str] = []
    for name in names:
        near = attribute_name(name if name[:1].isalpha() else f"input_{name}")
        taken = {*_NOT_FOR_PARAMETERS, *parameters, *names} - (
            {name} if name not in (*_NOT_FOR_PARAMETERS, *parameters) else set()
        )
        parameters.append(unique(near, taken.__contains__))
    return parameters


def _make_forward(names: Sequence[str]) -> Callable[..., Any]:
    """A `forward` method with a parameter for each input.

    Trainers and torch.export need a real signature, and torch.compile caches on the code object.
    """
    parameters = _parameter_names(names)
    source = (
        f"def forward(self, {''.join(f'{name}=None, ' for name in parameters)}*extra_inputs, **named_inputs):\n"
        f"    return self._onnx_run([{', '.join(parameters)}], extra_inputs, named_inputs)\n"
    )
    return define(source, "forward", {"__name__": __name__})


def _call_with_input_named_self(module: OnnxModule, /, *inputs: Any, **named: Any) -> Any:
    parameter = _parameter_names(module.input_names)[module.input_names.index("self")]
    return nn.Module.__call__(
        module, *inputs, **{parameter if name == "self" else name: x for name, x in named.items()}
    )


def unwrap(model: nn.Module) -> OnnxModule:
    """The module inside a model from `from_pretrained`, or peft's, DDP's or torch.compile's wrapper."""
    inside = (getattr(inner, "onnx_module", inner) for inner in model.modules())
    found = next((inner for inner in inside if isinstance(inner, OnnxModule)), None)
    if found is None:
        raise InputError(f"Expected an ONNX model or a module from onnx_mps.load, not a {type(model).__name__}.")
    return found
