"""Tells which class the original was.

The graph has the last word, because a file may be exported for another task than its configuration names.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers import original
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.text import printable

# The outputs of a model without a head.
_STATES = (
    "last_hidden_state",
    "pooler_output",
    "token_embeddings",
    "sentence_embedding",
    "hidden_states",
    "attentions",
)
_GENERATING = ("SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "MULTIMODAL_LM")


def build_for_graphs(config: PreTrainedConfig, feeders: Mapping[str, Feeder], is_decoder: bool) -> Any:
    """Build the class that the graphs were exported from, or the stand-in for one that transformers lacks."""
    declared, unknown = original.declared_class(config), original.UnknownModel
    if is_decoder:
        unknown = original.UnknownModelForSeq2SeqLM if "encoder" in feeders else original.UnknownModelForCausalLM
        tasks = _GENERATING if len(feeders) > 1 else ()
        kind = original.class_for_task(config, tasks if "encoder" in feeders else (*tasks, "CAUSAL_LM"))
        # An encoder-decoder's class cannot stand for its decoder alone.
        fits = declared and declared.can_generate() and (kind is None or tasks or "ForCausalLM" in declared.__name__)
        kind = declared if fits else kind
    else:
        kind = _one_pass_class(config, feeders["model"], declared)
    # Its code may need a package that is not installed, or settings that the folder does not have.
    with suppress(Exception):
        model = original.build_original(kind or unknown, config)
        if "encoder" not in feeders or model.get_encoder() is not model:
            return model
    return original.build_original(unknown, config)


def build_classifier(config: PreTrainedConfig, feeder: Feeder) -> Any:
    """Build the architecture's classifier for what a graph without a head reads."""
    medium = "SEQUENCE" if "input_ids" in feeder.inputs else "IMAGE" if "pixel_values" in feeder.inputs else "AUDIO"
    if config.is_encoder_decoder or (kind := original.class_for_task(config, [f"{medium}_CLASSIFICATION"])) is None:
        raise InputError(f"transformers has no classifier for a {printable(config.model_type)} graph without a head.")
    config.architectures = [kind.__name__]
    return original.build_original(kind, config)


def has_decoder(config: PreTrainedConfig, feeders: Mapping[str, Feeder]) -> bool:
    """Whether the main graph gives the logits of each next token."""
    feeder = feeders["model"]
    if "logits" not in feeder.results or len(shape := feeder.outputs["logits"].shape or (None,) * 3) != 3:
        return False
    name = (config.architectures or [""])[0]
    if feeder.cache or "embedding" in feeders or name.endswith(("ForCausalLM", "LMHeadModel")):
        return True
    gives_words = "input_ids" in feeder.inputs and shape[-1] == getattr(config, "vocab_size", None)
    return gives_words and not name.endswith("ForMaskedLM") and not original.class_for_task(config, ["MASKED_LM"])


def ends_in_words(config: PreTrainedConfig, feeders: Mapping[str, Feeder]) -> bool:
    """Whether the graph ends in a language model's head, causal or masked."""
    if has_decoder(config, feeders):
        return True
    kind = _one_pass_class(config, feeders["model"], original.declared_class(config))
    return kind is not None and kind.__name__.endswith("ForMaskedLM")


def _one_pass_class(
    config: PreTrainedConfig, feeder: Feeder, declared: type[PreTrainedModel] | None
) -> type[PreTrainedModel] | None:
    results = [name.partition(".")[0] for name in feeder.results]
    if set(results) <= set(_STATES):
        is_text_encoder = config.is_encoder_decoder and "decoder_input_ids" not in feeder.inputs
        if is_text_encoder:
            return original.class_for_task(config, ["TEXT_ENCODING"])
        base = original.class_for_task(config, [""])
        return declared if declared and declared.__name__.endswith("Model") and not declared.can_generate() else base
    kind = declared and original.output_class(declared.forward)
    fields = getattr(kind, "__dataclass_fields__", results)
    # A checkpoint from pretraining is the start of every other task, and its configuration may not have followed.
    is_pretraining = (
        declared is None or declared.can_generate() or declared.__name__.endswith(("ForMaskedLM", "ForPreTraining"))
    )
    if results[0] in fields and (not is_pretraining or _is_own_head(declared, feeder)):
        return declared
    return original.class_for_task(config, _likely_tasks(config, feeder)) or (
        declared if results[0] in fields else None
    )


def _is_own_head(declared: type[PreTrainedModel] | None, feeder: Feeder) -> bool:
    """Whether the graph ends in a head that only pretraining has: BERT's two, or ELECTRA's score for each token."""
    if declared is None or not declared.__name__.endswith("ForPreTraining"):
        return False
    shape = feeder.outputs["logits"].shape or () if "logits" in feeder.results else None
    return shape is None or (len(shape) == 2 and not isinstance(shape[1], int))


def _likely_tasks(config: PreTrainedConfig, feeder: Feeder) -> tuple[str, ...]:
    if "start_logits" in feeder.results:
        return ("QUESTION_ANSWERING",)
    if "pred_boxes" in feeder.results:
        return ("OBJECT_DETECTION",)
    if "logits" not in feeder.results:
        return ("",)
    shape, ids = feeder.outputs["logits"].shape or (), feeder.inputs.get("input_ids")
    if ids is None:
        by_rank = {2: ("IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"), 4: ("SEMANTIC_SEGMENTATION",)}
        return by_rank.get(len(shape), ())
    if len(shape) == 2:
        return ("MULTIPLE_CHOICE",) if len(ids.shape or ()) == 3 else ("SEQUENCE_CLASSIFICATION",)
    gives_words = not shape or not isinstance(shape[-1], int) or shape[-1] == getattr(config, "vocab_size", None)
    return ("MASKED_LM",) if gives_words else ("TOKEN_CLASSIFICATION",)
