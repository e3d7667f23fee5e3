"""The commands that take a folder."""

import copy
import json
import shutil
import sys

import pytest
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import onnx_mps
from onnx_mps.tools.cli.commands import app
from tests.support.folders import save_tokenizer
from tests.support.whole_models import smolvlm_folder


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["genai in 4 bits", "t5"])
@pytest.mark.long
def test_generate_streams_the_originals_text(built, name, tmp_path, device):
    source, original = built(name)
    save_tokenizer(shutil.copytree(source, tmp_path, dirs_exist_ok=True))
    tokens = original.generate(torch.tensor([[5, 9, 7]]), max_new_tokens=5)[0, -5:]
    text = " ".join(f"w{token}" for token in tokens)
    result = command("generate", tmp_path, "w5 w9 w7", "-n", 5, "--device", device)
    assert result.exit_code == 0 and result.stdout.splitlines()[0] == text and "tokens a second" in result.stdout
    report = json.loads(command("generate", tmp_path, "w5 w9 w7", "-n", 5, "--device", device, "--json").stdout)
    assert (report["text"], report["new_tokens"], report["device"]) == (text, 5, device)


@pytest.mark.parametrize(("name", "message"), [("bert", "not a model that generates"), ("gpt2", "has no tokenizer")])
def test_generate_names_what_is_wrong(built, name, message):
    result = command("generate", built(name)[0], "w5")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["bert", "gpt2", "genai"])
@pytest.mark.parametrize("arguments", [["check"], ["inspect"], ["bench", "--runs", 2, "--device", "cpu"]], ids=str)
def test_a_folder_stands_for_its_file(built, name, arguments):
    result = command(*arguments, built(name)[0])
    assert result.exit_code == 0, result.output


@pytest.mark.long
def test_each_file_of_an_encoder_decoder_is_checked(built):
    folder, _ = built("t5")
    report = json.loads(command("check", folder, "--json").stdout)
    statuses = {name: each["status"] for name, each in report["files"].items()}
    assert statuses == {"encoder_model.onnx": "agrees", "decoder_model_merged.onnx": "agrees"}
    assert json.loads(command("check", folder, "--file-name", "encoder_model.onnx", "--json").stdout)["ok"]
    assert "Pick one with --file-name" in command("run", folder).stderr


@pytest.fixture(scope="module")
def vision_language(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    Image.effect_noise((30, 20), 80).save(folder / "picture.png")
    return folder, smolvlm_folder(folder)


@pytest.mark.parametrize(("option", "text"), [("--chat", "w4 <image> w5 w9 w6"), ("--no-chat", "<image>w5 w9")])
@pytest.mark.long
def test_generate_answers_about_an_image(vision_language, option, text):
    folder, original = vision_language
    processor = transformers.AutoProcessor.from_pretrained(folder)
    batch = processor(text=text, images=Image.open(folder / "picture.png").convert("RGB"), return_tensors="pt")
    tokens = original.generate(**batch, max_new_tokens=5)[0, batch.input_ids.shape[1] :]
    result = command("generate", folder, "w5 w9", "--image", folder / "picture.png", "-n", 5, option, "--json")
    report = json.loads(result.stdout)
    assert report["text"] == processor.decode(tokens, skip_special_tokens=True) != ""
    assert report["prompt_tokens"] == batch.input_ids.shape[1]


def test_an_image_that_cannot_be_used_is_named(built, vision_language, tmp_path, monkeypatch):
    if patches := sys.modules.get("ultralytics.utils.patches"):  # its `Image.open` raises errors of its own
        monkeypatch.setattr(Image, "open", patches._image_open)
    folder, _ = vision_language
    assert "Cannot read the image" in command("generate", folder, "w5", "--image", folder / "config.json").stderr
    save_tokenizer(shutil.copytree(built("gpt2")[0], tmp_path, dirs_exist_ok=True))
    assert "takes no image" in command("generate", tmp_path, "w5", "--image", folder / "picture.png").stderr


@pytest.mark.parametrize("name", ["check", "inspect"])
@pytest.mark.long
def test_every_graph_is_reported_even_if_one_is_broken(vision_language, tmp_path, name):
    shutil.copytree(vision_language[0], tmp_path, dirs_exist_ok=True)
    assert command(name, tmp_path).exit_code == 0
    (tmp_path / "onnx/projector.onnx").write_bytes(b"no model")
    result = command(name, tmp_path, "--json")
    reports = json.loads(result.stdout)["files"]
    assert list(reports) == ["embed_tokens.onnx", "vision_encoder.onnx", "decoder_model_merged.onnx", "projector.onnx"]
    assert result.exit_code == 2 and ["error" in report for report in reports.values()] == [False, False, False, True]


@pytest.mark.long
def test_every_graph_of_a_tuned_vision_language_model_is_saved(vision_language, tmp_path):
    folder, original = vision_language
    processor, model = transformers.AutoProcessor.from_pretrained(folder), onnx_mps.from_pretrained(folder)
    image = Image.open(folder / "picture.png").convert("RGB")
    batch = processor(text=["<image> w5 w9", "w7"], images=[[image], []], padding=True, return_tensors="pt")
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    tuned = copy.deepcopy(original)
    for each in model, tuned:
        each(**batch).loss.backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    model.save_pretrained(tmp_path)
    assert command("check", tmp_path).exit_code == 0
    assert all(
        (tmp_path / "onnx" / path.name).read_bytes() != path.read_bytes() for path in (folder / "onnx").iterdir()
    )
    assert transformers.AutoProcessor.from_pretrained(tmp_path).chat_template == processor.chat_template
    torch.testing.assert_close(onnx_mps.from_pretrained(tmp_path)(**batch).loss, tuned(**batch).loss)
