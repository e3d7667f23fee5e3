"""trl, sentence-transformers, `Trainer` and `pipeline` run unedited, and give what they give with the original."""

import copy
import logging
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoTokenizer

import onnx_mps
from tests.support import zoo
from tests.support.folders import TOKENS, ids, mask, original, save_tokenizer
from tests.support.whole_folders import SOUND, TEXT, noise, one_pass_folder, seq2seq_folder

RECIPES = Path(__file__).parents[3] / "docs/recipes"
TEXTS = ["w5 w9 w7 w8", "w11 w4", "w30 w31 w5", "w6 w6 w40 w41 w42"]
STEPS = {"max_steps": 3, "use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}


@pytest.fixture
def datasets(monkeypatch):
    """Hashing a table fails with some pairs of dill and pyarrow."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.arrow_dataset, "generate_fingerprint", lambda _: os.urandom(8).hex())
    return datasets


@pytest.fixture
def tokenizer(tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    return AutoTokenizer.from_pretrained(tmp_path / "tokenizer", eos_token="w2")


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("SFT", "llama", {}),
        ("SFT", "gpt2", {}),
        ("SFT", "genai in 4 bits", {"padding_free": True, "max_length": None}),
        ("DPO", "genai in 4 bits", {}),
        ("DPO", "gemma", {}),
    ],
)
@pytest.mark.long
def test_trl(built, datasets, tokenizer, kind, name, options, tmp_path):
    trl, (folder, theirs) = pytest.importorskip("trl"), built(name)
    rows = (
        {"text": TEXTS} if kind == "SFT" else {"prompt": ["w5 w6 ", "w7 "], "chosen": TEXTS[:2], "rejected": TEXTS[2:]}
    )

    def loss(model, reference=None, **options):
        torch.manual_seed(1)
        adapter = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "c_attn"])}
        return (
            getattr(trl, f"{kind}Trainer")(
                model,
                args=getattr(trl, f"{kind}Config")(str(tmp_path), learning_rate=1e-2, bf16=False, **STEPS, **options),
                train_dataset=datasets.Dataset.from_dict(rows),
                processing_class=tokenizer,
                **{"ref_model": reference} if name == "gemma" else adapter,
            )
            .train()
            .training_loss
        )

    expected = loss(copy.deepcopy(theirs), copy.deepcopy(theirs))
    assert loss(onnx_mps.from_pretrained(folder), **options) == pytest.approx(expected, abs=1e-3)


def run_recipe(page, **replaced):
    """The first example sets `source` and the data, which a test may replace."""
    first, *others = re.findall(r"^```py\n(.*?)^```", (RECIPES / page).read_text(), re.DOTALL | re.MULTILINE)
    exec(first, namespace := {})
    namespace |= replaced
    for example in others:
        exec(compile(example, page, "exec"), namespace)
    return namespace


def assert_embeddings_were_tuned_and_reopen(recipe, texts):
    from sentence_transformers import SentenceTransformer

    tuned = recipe["model"].encode(texts, convert_to_tensor=True).cpu()
    before, after = (
        SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True) for name in ("start", "tuned")
    )
    torch.testing.assert_close(after, tuned, rtol=1e-3, atol=1e-4)
    assert not torch.allclose(before, tuned, rtol=0, atol=1e-4)
    batch = recipe["model"].tokenizer(texts[:1], return_tensors="pt")
    pooled = onnx_mps.from_pretrained("tuned")(**batch).last_hidden_state.mean(1)
    torch.testing.assert_close(pooled, tuned[:1], rtol=1e-3, atol=1e-4)


@pytest.mark.long
def test_the_recipe_for_sentence_embeddings(datasets, tmp_path, monkeypatch):
    pytest.importorskip("sentence_transformers")
    monkeypatch.chdir(tmp_path)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    batch = {"input_ids": ids(5), "attention_mask": mask(5)}
    one_pass_folder(tmp_path / "source", original("BertModel", **TEXT, **no_dropout), batch, ["last_hidden_state"])
    save_tokenizer(tmp_path / "source")
    recipe = run_recipe("sentence-embeddings.md", source="source", pairs={"question": TEXTS, "answer": TEXTS[::-1]})
    assert_embeddings_were_tuned_and_reopen(recipe, TEXTS)

    theirs = recipe["SentenceTransformer"]("start")
    loss = recipe["MultipleNegativesRankingLoss"](theirs)
    trainer = recipe["SentenceTransformerTrainer"](
        theirs, recipe["settings"], recipe["trainer"].train_dataset, loss=loss
    )
    expected = trainer.train().training_loss
    assert recipe["trainer"].state.log_history[-1]["train_loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.download
def test_the_recipe_for_sentence_embeddings_on_minilm(datasets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = run_recipe("sentence-embeddings.md")
    assert_embeddings_were_tuned_and_reopen(recipe, recipe["pairs"]["question"])


@pytest.mark.long
def test_the_recipe_for_sft(built, datasets, tokenizer, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    folder, theirs = built("genai in 4 bits")
    tokenizer.save_pretrained(shutil.copytree(folder, tmp_path / "source"))
    theirs.config.save_pretrained("source")
    recipe = run_recipe("sft.md", source="source", rows={"prompt": ["w5 w6", "w7"], "completion": [" w8", " w9 w10"]})
    text = torch.tensor([[5, 6, 8]])
    before = theirs(text, labels=text.masked_fill(text < 8, -100)).loss
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(theirs), "adapter", torch_device="cpu")
    losses = [each(text, labels=text.masked_fill(text < 8, -100)).loss for each in (recipe["tuned"], adapted)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-4)
    assert losses[0] < before


@pytest.mark.download
def test_the_recipe_for_sft_on_smollm2(datasets, tmp_path, monkeypatch):
    """What the 4-bit file has learned, the original says too with the same adapter."""
    source = zoo.build("smollm2_q4_cache").parent
    monkeypatch.chdir(tmp_path)
    recipe = run_recipe("sft.md", source=source)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", cache_dir=zoo.ZOO_DIR / "_hub"
    )
    for model in recipe["tuned"], peft.PeftModel.from_pretrained(theirs, "adapter", torch_device="cpu"):
        answer = model.generate(**recipe["prompt"], max_new_tokens=6, do_sample=False)[0]
        assert "Poseidonia" in recipe["tokenizer"].decode(answer)


def test_trainer_passes_a_files_further_inputs(tmp_path):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    theirs = original("LayoutLMForTokenClassification", **TEXT, **no_dropout, max_2d_position_embeddings=64)
    inputs = {"input_ids": ids(5), "bbox": ids(20).view(2, 5, 4).sort().values, "attention_mask": mask(5)}
    one_pass_folder(tmp_path, theirs, inputs)
    rows = [{name: x[row] for name, x in (inputs | {"labels": ids(5) % 2}).items()} for row in range(2)]
    arguments = transformers.TrainingArguments(tmp_path / "run", learning_rate=0.1, optim="sgd", **STEPS)
    found, expected = (
        transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        for model in (onnx_mps.from_pretrained(tmp_path), theirs)
    )
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [("text-classification", "classifier", {}), ("text-generation", "gpt2", {"max_new_tokens": 4, "do_sample": False})],
)
def test_pipelines_log_nothing(built, tokenizer, task, name, options):
    (folder, theirs), logged, handler = built(name), [], logging.Handler(logging.WARNING)
    expected = transformers.pipeline(task, copy.deepcopy(theirs), tokenizer=tokenizer, device="cpu")(
        TEXTS[0], **options
    )
    handler.emit = logged.append
    transformers.logging.add_handler(handler)
    try:
        pipeline = transformers.pipeline(task, onnx_mps.from_pretrained(folder), tokenizer=tokenizer, device="cpu")
    finally:
        transformers.logging.remove_handler(handler)
    assert [record.getMessage() for record in logged] == []
    assert pipeline(TEXTS[0], **options)[0] == pytest.approx(expected[0], abs=1e-4)


def test_the_speech_pipeline_generates(tokenizer, tmp_path):
    encoder = {"model_type": "wav2vec2", **SOUND}
    decoder = {"model_type": "bert", **TEXT, "is_decoder": True, "add_cross_attention": True}
    theirs = original("SpeechEncoderDecoderModel", encoder=encoder, decoder=decoder, **TOKENS, decoder_start_token_id=1)
    seq2seq_folder(tmp_path, theirs, {"input_values": noise(2, 1000)})

    def transcribe(model):
        helpers = {"tokenizer": tokenizer, "feature_extractor": transformers.Wav2Vec2FeatureExtractor()}
        listen = transformers.pipeline("automatic-speech-recognition", model, **helpers, device="cpu")
        return listen(noise(1000).numpy(), generate_kwargs={"max_new_tokens": 5, "min_new_tokens": 5})["text"]

    assert transcribe(onnx_mps.from_pretrained(tmp_path)) == transcribe(theirs) != ""
