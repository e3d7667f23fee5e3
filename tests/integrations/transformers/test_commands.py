"""The commands that take a folder."""

import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

from onnx_mps.tools.cli.commands import app
from tests.support.folders import save_tokenizer


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("name", ["genai in 4 bits", "t5"])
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


@pytest.mark.parametrize("name", ["bert", "gpt2", "genai"])
@pytest.mark.parametrize("arguments", [["check"], ["inspect"], ["bench", "--runs", 2, "--device", "cpu"]], ids=str)
def test_a_folder_stands_for_its_file(built, name, arguments):
    result = command(*arguments, built(name)[0])
    assert result.exit_code == 0, result.output


def test_each_file_of_an_encoder_decoder_is_checked(built):
    folder, _ = built("t5")
    report = json.loads(command("check", folder, "--json").stdout)
    statuses = {name: each["status"] for name, each in report["files"].items()}
    assert statuses == {"encoder_model.onnx": "agrees", "decoder_model_merged.onnx": "agrees"}
    assert json.loads(command("check", folder, "--file-name", "encoder_model.onnx", "--json").stdout)["ok"]
    assert "Pick one with --file-name" in command("run", folder).stderr
