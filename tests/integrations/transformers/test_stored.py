"""What models stored while their keys started with `onnx_module.` still opens."""

import tarfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import onnx_mps
from onnx_mps.compat.pretrained import upgrade_adapter

CLOSE = {"rtol": 1e-3, "atol": 1e-3}
pytestmark = [
    pytest.mark.parametrize("name", ["classifier", "gpt2", "t5", "genai in 4 bits"]),
    pytest.mark.filterwarnings("ignore:fan_in_fan_out"),
]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    with tarfile.open(Path(__file__).parent / "stored/format-2.tar.xz") as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("stored"), filter="data")
    return folder


def resumed(built, archive, name):
    model = onnx_mps.from_pretrained(built(name)[0])
    model.load_state_dict(load_file(archive / name / "model.safetensors"))
    return model


def assert_computes(model, stored, result="logits"):
    expected = torch.load(stored / "expected.pt")
    torch.testing.assert_close(model.eval()(**expected["batch"]).logits, expected[result], **CLOSE)


def test_a_checkpoint(built, archive, name):
    """An optimizer's state knows the weights only by their order."""
    assert_computes(model := resumed(built, archive, name), archive / name)
    order = [weight.detach().sum() for weight in model.parameters()]
    torch.testing.assert_close(order, torch.load(archive / name / "expected.pt")["order"])


def test_a_pickle(built, archive, name, tmp_path):
    model = torch.load(archive / name / "model.pt", weights_only=False)
    assert isinstance(model, type(built(name)[1]))
    assert_computes(model, archive / name)
    model.load_state_dict(load_file(archive / name / "model.safetensors"))
    model.save_pretrained(tmp_path)
    assert_computes(onnx_mps.from_pretrained(tmp_path), archive / name)


def test_an_adapter(built, archive, name):
    tuned = peft.PeftModel.from_pretrained(resumed(built, archive, name), archive / name / "adapter")
    assert_computes(tuned, archive / name, "adapter")


def test_an_adapter_that_names_whole_paths(built, archive, name, tmp_path):
    model = resumed(built, archive, name)
    upgrade_adapter(model, archive / name / "all-linear", tmp_path / "new")
    assert_computes(peft.PeftModel.from_pretrained(model, tmp_path / "new"), archive / name, "all-linear")
