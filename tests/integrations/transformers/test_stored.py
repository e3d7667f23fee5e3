"""What `from_pretrained` models stored with earlier releases still opens. `stored/make.py` wrote the archives."""

import tarfile
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import onnx_mps
from onnx_mps.compat.pretrained import upgrade_adapter
from tests.integrations.transformers.stored.make import CASES, result

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")
each_case = pytest.mark.parametrize(("number", "name"), [(number, name) for number in CASES for name in CASES[number]])


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for number in CASES:
        with tarfile.open(Path(__file__).parent / f"stored/format-{number}.tar.xz") as tar:
            tar.extractall(folder / str(number), filter="data")
    return folder


@pytest.fixture
def stored(archives, number, name):
    return archives / str(number) / name


@pytest.fixture
def resumed(built, stored, name):
    model = onnx_mps.from_pretrained(built(name)[0])
    model.load_state_dict(load_file(stored / "model.safetensors"))
    return model


def assert_computes(model, stored, key="logits"):
    expected = torch.load(stored / "expected.pt")
    torch.testing.assert_close(result(model, expected["batch"]), expected[key], rtol=1e-3, atol=1e-3)


@each_case
def test_a_checkpoint(resumed, stored):
    """An optimizer's state knows the weights only by their order."""
    assert_computes(resumed, stored)
    order = [weight.detach().sum() for weight in resumed.parameters()]
    torch.testing.assert_close(order, torch.load(stored / "expected.pt")["order"])


@each_case
def test_a_pickle(built, stored, name, tmp_path):
    model = torch.load(stored / "model.pt", weights_only=False)
    assert isinstance(model, type(built(name)[1]))
    assert_computes(model, stored)
    model.load_state_dict(load_file(stored / "model.safetensors"))
    model.save_pretrained(tmp_path)
    assert_computes(onnx_mps.from_pretrained(tmp_path), stored)


@each_case
def test_an_adapter(resumed, stored):
    assert_computes(peft.PeftModel.from_pretrained(resumed, stored / "adapter"), stored, "adapter")


@pytest.mark.parametrize(("number", "name"), [(number, name) for number in CASES for name in CASES[2]])
def test_an_adapter_that_names_whole_paths(resumed, stored, number, tmp_path):
    adapter = stored / "all-linear"
    if number == 2:
        upgrade_adapter(resumed, adapter, adapter := tmp_path / "new")
    assert_computes(peft.PeftModel.from_pretrained(resumed, adapter), stored, "all-linear")
