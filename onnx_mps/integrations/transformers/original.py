"""The original model: the class in transformers that a folder was exported from, built without its weights.

It answers what a graph cannot: what the layers are called, which inputs are never read, and where results come from.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.utils import ModelOutput

from onnx_mps.torch_internals import pytree, version_of


def build_original(kind: type[PreTrainedModel], config: PreTrainedConfig) -> Any:
    """Build the class on the meta device, which takes no memory."""
    with torch.device("meta"):
        return kind(config).eval()


def declared_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that the configuration names, if transformers has it."""
    kind = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_model = isinstance(kind, type) and issubclass(kind, PreTrainedModel)
    return kind if is_model and isinstance(config, kind.config_class or ()) else None  # type: ignore[union-attr]


def class_for_task(config: PreTrainedConfig, tasks: Iterable[str]) -> type[PreTrainedModel] | None:
    """The architecture's class for the first of the tasks that it has one for. Tasks are named as in `Auto` classes."""
    for task in tasks:
        mapping = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING")
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    return None


def calls_loss_function(kind: type[PreTrainedModel]) -> bool:
    """Whether the class leaves its loss to transformers' function for the task. Others have code of their own."""
    return issubclass(kind, UnknownModel) or "loss_function" in inspect.unwrap(kind.forward).__code__.co_names


def scales_embeddings(original: nn.Module) -> bool:
    """Whether the model multiplies what it looks up for a token by a factor, as Gemma and Marian do."""
    for module in original.modules():
        scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
        has_table = any(isinstance(each, nn.Embedding) for each in (module, *module.children()))
        if has_table and (isinstance(scale, Tensor) or scale not in (None, 1)):  # a meta tensor has no value
            return True
    return False


def output_class(forward: Callable[..., Any]) -> type[ModelOutput] | None:
    """The class of what a `forward` returns, by its annotation."""
    annotation = inspect.signature(forward).return_annotation
    kinds = (kind for kind in (annotation, *get_args(annotation)) if isinstance(kind, type))
    return next((kind for kind in kinds if issubclass(kind, ModelOutput)), None)


# What stands in for an architecture that transformers does not have


class UnknownModel(PreTrainedModel):
    """The original of a model that transformers does not know.

    It has the usual signature and no layers, and its `forward` is never run.
    """

    config_class = PreTrainedConfig

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.post_init()

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        labels: Any = None,
        start_positions: Any = None,
        end_positions: Any = None,
        **kwargs: Any,
    ) -> Any:
        raise NotImplementedError


class UnknownModelForCausalLM(UnknownModel, GenerationMixin):
    def forward(  # type: ignore[override]
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        inputs_embeds: Any = None,
        labels: Any = None,
        use_cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        raise NotImplementedError

    def _get_name(self) -> str:
        """The name of a known decoder, since `Trainer`'s label smoothing shifts the labels only for those."""
        return "LlamaForCausalLM"


class UnknownModelForSeq2SeqLM(UnknownModel, GenerationMixin):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.encoder = UnknownModel(config)

    def forward(  # type: ignore[override]
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        cache: Any = None,
        inputs_embeds: Any = None,
        labels: Any = None,
        use_cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        raise NotImplementedError


# Dry runs: the original's own code on meta tensors, which have shapes and no values


class Place(NamedTuple):
    """The first input or the first result of a module, in one of its calls."""

    path: str
    is_result: bool
    call: int
    is_stock: bool  # the module is one of torch's own


class OutputSource(NamedTuple):
    """A tensor of the original's output: its shape in the dry run, and every place at which that very tensor is."""

    shape: tuple[int, ...]
    places: list[Place]


def find_sources(original: nn.Module, given: Mapping[str, Any]) -> dict[str, OutputSource | list[OutputSource]]:
    """For each field of the module's output that is a tensor or a tuple of them, where it comes from."""
    seen: list[tuple[Tensor, object, Place]] = []
    calls: dict[tuple[str, bool], int] = {}

    def note(path: str, module: nn.Module, *values: Any) -> None:
        """Record a module's input as a pre-hook, or its result as a hook."""
        key = path, len(values) > 1
        calls[key] = calls.get(key, -1) + 1
        if (tensor := first_tensor(values[-1])) is not None:
            seen.append(
                (tensor, version_of(tensor), Place(*key, calls[key], type(module).__module__.startswith("torch.")))
            )

    def source(tensor: Tensor) -> OutputSource:
        places = [place for other, version, place in seen if _are_same(other, tensor) and version == version_of(tensor)]
        return OutputSource(tuple(tensor.shape), places)

    with ExitStack() as stack, torch.inference_mode(False):  # whose tensors would not count their changes
        for path, module in original.named_modules():
            if path:
                stack.enter_context(module.register_forward_pre_hook(partial(note, path)))
                stack.enter_context(module.register_forward_hook(partial(note, path)))
        output = dry_run(original, _on_meta(given))
    return {
        name: source(value) if isinstance(value, Tensor) else [source(tensor) for tensor in value]
        for name, value in output.items()
        if isinstance(value, Tensor) or (isinstance(value, tuple) and all(isinstance(x, Tensor) for x in value))
    }


def _are_same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are one, or views that show the same elements in the same order."""
    layouts = [(x.untyped_storage(), x.shape, x.stride(), x.storage_offset()) for x in (first, second)]
    return layouts[0][0] is layouts[1][0] and layouts[0][1:] == layouts[1][1:]


def first_tensor(values: Any) -> Tensor | None:
    """A module's main input or result, of its arguments or of whatever it returned."""
    while isinstance(values, tuple | list | ModelOutput) and len(values):
        values = values[0]
    return values if isinstance(values, Tensor) else None


def is_ignored(original: nn.Module, name: str, given: Mapping[str, Any]) -> bool:
    """Whether the module never computes with the argument `name`. In doubt it does."""
    on_meta = _on_meta({key: value for key, value in given.items() if key != "attention_mask" or key == name})
    try:
        with _Readers(on_meta[name]) as readers:
            dry_run(original, on_meta)
    except Exception:  # the code needs the values of a tensor
        return False
    return not readers.found


class _Readers(TorchFunctionMode):
    """Notices a function that makes a tensor out of the one that is watched."""

    def __init__(self, watched: Tensor) -> None:
        super().__init__()
        self.watched, self.found = watched, False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        operands = (*arguments, *(keywords or {}).values())
        flat = (x for operand in operands for x in (operand if isinstance(operand, tuple | list) else [operand]))
        self.found |= first_tensor(result) is not None and any(x is self.watched for x in flat)
        return result


class _WithoutValues(TorchFunctionMode):
    """Lets meta tensors meet real ones, and answers no to questions about their values, such as whether they pad.

    Those decide on warnings and shortcuts. What the code makes from nothing stays real, because some classes cache it
    for all their instances, as BEiT does with its index.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.__contains__, Tensor.__bool__) and arguments[0].is_meta:
            return False
        given = arguments, keywords or {}
        if len({x.is_meta for x in pytree.tree_leaves(given) if isinstance(x, Tensor)}) == 2:
            given = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), given)
        return function(*given[0], **given[1])


def _on_meta(given: Mapping[str, Any]) -> dict[str, Any]:
    def blank(x: Tensor) -> Tensor:
        return torch.empty(x.shape, dtype=torch.float32 if x.is_floating_point() else x.dtype, device="meta")

    return {name: blank(x) if isinstance(x, Tensor) else x for name, x in given.items()}


def dry_run(original: nn.Module, given: Mapping[str, Any]) -> Any:
    """Call the original with meta tensors."""
    with torch.no_grad(), _WithoutValues():
        return original(**given, return_dict=True)
