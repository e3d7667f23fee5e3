"""The classes of what `from_pretrained` returns: the original's own, with a `forward` that runs graphs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.integrations.transformers import forms, states
from onnx_mps.integrations.transformers.configs import Json
from onnx_mps.integrations.transformers.embeddings import generating
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.generating import DecoderRunner
from onnx_mps.integrations.transformers.methods import make_features, make_forward
from onnx_mps.integrations.transformers.mounting import Mounting, ShellState
from onnx_mps.integrations.transformers.new_head import count_labels
from onnx_mps.integrations.transformers.one_pass import Runner
from onnx_mps.integrations.transformers.references import offer_references
from onnx_mps.integrations.transformers.saving import Origin, save_folder
from onnx_mps.nn.checkpointing import repeated_blocks, set_checkpointing
from onnx_mps.nn.containers import Group
from onnx_mps.nn.module import OnnxModule
from onnx_mps.ops.contrib.decoding_step import owning_caches


def _hook_method(name: str) -> Any:
    def register(shell: Shell, hook: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if (watched := shell._onnx_watched()) is shell:
            return getattr(nn.Module, name)(shell, hook, *arguments, **options)
        return getattr(watched, name)(partial(_call_hook, hook, shell), *arguments, **options)

    return register


def _call_hook(hook: Callable[..., Any], shell: Shell, block: nn.Module, *values: Any) -> Any:
    """Call a hook with the module that it was registered on, although the block behind that has run."""
    return hook(shell, *values)


class Shell(nn.Module):
    """A module of the original whose children are those of loaded graphs. See `mounting`."""

    _onnx_shell = ShellState("")  # a slice of a list is of its class too, and has no links
    _onnx_class: tuple[type[nn.Module], tuple[str, ...]]  # what `shell_class` made the class from

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._onnx_block()(*arguments, **options)

    def _onnx_block(self) -> nn.Module:
        """The graph's module that computes what the original's did."""
        if not self._onnx_shell.hidden:
            raise OnnxMpsError(f"The file has no call of {self._onnx_shell.path!r}. Use one of the modules inside it.")
        return self._onnx_shell.hidden[-1]

    def _onnx_watched(self) -> nn.Module:
        """The module that a hook must be put on, to run when the model does."""
        return self if isinstance(self, nn.ModuleList) else self._onnx_block()

    register_forward_hook = _hook_method("register_forward_hook")
    register_forward_pre_hook = _hook_method("register_forward_pre_hook")
    register_full_backward_hook = _hook_method("register_full_backward_hook")
    register_full_backward_pre_hook = _hook_method("register_full_backward_pre_hook")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module) and name in self._onnx_shell.absent:
            raise OnnxMpsError(f"The file has no module {name!r}, so it would not call one in its place.")
        super().__setattr__(name, value)

    def _onnx_contents(self) -> Iterator[nn.Module]:
        """The modules that really hold what is under this one. Later ones may lie inside earlier ones."""
        yield from (*self._onnx_shell.hidden, self._onnx_shell.spare)
        for child in self.children():
            yield from child._onnx_contents() if isinstance(child, Shell) else [child]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the tensors of all graphs at once, so that what they share stays shared."""
        together, seen = Group(), set[nn.Module]()
        for module in self._onnx_contents():
            if module not in seen:
                together._modules[str(len(together._modules))] = module
                seen.update(module.modules())
        together._apply(fn, recurse)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the mode in one walk, since shells and graphs share their layers and `Trainer` calls this each step."""
        waiting: list[Any] = [self]
        seen = {None}
        while waiting:
            if (module := waiting.pop()) in seen:
                continue
            seen.add(module)
            if isinstance(module, Shell):
                waiting += module._onnx_shell.hidden
            elif type(module).train is not nn.Module.train or "train" in vars(module):
                module.train(mode)
                continue
            if module.training != mode:
                module.training = mode
            waiting += module._modules.values()
        return self

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        state = super().state_dict(*arguments, **options)
        forms.as_original(state, options.get("prefix", ""), self)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        forms.as_loaded(state, prefix, self)
        super()._load_from_state_dict(state, prefix, *rest)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return empty_shell, self._onnx_class, self.__getstate__()


class OnnxPreTrainedModel(Shell, PreTrainedModel):
    """A model of transformers, or a backbone or tower in one, that computes with ONNX graphs."""

    origin: Origin  # only the whole model has it
    _onnx_runner: Runner
    _onnx_shown: dict[str, list[tuple[str, str]]]  # see `Mounting`; only the whole model has it

    @property
    def feeder(self) -> Feeder:
        """The `Feeder` that calls the main graph under this module."""
        return self._onnx_runner.feeder_under(self._onnx_shell)

    @property
    def onnx_module(self) -> OnnxModule:
        """The module that `load` gives for the main graph: of an encoder-decoder, the decoder."""
        return self.feeder.module

    def onnx_graphs(self) -> dict[str, tuple[nn.Module, Any]]:
        """The module for each ONNX file of the folder, by the file's name, with example inputs for `save_onnx`."""
        graphs = {}
        for part, feeder in self._onnx_runner.feeders.items():
            module = self._onnx_runner.to_save(self, part)
            example = feeder.example(with_past=module is not feeder.module)
            by_name = dict(zip(feeder.inputs, example)) if example and module is not feeder.module else None
            graphs[getattr(self.origin.layout, part)] = module, by_name or example
        return graphs

    def _onnx_watched(self) -> nn.Module:
        state = self._onnx_shell
        is_called = not state.path or self._onnx_runner.calls(state.path)
        return self if is_called else self._onnx_block()

    def __getattr__(self, name: str) -> Any:
        if name == "encoder" and name not in self._modules and self.config.is_encoder_decoder:
            return self.base_model._modules.get(name) or super().__getattr__(name)
        if name == "hf_device_map":  # which every `Trainer` asks for as it is made
            offer_references()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("classifier", "score") and isinstance(value, nn.Module):
            count_labels(self, value)

    @property
    def device(self) -> torch.device:
        return self.onnx_module.device

    @property
    def dtype(self) -> torch.dtype:
        return next((weight.dtype for weight in self.parameters() if weight.is_floating_point()), torch.float32)

    # Weights

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not self._onnx_shell.path:
            states.prepare(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def init_weights(self) -> None:
        """Do nothing, so that the file's weights stay as they are."""

    def tie_weights(self, *arguments: Any, **options: Any) -> None:
        """Tie the output layer again, if it shared its weight with an embedding that has been replaced since."""
        if vars(self).pop("_onnx_was_tied", False):
            output = self.get_output_embeddings()
            output.weight = self.get_input_embeddings().weight
            output.out_features = len(output.weight)

    def get_input_embeddings(self) -> nn.Module:
        try:
            return super().get_input_embeddings()
        except (AttributeError, NotImplementedError):
            return self.onnx_module.get_submodule(self.feeder.embedding_path())

    def set_input_embeddings(self, value: nn.Module) -> None:
        old = self.get_input_embeddings()
        if getattr(self.get_output_embeddings(), "weight", None) is getattr(old, "weight", False):
            self._onnx_was_tied = True
        for feeder in self._onnx_runner.feeders.values():
            for path, layer in list(feeder.module.named_modules()):
                # The encoder's graph has a layer of its own for a table that it shares with the decoder.
                if layer is old or (isinstance(layer, nn.Embedding) and layer.weight is old.weight):
                    feeder.module.set_submodule(path, value)

    def get_output_embeddings(self) -> Any:
        try:
            return super().get_output_embeddings()
        except AttributeError:
            return None

    def resize_token_embeddings(self, *arguments: Any, **options: Any) -> Any:
        """Resize the embedding as transformers does, and the biases of the logits with it."""
        embeddings = PreTrainedModel.resize_token_embeddings(self, *arguments, **options)
        output, rows = self.get_output_embeddings(), len(embeddings.weight)
        for bias in (getattr(output, "bias", None), getattr(self, "final_logits_bias", None)):
            if bias is not None:
                bias.data = nn.functional.pad(bias.data, (0, rows - bias.shape[-1]))
        return embeddings

    # Checkpointing

    def _onnx_modules(self) -> nn.ModuleList:
        feeders = self._onnx_runner.feeders
        return nn.ModuleList(feeders[part].module for part in self._onnx_shell.parts)

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: Json | None = None, every_n_layers: int = 1, offload: bool = False
    ) -> None:
        """Have the repeated blocks run again in backward. Checkpoints are never reentrant."""
        if offload or set(activation_checkpointing_kwargs or ()) - {"use_reentrant"}:
            raise InputError("Checkpointing takes no option but every_n_layers and use_reentrant.")
        if not (blocks := [block for module in self._onnx_modules() for block in repeated_blocks(module)]):
            raise InputError("There is nothing to checkpoint: the model is frozen, or its file has no repeated blocks.")
        self.activation_checkpointing_disable()
        set_checkpointing(blocks[::every_n_layers], True)

    def activation_checkpointing_disable(self) -> None:
        set_checkpointing(list(self._onnx_modules().modules()), False)

    @property
    def is_activation_checkpointing(self) -> bool:
        return any(module.is_gradient_checkpointing for module in self._onnx_modules())

    def enable_input_require_grads(self) -> None:
        """Do nothing. Only reentrant checkpoints need transformers' hook, and a hooked model cannot be saved."""

    # Folders

    @classmethod
    def from_pretrained(cls, *arguments: Any, **options: Any) -> Any:
        """`onnx_mps.from_pretrained`, for code that reopens a model through its class."""
        import onnx_mps

        return onnx_mps.from_pretrained(*arguments, **options)

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        *,
        safe_serialization: bool | None = None,
        max_shard_size: int | str | None = None,
        **checkpoint: Any,
    ) -> None:
        """Write a folder in the layout that the model came from, replacing files of the same names.

        With `safe_serialization` or `state_dict`, which sentence-transformers and `Trainer` pass, the folder also gets
        a `model.safetensors` for the original class. `max_shard_size` means nothing for ONNX files.
        """
        if unknown := checkpoint.keys() - {"state_dict"}:
            raise InputError(f"save_pretrained has no option {unknown.pop()!r}.")
        if self._onnx_shell.path:
            raise InputError(f"{self._onnx_shell.path!r} has no files of its own. Save the whole model.")
        if is_main_process:
            wants_state = bool(checkpoint or safe_serialization)
            state = states.checkpoint_state(self, checkpoint.get("state_dict")) if wants_state else None
            save_folder(self, save_directory, state)


class _Generating(OnnxPreTrainedModel):
    """A model that generates. `generate` itself is the original's."""

    _onnx_runner: DecoderRunner

    # The originals' own versions prepare masks and caches for code that is not run here.
    prepare_inputs_for_generation = GenerationMixin.prepare_inputs_for_generation

    @classmethod
    def can_generate(cls) -> bool:
        return True

    def generate(self, inputs: Any = None, *arguments: Any, **options: Any) -> Any:
        with generating(self, options), owning_caches():
            inputs, options = self._onnx_runner.before_generating(self, inputs, options)
            return super().generate(*([] if inputs is None and not arguments else [inputs]), *arguments, **options)  # type: ignore[misc]

    def _prepare_generation_config(self, *arguments: Any, **options: Any) -> tuple[GenerationConfig, dict[str, Any]]:
        """Turn the cache off for a file that has none, so that it is given the whole text at each step."""
        config, model_arguments = super()._prepare_generation_config(*arguments, **options)  # type: ignore[misc]
        if not self.feeder.cache:
            config.use_cache = False
        return config, model_arguments

    def _prepare_position_ids_for_generation(self, *arguments: Any) -> Tensor | None:
        return super()._prepare_position_ids_for_generation(*arguments) if self.feeder.needs_positions else None  # type: ignore[misc]

    def _supports_mm_encoder_outputs(self) -> bool:
        return False  # images and sounds are in the prompt's embeddings by then


def become_shells(mounting: Mounting, runner: Runner) -> Any:
    """Give each shell its class, and return the whole model."""
    inputs = tuple(name for feeder in runner.feeders.values() for name in feeder.user_inputs if name.isidentifier())
    shell: Any
    for path, (shell, state) in mounting.shells.items():
        vars(shell)["_onnx_shell"] = state
        if isinstance(shell, PreTrainedModel):
            vars(shell)["_onnx_runner"] = runner
        shell.__class__ = shell_class(shell.__class__, () if path else inputs)
    model = mounting.shells[""][0]
    vars(model)["_onnx_shown"] = mounting.shown
    return model


@cache
def shell_class(original: Any, inputs: tuple[str, ...]) -> type[Shell]:
    """A subclass of `original` under the same name, by which `Trainer`, `pipeline` and peft decide what it is."""
    members: dict[str, Any] = {"__module__": original.__module__, "_onnx_class": (original, inputs)}
    if not issubclass(original, PreTrainedModel):
        return type(original.__name__, (Shell, original), members)
    base: type = _Generating if original.can_generate() else OnnxPreTrainedModel
    inputs += ("logits_to_keep",) * original.can_generate()  # `generate` passes it if `forward` names it
    for medium in ("text", "image", "video", "audio"):
        if method := getattr(original, name := f"get_{medium}_features", None):
            members[name] = make_features(medium, method)
    members |= {"config_class": original.config_class, "forward": make_forward(original.forward, inputs)}
    return type(original.__name__, (base, original), members | {"supports_gradient_checkpointing": True})


def empty_shell(original: Any, inputs: tuple[str, ...]) -> Shell:
    """A shell for pickle to fill. Pickles name this function, so it must keep its path."""
    return object.__new__(shell_class(original, inputs))
