"""Published folders against the transformers models that they were made from, or against onnxruntime."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_image
from transformers import AutoProcessor, AutoTokenizer, WhisperForConditionalGeneration
from typer.testing import CliRunner

import onnx_mps
from onnx_mps.tools.cli.commands import app
from tests.support import zoo
from tests.support.folders import ids, save_tokenizer
from tests.support.graphs import run_onnxruntime
from tests.support.whole_models import write_vision_language

pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def smollm2():
    return zoo.build("smollm2_q4_cache").parent


@pytest.mark.quick
def test_minilm_by_its_id(device):
    name = "Xenova/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(["A cat sits.", "Hello"], padding=True, return_tensors="pt")
    (expected,) = run_onnxruntime(zoo.build("minilm"), {key: value.numpy() for key, value in batch.items()})
    ours = onnx_mps.from_pretrained(name).to(device)(**batch.to(device)).last_hidden_state.detach().cpu().numpy()
    assert np.linalg.norm(ours - expected) < 1e-3 * np.linalg.norm(expected)


def test_whisper_tiny_transcribes_as_the_original():
    sound = np.sin(np.arange(32000) * np.linspace(0.05, 0.2, 32000)).astype(np.float32)
    batch = AutoProcessor.from_pretrained("openai/whisper-tiny")(sound, sampling_rate=16000, return_tensors="pt")
    models = (
        onnx_mps.from_pretrained("Xenova/whisper-tiny"),
        WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"),
    )
    for options in {}, {"language": "de", "return_timestamps": True}:
        ours, theirs = (model.generate(**batch, max_new_tokens=8, **options).tolist() for model in models)
        assert ours == theirs
    # This file also has its attention weights as outputs, from which the times of single tokens are read.
    options = {"max_new_tokens": 4, "return_token_timestamps": True, "attention_mask": torch.ones(1, 3000).long()}
    ours, theirs = (model.generate(**batch, **options)["token_timestamps"] for model in models)
    torch.testing.assert_close(ours, theirs)


def test_check_takes_an_id_and_finds_whispers_sizes():
    result = CliRunner().invoke(
        app, ["check", "Xenova/whisper-tiny", "--file-name", "encoder_model.onnx", "--device", "cpu"]
    )
    assert result.exit_code == 0, result.output


def test_smollm2_gives_onnxruntimes_greedy_tokens(smollm2):
    """onnxruntime runs each prompt alone, with float activations: at accuracy level 4 it rounds them to int8."""
    reference = onnx.load(smollm2 / "model.onnx")
    for attribute in (attribute for node in reference.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1
    tokenizer = AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    batch = tokenizer(["The capital of France is", "Once upon"], padding=True, return_tensors="pt")
    tokens = onnx_mps.from_pretrained(smollm2).generate(**batch, max_new_tokens=6)
    empty = {info.name: np.zeros((1, 3, 0, 64), np.float32) for info in reference.graph.input[2:]}
    for row, padding in zip(tokens.numpy(), (batch.attention_mask == 0).sum(1)):
        text = row[None, padding:]
        logits = run_onnxruntime(reference, {"input_ids": text, "attention_mask": np.ones_like(text)} | empty)[0]
        assert logits[0, -7:-1].argmax(-1).tolist() == row[-6:].tolist()


def test_launches_of_one_smollm2_step(smollm2, counts):
    module = onnx_mps.load(smollm2 / "model.onnx", trainable=False)
    feeds = {name: torch.from_numpy(array) for name, array in zoo.feeds("smollm2_q4_cache", 1).items()}
    assert feeds["input_ids"].shape[1] == 1
    with torch.no_grad():
        expected = module(**feeds)
        module, feeds = module.to("mps"), {name: tensor.to("mps") for name, tensor in feeds.items()}
        module(**feeds)
        counts.clear()
        results = module(**feeds)
    if counts:
        assert counts.launches.total() <= 310, counts.launches
        assert not counts.waits and not counts.uploads
    for ours, theirs in zip(results, expected):
        assert (ours.cpu() - theirs).norm() < 1e-3 * theirs.norm()


def test_the_manuals_examples_run(built, accelerator, tmp_path, monkeypatch):
    if accelerator != "mps":
        pytest.skip("the examples are written for mps")
    save_tokenizer(folder := shutil.copytree(built("genai in 4 bits")[0], tmp_path / "model"))
    page = (Path(__file__).parents[3] / "docs/hugging-face.md").read_text()
    monkeypatch.chdir(tmp_path)
    namespace = {
        "folder": folder,
        "float_folder": built("llama")[0],
        "dataset": [{"input_ids": row, "labels": row} for row in ids(6)],
    }
    for example in re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(example, namespace)
    assert (tmp_path / "tuned/genai_config.json").exists()


def test_a_plain_load_names_its_missing_inputs_briefly(smollm2):
    with pytest.raises(onnx_mps.InputError, match="from_pretrained") as raised:
        onnx_mps.load(smollm2 / "model.onnx")(torch.ones(1, 3, dtype=torch.long))
    assert len(str(raised.value)) < 600


def test_smolvlm_describes_a_photograph_as_its_original_does(tmp_path):
    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"max_new_tokens": 12, "do_sample": False}
    original = transformers.AutoModelForImageTextToText.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    text = "<|im_start|>User:<image>What is in this picture?<end_of_utterance>\nAssistant:"
    batch = processor(text=text, images=load_sample_image("flower.jpg"), return_tensors="pt")
    expected = original.generate(**batch, **options)
    write_vision_language(original, tmp_path)
    del original
    assert "flower" in processor.decode(expected[0])
    assert onnx_mps.from_pretrained(tmp_path).generate(**batch, **options).tolist() == expected.tolist()
