"""A denoiser or an autoencoder: the original's own class, with graphs in place of its methods."""

from __future__ import annotations

import dataclasses
import inspect
import os
import posixpath
from collections.abc import Callable, Mapping
from functools import cache, wraps
from pathlib import Path
from typing import Any, NoReturn, cast, get_args

import torch
from diffusers import ModelMixin
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.utils import BaseOutput, scale_lora_layers, unscale_lora_layers
from torch import Tensor

from onnx_mps.api import load
from onnx_mps.errors import InputError, OnnxMpsError, UnsupportedError
from onnx_mps.importer.files import open_model
from onnx_mps.integrations.diffusers.calling import GraphCall
from onnx_mps.integrations.diffusers.layouts import HALVES, PLAIN
from onnx_mps.integrations.diffusers.timesteps import declare_timestep, open_timestep
from onnx_mps.integrations.folder_writer import FolderWriter, writing_folder
from onnx_mps.integrations.transformers.base import Shell, shell_class
from onnx_mps.integrations.transformers.configs import CONFIG, Json
from onnx_mps.integrations.transformers.matching import match_graphs
from onnx_mps.integrations.transformers.mounting import Mounting
from onnx_mps.nn.module import OnnxModule

# These change what the original's own code computes, and that code is not run.
_UNAVAILABLE = ("enable_cache", "enable_freeu", "enable_tiling", "set_attn_processor")


class OnnxComponent(Shell, ModelMixin):
    """A model of diffusers that computes with ONNX graphs. Its layers are theirs, under the original's names."""

    config: Any
    _onnx_calls: dict[str, GraphCall]  # by method
    _onnx_config: Json  # as the folder had it
    _onnx_timestep_shape: tuple[int, ...] | None  # as the file declared it, if `open_timestep` has changed that

    @property
    def onnx_modules(self) -> dict[str, OnnxModule]:
        """What `load` gives for each graph, by the method that it stands for: `forward`, `encode` or `decode`."""
        return {method: call.module for method, call in self._onnx_calls.items()}

    @property
    def device(self) -> torch.device:
        return next(iter(self._onnx_calls.values())).module.device

    @property
    def dtype(self) -> torch.dtype:
        return next((weight.dtype for weight in self.parameters() if weight.is_floating_point()), torch.float32)

    def _onnx_watched(self) -> OnnxComponent:
        return self

    def _onnx_run(self, method: str, arguments: dict[str, Any]) -> Tensor:
        if method not in self._onnx_calls:
            raise OnnxMpsError(f"The folder has no graph for `{method}` of its {type(self).__name__}.")
        call, scale = self._onnx_calls[method], 1.0
        arguments.pop("generator", None)  # pipelines offer one to every decoder, and a graph draws nothing from it
        for name in [name for name, value in arguments.items() if name.endswith("attention_kwargs") and value]:
            arguments[name] = dict(arguments[name])
            scale = arguments[name].pop("scale", scale)
        if getattr(self, "use_slicing", False):
            return torch.cat([call(arguments | {call.main: x}) for x in arguments[call.main].split(1)])
        if scale == 1:
            return call(arguments)
        scale_lora_layers(self, scale)
        try:
            return call(arguments)
        finally:
            unscale_lora_layers(self, scale)

    def enable_gradient_checkpointing(self, gradient_checkpointing_func: Callable[..., Any] | None = None) -> None:
        """Have the repeated blocks run again in backward, in place of keeping their activations."""
        if gradient_checkpointing_func is not None:
            raise InputError("Checkpointing takes no function of your own.")
        for module in self.onnx_modules.values():
            module.gradient_checkpointing_enable()

    def disable_gradient_checkpointing(self) -> None:
        for module in self.onnx_modules.values():
            module.gradient_checkpointing_disable()

    @property
    def is_gradient_checkpointing(self) -> bool:
        return any(module.is_gradient_checkpointing for module in self.onnx_modules.values())

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        safe_serialization: bool = True,
    ) -> None:
        """Write the component's own folder, with any adapter merged into its graphs."""
        names = {method: posixpath.join(HALVES.get(method, ""), PLAIN) for method in self._onnx_calls}
        if is_main_process:
            with writing_folder(save_directory, names.values()) as writer:
                self.onnx_write(writer, names)

    def onnx_write(self, writer: FolderWriter, names: Mapping[str, str]) -> None:
        """Write each method's graph under its name, with the configuration beside it."""
        changes = {key: self.config[key] for key in self._onnx_config if key in self.config and key[:1] != "_"}
        for method, call in self._onnx_calls.items():
            writer.write_graph(names[method], call.module, call.example())
            if self._onnx_timestep_shape is not None:
                declare_timestep(writer.path(names[method]), self._onnx_timestep_shape)
            writer.write_json(posixpath.join(posixpath.dirname(names[method]), CONFIG), self._onnx_config | changes)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return empty_component, self._onnx_class[:1], self.__getstate__()


def build_component(
    original: Any, config: Json, paths: Mapping[str, Path], options: Mapping[str, Any]
) -> OnnxComponent:
    """Build the original without its weights, and mount the graphs' modules in it. `paths` go by method."""
    files: dict[str, Any] = {method: open_model(path) for method, path in paths.items()}
    timestep_shape = open_timestep(files["forward"]) if "forward" in files else None
    modules = {method: load(file, **options) for method, file in files.items()}
    for method, module in modules.items():
        if len(module.onnx_outputs) != 1 or not hasattr(original, method):
            outputs = ", ".join(map(repr, module.output_names))
            raise UnsupportedError([f"a graph with the outputs {outputs} is no `{method}` of {original.__name__}"])
    with torch.device("meta"):
        component = original(**original.extract_init_dict(config)[0])
    homes = dict.fromkeys(modules, "")
    mounting = Mounting(component, modules, homes, match_graphs(component, modules, homes))
    for path, (shell, state) in mounting.shells.items():
        vars(shell)["_onnx_shell"] = state
        shell.__class__ = shell_class(cast(Any, type(shell)), ()) if path else component_class(original)
    calls = {method: GraphCall(module, getattr(original, method)) for method, module in modules.items()}
    vars(component).update(_onnx_calls=calls, _onnx_config=config, _onnx_timestep_shape=timestep_shape)
    return component.eval()


@cache
def component_class(original: Any) -> type[OnnxComponent]:
    """A subclass of `original` under the same name, which pipelines and adapter files go by."""
    members = {"__module__": original.__module__, "_onnx_class": (original, ())}
    members |= {name: _refusal(name) for name in _UNAVAILABLE if hasattr(original, name)}
    if methods := [name for name in HALVES if hasattr(original, name)]:
        members["forward"] = original.forward  # which calls those two
    members |= {name: _graph_method(name, getattr(original, name)) for name in methods or ["forward"]}
    return type(original.__name__, (OnnxComponent, original), members)


def empty_component(original: type) -> OnnxComponent:
    """A component for pickle to fill. Pickles name this function, so it must keep its path."""
    return object.__new__(component_class(original))


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(self: OnnxComponent, *arguments: Any, **options: Any) -> NoReturn:
        raise OnnxMpsError(f"{name} is not available, because the file decides what this model computes.")

    return refuse


def _graph_method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """A method that takes and returns what the original does."""
    signature = inspect.signature(original)
    returned = (signature.return_annotation, *get_args(signature.return_annotation))
    # Some are not annotated. Like a decoder, they all give a `sample`.
    kind = next((each for each in returned if isinstance(each, type) and issubclass(each, BaseOutput)), DecoderOutput)
    field = dataclasses.fields(cast(Any, kind))[0].name

    @wraps(original)
    def method(self: OnnxComponent, *arguments: Any, **options: Any) -> Any:
        bound = list(signature.bind(self, *arguments, **options).arguments.items())[1:]
        given = {key: value for key, value in bound if value is not signature.parameters[key].default}
        return_dict = given.pop("return_dict", True)
        result: Any = self._onnx_run(name, given)
        if field == "latent_dist":
            is_drawn = result.shape[1] == self.config.get("latent_channels")
            result = _DrawnLatents(result) if is_drawn else DiagonalGaussianDistribution(result)
        return kind(result) if return_dict else (result,)

    return method


class _DrawnLatents:
    """The result of an older encoder's graph, which draws the sample by itself."""

    def __init__(self, latents: Tensor) -> None:
        self._latents = latents

    def sample(self, generator: torch.Generator | None = None) -> Tensor:
        return self._latents

    def mode(self) -> NoReturn:
        raise OnnxMpsError(
            "This encoder's file gives a sample, and not the distribution. Export it with optimum again."
        )
