"""What all models from `from_pretrained` share: a transformers model around a loaded module."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.configs import Json
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.saving import Origin, save_folder
from onnx_mps.nn.checkpointing import repeated_blocks, set_checkpointing
from onnx_mps.nn.module import OnnxModule

_INPUT_EMBEDDINGS = ("word_embeddings", "embed_tokens", "wte", "shared", "embed_in", "tok_embeddings", "embed")
_OUTPUT_EMBEDDINGS = ("lm_head", "proj_out", "embed_out", "output_projection", "vocab_projector", "decoder")
_ON_REQUEST = ("attentions", "hidden_states")
# Arguments of transformers' own that say nothing about the result.
_BOOKKEEPING = ("num_items_in_batch", "use_cache", "cache_position", "is_causal")


class OnnxPreTrainedModel(PreTrainedModel):
    """A transformers model that computes with `onnx_module`, whose top-level layers are also its own attributes."""

    config_class = PreTrainedConfig
    supports_gradient_checkpointing = True
    origin: Origin  # set by `from_pretrained`

    def __init__(self, config: PreTrainedConfig, module: OnnxModule, feeder: Feeder) -> None:
        super().__init__(config)
        self.onnx_module, self.feeder = module, feeder
        self._input_embeddings = _find_layer(module, _INPUT_EMBEDDINGS)
        self._output_embeddings = _find_layer(module, _OUTPUT_EMBEDDINGS)
        if "input_ids" not in feeder.inputs:
            self.main_input_name = next(iter(feeder.inputs))
        self.post_init()

    def init_weights(self) -> None:
        """The file's weights stay as they are."""

    def __getattr__(self, name: str) -> Any:
        return self.onnx_module._modules[name] if self._is_layer(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_layer(name) and isinstance(value, nn.Module):
            setattr(self.onnx_module, name, value)
        else:
            super().__setattr__(name, value)

    def _is_layer(self, name: str) -> bool:
        children = self.__dict__.get("_modules", {})
        return name not in children and "onnx_module" in children and name in children["onnx_module"]._modules

    @property
    def device(self) -> torch.device:
        return self.onnx_module.device

    @property
    def dtype(self) -> torch.dtype:
        return next((weight.dtype for weight in self.parameters() if weight.is_floating_point()), torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin. An embedding that the encoder shares with the decoder stays shared."""
        places: dict[int, list[tuple[nn.Module, str]]] = {}
        for module in self.modules():
            for name, parameter in module.named_parameters(recurse=False):
                places.setdefault(id(parameter), []).append((module, name))
        super()._apply(fn, recurse)
        for first, *others in places.values():
            for module, name in others:
                setattr(module, name, getattr(*first))
        return self

    def get_input_embeddings(self) -> nn.Module:
        if self._input_embeddings is None:
            raise NotImplementedError("No layer of this file is known to be its token embedding.")
        return self.onnx_module.get_submodule(self._input_embeddings)

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.get_input_embeddings()
        self.onnx_module.set_submodule(str(self._input_embeddings), value)

    def get_output_embeddings(self) -> Any:
        return None if self._output_embeddings is None else self.onnx_module.get_submodule(self._output_embeddings)

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.onnx_module.set_submodule(str(self._output_embeddings), new_embeddings)

    def resize_token_embeddings(self, *arguments: Any, **options: Any) -> Any:
        """As in transformers, which would tie the output layer again by names that a file does not have."""
        weight, output = self.get_input_embeddings().weight, self.get_output_embeddings()
        was_tied = output is not None and output.weight is weight
        embeddings = super().resize_token_embeddings(*arguments, **options)
        if was_tied:
            output, rows = self.get_output_embeddings(), len(embeddings.weight)
            output.weight, output.out_features = embeddings.weight, rows
            if output.bias is not None:
                output.bias.data = nn.functional.pad(output.bias.data, (0, rows - len(output.bias)))
        return embeddings

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: Json | None = None, every_n_layers: int = 1, offload: bool = False
    ) -> None:
        """Have the repeated blocks run again in backward. Checkpoints are never reentrant."""
        if offload or set(activation_checkpointing_kwargs or ()) - {"use_reentrant"}:
            raise InputError("Checkpointing takes no option but every_n_layers and use_reentrant.")
        if not (blocks := repeated_blocks(self)):
            raise InputError("There is nothing to checkpoint: the model is frozen, or its file has no repeated blocks.")
        self.activation_checkpointing_disable()
        set_checkpointing(blocks[::every_n_layers], True)

    def activation_checkpointing_disable(self) -> None:
        set_checkpointing(list(self.modules()), False)

    @property
    def is_activation_checkpointing(self) -> bool:
        return any(module.is_gradient_checkpointing for module in self.modules() if isinstance(module, OnnxModule))

    def enable_input_require_grads(self) -> None:
        """Only reentrant checkpoints need the hook that transformers adds, and a hooked model cannot be saved."""

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        safe_serialization: bool = True,
        max_shard_size: int | str | None = None,
        **checkpoint: Any,
    ) -> None:
        """Write a folder in the layout that the model came from, replacing files of the same names.

        `Trainer` passes `state_dict`, which also writes the `model.safetensors` that it resumes from.
        `safe_serialization` and `max_shard_size` mean nothing for ONNX files.
        """
        if unknown := checkpoint.keys() - {"state_dict"}:
            raise InputError(f"save_pretrained has no option {unknown.pop()!r}.")
        if is_main_process:
            state = (checkpoint["state_dict"] or self.state_dict()) if checkpoint else None
            save_folder(self, save_directory, state)

    def onnx_graphs(self) -> dict[str, tuple[nn.Module, Any]]:
        """The module for each ONNX file of the folder, by the file's name, with example inputs for `save_onnx`."""
        layout = self.origin.layout
        parts = {layout.model: self} | ({layout.encoder: self.encoder} if layout.encoder else {})
        return {name: (part.onnx_module, part.feeder.example(part.device)) for name, part in parts.items()}

    def _run(self, given: Mapping[str, Any], *arguments: Any, **options: Any) -> dict[str, Any]:
        """`Feeder.run`, with outputs like `attentions.0` and `attentions.1` gathered in a tuple."""
        given = {name: value for name, value in given.items() if name not in _BOOKKEEPING}
        unwanted = tuple(kind for kind in _ON_REQUEST if not given.pop(f"output_{kind}", None))
        for kind in _ON_REQUEST:
            if kind not in unwanted and not any(kind in name for name in self.feeder.results):
                raise InputError(f"output_{kind} is not available, because the file has no such outputs.")
        if given.get("inputs_embeds") is not None and "inputs_embeds" not in self.feeder.inputs:
            results = self._run_on_embeddings(given, *arguments, **options)
        else:
            results = self.feeder.run(self.onnx_module, given, *arguments, **options)
        gathered: dict[str, Any] = {}
        for name, result in results.items():
            if numbered := re.fullmatch(r"(\w+)\.\d+", name):
                gathered[numbered[1]] = (*gathered.get(numbered[1], ()), result)
            else:
                gathered[name] = result
        return {name: y for name, y in gathered.items() if not (isinstance(y, tuple) and name.endswith(unwanted))}

    def _run_on_embeddings(self, given: dict[str, Any], *arguments: Any, **options: Any) -> dict[str, Tensor]:
        """A graph that only takes ids is fed row numbers, and its embedding layer looks those up in the caller's."""
        embeddings = given.pop("inputs_embeds")
        if given.get("input_ids") is not None:
            raise InputError("Pass either input_ids or inputs_embeds, not both.")
        if self._input_embeddings is None:
            raise InputError("inputs_embeds is not available, because the file's token embedding is not a layer.")
        # Some graphs look for padding among the ids, so the numbers start behind its id.
        first = (getattr(self.config, "pad_token_id", None) or 0) + 1
        rows = torch.arange(first, first + embeddings.shape[:-1].numel(), device=embeddings.device)
        given["input_ids"] = rows.view(embeddings.shape[:-1])
        looked_up: list[Tensor] = []

        def hold_ids(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            looked_up.append(embeddings.flatten(0, -2).to(inputs[0].device)[inputs[0] - first])
            return torch.zeros_like(inputs[0])

        layer = self.get_input_embeddings()
        with layer.register_forward_pre_hook(hold_ids), layer.register_forward_hook(lambda *_: looked_up[-1]):
            results = self.feeder.run(self.onnx_module, given, *arguments, **options)
        if not looked_up:
            raise InputError("inputs_embeds is not available in a model loaded with trainable=False.")
        return results


def as_output(kind: type[ModelOutput], results: Mapping[str, Any], return_dict: bool | None) -> Any:
    """transformers' output class, which also carries any results that it has no field for."""
    fields = kind.__dataclass_fields__  # type: ignore[attr-defined]
    output = kind(**{name: value for name, value in results.items() if name in fields})
    for name, value in results.items():
        if name not in fields and value is not None:
            output[name] = value
    return output.to_tuple() if return_dict is False else output


def _find_layer(module: nn.Module, names: tuple[str, ...]) -> str | None:
    """The path of the first layer with one of transformers' names for it."""
    layers = {path.rpartition(".")[2]: path for path, layer in module.named_modules() if hasattr(layer, "weight")}
    return next((layers[name] for name in names if name in layers), None)
