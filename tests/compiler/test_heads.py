"""The loss runs in chunks also where a head lies inside a block, or its result is capped, scaled or shifted."""

from functools import cache, partial

import peft
import pytest
import torch
import transformers

from onnx_mps.errors import OnnxMpsError
from onnx_mps.nn.chunked_loss import LazyTensor
from tests.support import tuning
from tests.support.compiling import assert_close
from tests.support.devices import COUNTS

VOCABULARY = 8000
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


def build(family, task, layers, **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES, num_hidden_layers=layers, **settings)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, attn_implementation="eager")
    model.get_output_embeddings().weight.data.normal_(0, 0.5)  # so that a cap matters
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def write(model, folder):
    inputs = {name: tuning.texts(2, 9)[name] for name in ("input_ids", "attention_mask")}
    settings = {"use_cache": False} if model.can_generate() else {}
    tuning.trace(model, lambda **given: model(**given, **settings)[0], inputs, ["logits"], folder / "model.onnx")


decoder = partial(build, task="CausalLM", num_key_value_heads=2, head_dim=8)
MARIAN = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 24, "encoder_ffn_dim": 24}
MODELS = {
    "gemma2": (lambda layers: decoder("gemma2", layers=layers, final_logit_softcapping=2.0), write),
    "granite": (lambda layers: decoder("granite", layers=layers, logits_scaling=3.0), write),
    "bert": (partial(build, "bert", "MaskedLM"), write),
    "roberta": (partial(build, "roberta", "MaskedLM"), write),
    "marian": (
        partial(build, "marian", "Seq2SeqLM", **MARIAN, pad_token_id=0, decoder_start_token_id=0),
        tuning.write_encoder_decoder,
    ),
}
LONG = [pytest.param(name, marks=pytest.mark.slow) for name in ("granite", "roberta", "marian")]


@cache
def job(name):
    make, writer = MODELS[name]
    return tuning.Job(make, 1, writer, None, (), None)


def call(model, rows=2, length=20):
    return model(**{key: x.to(model.device) for key, x in tuning.labelled_texts(rows, length).items()})


def gradient(model, loss, **options):
    last = ("mlp.down_proj.weight", "0.output.dense.weight", "decoder.layers.0.fc2.weight")
    weight = next(x for name, x in model.named_parameters() if name.endswith(last))
    return torch.autograd.grad(loss, [weight, model.get_output_embeddings().weight], **options)


@pytest.mark.parametrize("name", ["gemma2", "bert", *LONG])
def test_the_loss_the_logits_and_their_gradients_are_the_originals(name):
    def step(model):
        outputs = call(model)
        first = gradient(model, outputs.loss + outputs.logits[:, :5].sin().mean(), create_graph=True)
        second = gradient(model, first[0].square().sum(), retain_graph=True)
        return outputs.loss, outputs.logits[0], first, second, gradient(model, outputs.loss + outputs.logits[0, 0, 0])

    original, ours = job(name).pair()
    assert isinstance(call(ours).logits, LazyTensor)
    assert_close(step(ours), step(original))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_a_step_never_holds_all_the_logits(name, accelerator):
    original, ours = job(name).pair()
    ours.to(accelerator)
    if COUNTS:
        COUNTS.clear()
    found = gradient(ours, call(ours, 64, 64).loss)
    assert not COUNTS or COUNTS.peak_memory < 64 * 64 * VOCABULARY * 4
    assert_close(found, gradient(original, call(original, 64, 64).loss))


@pytest.mark.parametrize("dtype", [torch.bfloat16, None], ids=["autocast", "half"])
def test_capped_logits_have_the_type_that_they_have_without_labels(dtype):
    model, given = job("gemma2").pair()[1].to(torch.float32 if dtype else torch.bfloat16), tuning.labelled_texts(2, 20)
    with torch.autocast("cpu", dtype, enabled=bool(dtype)):
        outputs, plain = model(**given), model(given["input_ids"], given["attention_mask"])
    assert_close(outputs.logits, plain.logits, 2**-7)


@pytest.mark.slow
def test_a_head_in_modules_to_save_is_the_copy_or_the_original_as_peft_says(accelerator):
    def losses(model):
        config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head", "mlp"])
        model = peft.get_peft_model(model, config)
        for name, weight in model.named_parameters():
            weight.data.mul_(2 if "modules_to_save" in name else 1)
        found = [call(model)]
        with model.disable_adapter():
            found.append(call(model))
        with model.base_model.lm_head.register_forward_hook(lambda module, inputs, result: result / 2):
            return [*found, call(model)]

    original, ours = job("granite").pair()
    found = losses(ours.to(accelerator))
    assert isinstance(found[0].logits, LazyTensor)
    assert_close([each.loss for each in found], [each.loss for each in losses(original)])


def test_a_block_around_the_head_is_called_once_it_has_a_hook():
    def step(model):
        call(model)
        model.cls.predictions.register_forward_hook(lambda module, inputs, result: result * 2)
        return call(model).loss

    original, ours = job("bert").pair()
    assert_close(step(ours), step(original))


@pytest.mark.slow
def test_logits_are_refused_after_their_bias_has_changed():
    model = job("marian").pair()[1]
    logits = call(model).logits
    model.final_logits_bias.add_(1)
    with pytest.raises(OnnxMpsError, match="Read `logits` before"):
        logits.sum()
