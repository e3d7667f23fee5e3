"""A decoder's compiled training step and its prompt agree with the original's, and with the plain path's."""

from functools import cache, partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support import genai, tuning
from tests.support.compiling import assert_close, plainly
from tests.support.devices import COUNTS

# bfloat16 keeps 8 bits and float16 11. Through two layers and back, some tens of roundings add up.
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 2**-4, torch.float16: 2**-7}
WRITERS = {"float": tuning.write_decoder, "4 bits": genai.write_genai_folder}


def build(layers):
    settings = {"vocab_size": 8000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": layers}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings, tie_word_embeddings=True))


@cache
def job(kind):
    return tuning.Job(build, 2, WRITERS[kind], tuning.labelled_texts, (), tuning.decoder_loss)


def adapted(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings))
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        if weight.requires_grad:
            weight.data.normal_(0, 0.05, generator=generator)
    return model.train()


def batch(device, rows=2, length=21):
    return {key: x.to(device) for key, x in tuning.labelled_texts(rows, length).items()}


def gradients(model, loss):
    trained = [weight for _, weight in sorted(model.named_parameters()) if weight.requires_grad]
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained)])


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("settings", "dtype", "autocast"),
    [
        ({"lora_dropout": 0.3}, torch.float32, None),
        (
            {"target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 2}, "use_rslora": True},
            torch.float32,
            None,
        ),
        pytest.param({}, torch.float32, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param({"lora_dropout": 0.3}, torch.bfloat16, None, marks=pytest.mark.slow),
        pytest.param({}, torch.float16, None, marks=pytest.mark.slow),
        pytest.param({"use_dora": True}, torch.float32, None, marks=pytest.mark.slow),
        pytest.param({"use_dora": True, "lora_dropout": 0.3}, torch.float32, None, marks=pytest.mark.slow),
        pytest.param({"use_dora": True}, torch.float32, torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_lora_as_peft_makes_it(kind, settings, dtype, autocast, accelerator):
    model = adapted(job(kind).pair()[1].to(dtype), **settings).to(accelerator)

    def step():
        torch.manual_seed(0)
        with torch.autocast(accelerator, autocast, enabled=autocast is not None):
            loss = model(**batch(accelerator), use_cache=False).loss
        return loss, gradients(model, loss)

    found = step()
    with plainly():
        assert_close(found, step(), LIMITS[autocast or dtype])


@pytest.mark.parametrize(("kind", "prepare"), [("float", torch.nn.Module.train), ("4 bits", adapted)])
@pytest.mark.long
def test_the_loss_in_chunks_and_the_logits_that_are_read_later(kind, prepare, accelerator):
    original, ours = map(prepare, job(kind).pair())

    def step(model, device):
        given = batch(device, 3, 200)
        outputs = model.to(device)(**given, use_cache=False)
        logits = outputs.logits[given["attention_mask"].bool()]
        return outputs.loss, logits, gradients(model, outputs.loss * 3 + logits[:, :5].sin().mean())

    assert_close(step(ours, accelerator), step(original, "cpu"))


@pytest.mark.long
def test_the_backward_pass_of_a_long_text_skips_the_keys_that_are_hidden(accelerator):
    original, ours = map(adapted, job("4 bits").pair(1))

    def step(model, device):
        return gradients(model, model.to(device)(**batch(device, 2, 1100), use_cache=False).loss)

    if COUNTS:
        COUNTS.clear()
    assert_close(step(ours, accelerator), step(original, "cpu"))
    # Five products of tokens by tokens, each of 2 texts and 4 heads of size 16.
    assert not COUNTS or COUNTS.flops["bmm"] + COUNTS.flops["baddbmm_"] < 0.7 * 5 * 2 * (2 * 4 * 16) * 1100**2


def test_logits_are_those_of_the_call_after_the_optimizers_step(accelerator):
    original, ours = job("float").pair()
    outputs = ours.to(accelerator)(**batch(accelerator, 2, 50))
    outputs.loss.backward()
    torch.optim.SGD(ours.parameters(), 1.0).step()
    assert_close(outputs.logits[0], original(**batch("cpu", 2, 50)).logits[0])


@pytest.mark.long
def test_a_step_never_holds_all_the_logits(counts):
    model, given = adapted(job("4 bits").pair()[1]).to("mps"), batch("mps", 8, 256)
    model(**given, use_cache=False).loss.backward()
    counts.clear()
    model(**given, use_cache=False).loss.backward()
    assert counts.peak_memory < 8 * 256 * 8000 * 4


@pytest.mark.long
def test_nor_does_a_step_of_an_encoder_decoder(accelerator):
    def build(layers):
        sizes = {"vocab_size": 8000, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": layers}
        config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)

    def step(model, device):
        loss = model.to(device)(**{key: x.to(device) for key, x in tuning.translations(32, 128).items()}).loss
        return loss, gradients(model, loss)

    original, ours = map(adapted, tuning.Job(build, 1, tuning.write_encoder_decoder, None, (), None).pair())
    if COUNTS:
        COUNTS.clear()
    assert_close(step(ours, accelerator), step(original, "cpu"))
    assert not COUNTS or COUNTS.peak_memory < 32 * 64 * 8000 * 4


def edited(logits, labels):
    rows = logits.view(-1, 8000)
    logits.mul_(2)
    return F.cross_entropy(rows, labels.flatten())


OWN_LOSSES = {
    "summed": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum"),
    "smoothed": lambda logits, labels: F.cross_entropy(logits.view(-1, 8000), labels.flatten(), label_smoothing=0.5),
    "shifted": lambda logits, labels: F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    "transposed": lambda logits, labels: F.cross_entropy(logits.mT, labels),
    "edited": edited,
}


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_loss_function_of_the_users_runs_as_it_is_written(name):
    def step(model):
        model.loss_function = lambda logits, labels, **_: OWN_LOSSES[name](logits, labels)
        loss = model(**batch("cpu", 2, 40), use_cache=False).loss
        return loss, gradients(model, loss)

    assert_close(*map(step, job("float").pair()))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2], ids=["whole", "padded"])
@pytest.mark.parametrize("kind", WRITERS)
def test_the_first_tokens_after_a_long_prompt(kind, rows, accelerator):
    original, ours = job(kind).pair(trainable=False)

    def scores(model, device):
        given = {key: x.flip(1) for key, x in batch(device, rows, 1030).items() if key != "labels"}
        generate = partial(model.to(device).generate, output_logits=True, return_dict_in_generate=True)
        return generate(**given, max_new_tokens=2, min_new_tokens=2, do_sample=False, pad_token_id=0).logits

    assert_close(scores(ours, accelerator), scores(original, "cpu"))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.long
def test_a_cache_holds_no_memory_but_its_own(kind, accelerator):
    model = job(kind).pair(trainable=False)[1].to(accelerator)
    with torch.no_grad():
        cache = model(input_ids=batch(accelerator)["input_ids"], use_cache=True).cache
    assert all(x.untyped_storage().nbytes() == x.nbytes for layer in cache for x in layer[:2])


@pytest.mark.long
def test_a_frozen_float_smollm2_takes_at_most_330_launches_for_a_token(counts):
    def launches(layers):
        model = job("float").pair(layers, trainable=False)[1].to("mps")
        with torch.no_grad():
            cache = model(input_ids=batch("mps", 1)["input_ids"], use_cache=True).cache
            token = torch.ones(1, 1, dtype=torch.long, device="mps")
            for _ in range(2):
                counts.clear()
                model(input_ids=token, cache=cache)
        return counts.launches.total()

    two, three = launches(2), launches(3)
    assert two + 28 * (three - two) <= 330  # it has 30 layers
