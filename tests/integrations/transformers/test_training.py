"""Losses and gradients against the original's, and `Trainer` and peft on top."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn
from transformers import BatchEncoding, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

import onnx_mps
from tests.support.folders import WIDTH, ids, mask, opened

CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def labelled(name):
    text = {"input_ids": ids(6), "attention_mask": mask(6)}
    words = ids(6).masked_fill(mask(6) == 0, -100)
    return {
        "bert": text,
        "classifier": text | {"labels": torch.tensor([2, 0])},
        "tagger": text | {"labels": words.clamp(max=4)},
        "answers": text | {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([3, 2])},
        "whisper": {"input_features": torch.randn(2, 8, 20, generator=torch.manual_seed(0)), "labels": words},
    }.get(name.removesuffix(" in 4 bits"), text | {"labels": words})


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("name", ["classifier", "tagger", "masked", "answers", "gpt2", "genai", "t5", "whisper"])
def test_loss_and_gradient_are_the_originals(built, name, device):
    folder, original = built(name)
    model = opened(folder).to(device)
    ours, theirs = model(**BatchEncoding(labelled(name)).to(device)), original(**labelled(name))
    assert type(ours) is type(theirs) or name == "gpt2"  # whose class has a field for cross-attention
    torch.testing.assert_close(ours.loss.cpu(), theirs.loss, **CLOSE)
    (gradient,) = torch.autograd.grad(ours.loss, model.get_input_embeddings().weight)
    (expected,) = torch.autograd.grad(theirs.loss, original.get_input_embeddings().weight)
    torch.testing.assert_close(gradient.cpu()[1:], expected[1:], **CLOSE)  # transformers gives padding's row none


def test_an_encoder_has_named_outputs_and_defaults(built, device):
    folder, original = built("bert")
    model = opened(folder).to(device)
    ours, theirs = model(ids(4).to(device)), original(ids(4))
    assert (model.config.hidden_size, model.device.type, model.can_generate()) == (WIDTH, device, False)
    torch.testing.assert_close({name: tensor.cpu() for name, tensor in ours.items()}, dict(theirs), **CLOSE)
    assert isinstance(model(ids(4).to(device), return_dict=False), tuple)
    model.config.return_dict = False
    assert isinstance(model(ids(4).to(device)), tuple) and "last_hidden_state" in model(ids(4), return_dict=True)
    with pytest.raises(onnx_mps.InputError, match="No loss"):
        model(ids(4), labels=ids(4))


@pytest.mark.parametrize("name", ["gpt2", "genai"])
def test_labels_that_include_padding(built, name):
    folder, original = built(name)
    batch = labelled(name) | {"labels": ids(6)}
    ours, theirs = (each(**batch).loss for each in (opened(folder), original))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def test_left_padding_gives_the_originals_logits(built):
    folder, original = built("genai")
    real = mask(6).flip(1)
    ours, theirs = (each(ids(6), real).logits[real == 1] for each in (opened(folder), original))
    torch.testing.assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize("name", ["classifier", "gpt2", "genai"])
def test_embeddings_in_place_of_ids(built, name):
    folder, original = built(name)
    embeddings, real = torch.randn(2, 6, WIDTH), mask(6).flip(1)
    ours, theirs = (
        each(inputs_embeds=embeddings, attention_mask=real).logits[:, -1] for each in (opened(folder), original)
    )
    torch.testing.assert_close(ours, theirs, **CLOSE)


def test_a_new_head_is_used(built):
    model = opened(built("classifier")[0])
    model.classifier = nn.Linear(WIDTH, 7)
    output = model(ids(4), labels=torch.tensor([6, 0]))
    output.loss.backward()
    assert output.logits.shape == (2, 7) and model.classifier.weight.grad.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.long
def test_copies(built, duplicate):
    model = onnx_mps.from_pretrained(built("t5")[0], "decoder_model.onnx")
    twin = duplicate(model)
    assert twin.get_input_embeddings().weight is twin.encoder.get_input_embeddings().weight
    assert twin(**labelled("t5")).loss == model(**labelled("t5")).loss


def trainer_for(model, name, folder, **options):
    batch = labelled(name)
    rows = [{key: value[row] for key, value in batch.items()} | {"text": "unused"} for row in range(2)]
    options = {"max_steps": 4, "learning_rate": 1e-2, "save_strategy": "no", "use_cpu": True} | options
    arguments = TrainingArguments(folder, report_to=[], disable_tqdm=True, **options)
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["classifier", "answers", "gpt2", "t5"])
def test_trainer_trains_and_resumes(built, name, tmp_path):
    folder, _ = built(name)
    trainer = trainer_for(opened(folder), name, tmp_path, save_strategy="steps", save_steps=2)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    assert after < before
    reopened = onnx_mps.from_pretrained(tmp_path / "checkpoint-4")
    assert trainer_for(reopened, name, tmp_path).evaluate()["eval_loss"] == pytest.approx(after, rel=1e-4)
    resumed = trainer_for(opened(folder), name, tmp_path)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(after, rel=1e-4)


@pytest.mark.parametrize("name", ["classifier", "gpt2", "genai", "t5"])
def test_checkpointing_keeps_less_and_changes_no_gradient(built, name):
    model, kept, gradients = opened(built(name)[0]), [], []
    for enabled in (False, True):
        if enabled:
            model.activation_checkpointing_enable()
        assert model.is_activation_checkpointing == enabled
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            loss = model(**labelled(name)).loss
        kept.append(len(saved))
        gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight))
    assert kept[1] < kept[0]
    torch.testing.assert_close(*gradients)


def test_seq2seq_trainer_predicts_by_generating(built, tmp_path):
    folder, original = built("t5")
    batch = labelled("t5")
    rows = [{key: value[row] for key, value in batch.items()} for row in range(2)]
    arguments = Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, generation_max_length=6, use_cpu=True)
    ours, theirs = (
        Seq2SeqTrainer(model, arguments).predict(rows) for model in (opened(folder), copy.deepcopy(original))
    )
    assert ours.predictions.tolist() == theirs.predictions.tolist()
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"], rel=1e-4)


def test_label_smoothing_shifts_a_decoders_labels(built, tmp_path):
    folder, original = built("genai")
    ours, theirs = (
        trainer_for(each, "genai", tmp_path, label_smoothing_factor=0.1).evaluate()["eval_loss"]
        for each in (opened(folder), copy.deepcopy(original))
    )
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.sweep(every=3)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("name", "file_name", "task", "targets"),
    [
        ("gpt2", None, "CAUSAL_LM", None),
        ("genai in 4 bits", None, "CAUSAL_LM", None),
        ("genai in 4 bits", None, "CAUSAL_LM", "all-linear"),
        ("classifier", None, "SEQ_CLS", None),
        ("classifier in 4 bits", "model_q4.onnx", "SEQ_CLS", None),
        ("t5 in 4 bits", "decoder_model_merged_q4.onnx", "SEQ_2_SEQ_LM", None),
        ("t5 in 4 bits", "decoder_model_q4.onnx", "SEQ_2_SEQ_LM", None),
        ("t5", "decoder_model_merged.onnx", "SEQ_2_SEQ_LM", None),
        ("t5", "decoder_model.onnx", "SEQ_2_SEQ_LM", "all-linear"),
    ],
)
@pytest.mark.long
def test_lora_trains_reloads_and_saves(built, name, file_name, task, targets, tmp_path):
    folder, batch = built(name)[0], labelled(name)
    model = opened(folder, file_name)
    before = model(**batch).loss
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type=task, target_modules=targets))
    trainer_for(tuned, name, tmp_path).train()
    after = tuned.eval()(**batch)
    assert after.loss < before
    assert all(weight.any() for key, weight in tuned.named_parameters() if "lora_B" in key)

    tuned.save_pretrained(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "whole")
    reloaded = peft.PeftModel.from_pretrained(opened(folder, file_name), tmp_path / "adapter")
    for other in (reloaded, onnx_mps.from_pretrained(tmp_path / "whole")):
        torch.testing.assert_close(other(**batch).logits, after.logits, **CLOSE)
    if model.can_generate():
        # Steps with a cache run other nodes, which must use the same adapters.
        options = {"input_ids": ids(4), "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        cached, afresh = (tuned.generate(**options, use_cache=flag).logits for flag in (True, False))
        torch.testing.assert_close(cached, afresh, **CLOSE)


@pytest.mark.long
def test_modules_to_save_trains_a_float_copy_of_a_quantised_head(built, tmp_path):
    folder, batch = built("tagger in 4 bits")[0], labelled("tagger")
    model = opened(folder, "model_q4.onnx")
    before, weight = model(**batch).logits, model.classifier.weight.clone()
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="TOKEN_CLS"))
    torch.testing.assert_close(tuned(**batch).logits, before, **CLOSE)
    trainer_for(tuned, "tagger", tmp_path).train()
    assert not torch.equal(model.classifier.modules_to_save.default.weight, weight)
    tuned.eval().save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(opened(folder, "model_q4.onnx"), tmp_path / "adapter")
    torch.testing.assert_close(again(**batch).logits, model(**batch).logits, **CLOSE)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(onnx_mps.from_pretrained(tmp_path)(**batch).logits, model(**batch).logits, **CLOSE)


@pytest.mark.parametrize("file_name", ["model.onnx", "model_q4.onnx"])
@pytest.mark.long
def test_lora_for_feature_extraction(built, file_name, device):
    model = opened(built("bert in 4 bits")[0], file_name).to(device)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="FEATURE_EXTRACTION"))
    tuned(**BatchEncoding(labelled("bert")).to(device)).last_hidden_state[:, 0, 0].sum().backward()
    assert [weight.grad.any().item() for key, weight in tuned.named_parameters() if "lora_B" in key] == [True] * 4


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.parametrize(("name", "task"), [("genai", "CAUSAL_LM"), ("t5", "SEQ_2_SEQ_LM")])
def test_prompt_learning_matches_the_original(built, kind, name, task):
    folder, original = built(name)
    losses = []
    for model in (opened(folder), copy.deepcopy(original)):
        torch.manual_seed(0)
        losses.append(peft.get_peft_model(model, kind(task_type=task, num_virtual_tokens=3))(**labelled(name)).loss)
    assert losses[0].requires_grad
    torch.testing.assert_close(*losses, **CLOSE)


def test_trainer_saves_checkpoints_under_neftune(built, tmp_path):
    model = opened(built("gpt2")[0])
    trainer_for(model, "gpt2", tmp_path, save_strategy="steps", save_steps=4, neftune_noise_alpha=5).train()
    saved = onnx_mps.from_pretrained(tmp_path / "checkpoint-4")
    torch.testing.assert_close(saved(ids(4)).logits, model.eval()(ids(4)).logits)


def test_a_loss_stays_in_float64(built):
    assert opened(built("classifier")[0]).double()(**labelled("classifier")).loss.dtype == torch.float64


def test_barts_bias_follows_the_vocabulary(built):
    models = opened(built("mbart")[0]), copy.deepcopy(built("mbart")[1])
    for model in models:
        model.resize_token_embeddings(50)
    torch.testing.assert_close(*(model(ids(4) % 50, labels=ids(3) % 50).logits for model in models), **CLOSE)


def test_a_restored_dropout_is_found_by_its_path(built):
    assert opened(built("mbart")[0]).model.encoder.dropout.p == 0.1


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["t5", "mbart"])
@pytest.mark.parametrize("targets", [["embed_tokens"], ["embed_tokens", "shared"]], ids=" and ".join)
def test_the_originals_adapter_reaches_the_embeddings_of_both_stacks(built, name, targets, tmp_path):
    folder, original = built(name)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(copy.deepcopy(original), config)
    tuned.save_pretrained(tmp_path)
    models = peft.PeftModel.from_pretrained(opened(folder), tmp_path, torch_device="cpu"), tuned
    torch.testing.assert_close(*(model(**labelled(name)).loss for model in models), **CLOSE)
    models[0].load_state_dict(models[0].state_dict(), strict=True)  # which has one layer's LoRA under both its names
    torch.testing.assert_close(*(model(**labelled(name)).loss for model in models), **CLOSE)


def test_tie_weights_ties_the_head_to_a_new_embedding(built):
    model, table = opened(built("gpt2")[0]), nn.Embedding(70, WIDTH)
    model.set_input_embeddings(table)
    assert model.lm_head.weight is not table.weight
    model.tie_weights()
    assert model.lm_head.weight is table.weight and model(ids(3)).logits.shape[-1] == 70
