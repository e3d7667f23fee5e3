"""The original model: the class in transformers that a folder was exported from, built without its weights.

It answers what a graph cannot, such as what the layers are called. `dry_runs` asks it how it computes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any, get_args

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.utils import ModelOutput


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


def is_stock(module: nn.Module) -> bool:
    """Whether the module is one of torch's own."""
    return type(module).__module__.startswith("torch.")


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
