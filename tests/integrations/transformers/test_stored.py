"""What `from_pretrained` models stored with earlier releases still opens. `stored/make.py` wrote the archives."""

import copy
import tarfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import onnx_mps
from onnx_mps.compat.pretrained import upgrade_adapter
from tests.integrations.transformers.stored.make import CASES, result, tune
from tests.support.folders import opened, original
from tests.support.whole_folders import noise, one_pass_folder

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings")


def each_of(names):
    """Format 4 is what other tests store and open, so it is left to the slow run."""
    marks = {4: pytest.mark.slow}
    pairs = [pytest.param(n, name, marks=marks.get(n, ())) for n in CASES for name in CASES[n] if name in names]
    return pytest.mark.parametrize(("number", "name"), pairs)


each_case = each_of(CASES[4])


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for number in CASES:
        for path in Path(__file__).parent.glob(f"stored/format-{number}*.tar.xz"):
            with tarfile.open(path) as tar:
                tar.extractall(folder / str(number), filter="data")
    return folder


@pytest.fixture
def stored(archives, number, name):
    return archives / str(number) / name


@pytest.fixture
def resumed(built, stored, name):
    model = opened(built(name)[0])
    model.load_state_dict(load_file(stored / "model.safetensors"))
    return model


def assert_computes(model, stored, key="logits"):
    expected = torch.load(stored / "expected.pt")
    torch.testing.assert_close(result(model, expected["batch"]), expected[key], rtol=1e-3, atol=1e-3)


@each_case
@pytest.mark.sweep(every=3)
def test_a_checkpoint(resumed, stored, number, name):
    """An optimizer's state knows the weights only by their order."""
    assert_computes(resumed, stored)
    if (number, name) == (3, "roberta") or (number, name) == (2, "resnet"):  # see `test_trainer_resumes`
        return
    order = [weight.detach().sum() for weight in resumed.parameters()]
    torch.testing.assert_close(order, torch.load(stored / "expected.pt")["order"])


@pytest.mark.parametrize("target", ["a copy", "the model itself"])
def test_a_checkpoint_opens_after_peft_has_moved_layers(built, archives, target):
    """Copies share their graph, and with it what was found out about its older formats."""
    model = onnx_mps.from_pretrained(built("resnet")[0])
    duplicate = copy.deepcopy(model)
    tuned = peft.PeftModel.from_pretrained(model, archives / "4/resnet/adapter")
    resumed = duplicate if target == "a copy" else tuned.unload()
    resumed.load_state_dict(load_file(archives / "2/resnet/model.safetensors"))
    assert_computes(resumed, archives / "2/resnet")


def test_an_adapter_that_has_trained_folded_biases_is_saved_whole(built, archives, tmp_path):
    stored = archives / "2/resnet"

    def base():
        model = opened(built("resnet")[0])
        model.load_state_dict(load_file(stored / "model.safetensors"))
        return model

    tuned = peft.PeftModel.from_pretrained(base(), stored / "adapter")
    with tuned.disable_adapter():
        assert_computes(tuned, stored)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert_computes(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter"), stored, "adapter")
    tuned.get_base_model().save_pretrained(tmp_path / "model")
    assert_computes(onnx_mps.from_pretrained(tmp_path / "model"), stored, "adapter")


@pytest.mark.parametrize("settings", [{"modules_to_save": ["shortcut.convolution"]}, {"bias": "all"}])
def test_an_adapter_with_the_biases_of_single_convolutions(built, archives, settings, tmp_path):
    old = torch.load(archives / "2/resnet/model.pt", weights_only=False)
    model, images = opened(built("resnet")[0]), {"pixel_values": torch.randn(2, 3, 16, 16)}
    model.load_state_dict(old.state_dict())
    tuned = peft.get_peft_model(old, peft.LoraConfig(target_modules=["embedder.convolution"], **settings))
    for weight in tuned.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    found = result(peft.PeftModel.from_pretrained(model, tmp_path), images)
    torch.testing.assert_close(found, result(tuned, images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("number", "name"), [(2, "classifier"), (2, "resnet"), (3, "roberta"), (3, "resnet")])
@pytest.mark.long
def test_trainer_resumes(built, stored, number, name, tmp_path):
    """A pickle keeps the keys and the order of its format, and so do the checkpoints that are made of it."""
    batch = torch.load(stored / "expected.pt")["batch"]
    batch["labels"] = batch["input_ids"] if name == "roberta" else torch.tensor([0, 1])
    rows = [{key: x[row] for key, x in batch.items()} for row in range(2)]
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
    old, new = (
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path / run, **options), train_dataset=rows)
        for run, model in {
            "old": torch.load(stored / "model.pt", weights_only=False),
            "new": opened(built(name)[0]),
        }.items()
    )
    for layer in (*old.model.modules(), *new.model.modules()):
        layer.p = 0.0  # format 2 had no Dropouts
    old.train()
    new.train(resume_from_checkpoint=str(tmp_path / "old/checkpoint-1"))
    assert new.state.global_step == 2
    if (number, name) == (2, "resnet"):  # whose BatchNorms are new, and change its next step
        steps = {key: new.optimizer.state[weight]["step"] for key, weight in new.model.named_parameters()}
        assert steps == {key: 1 if "normalization" in key else 2 for key in steps}
    else:
        torch.testing.assert_close(result(new.model, batch), result(old.model, batch), rtol=1e-3, atol=1e-3)


@pytest.mark.long
def test_an_optimizer_of_format_2_resumes_where_only_the_order_is_new(tmp_path):
    """Format 2 listed Swin's bias table before its layers, as `load` does. The original lists it last."""
    settings = {"image_size": 16, "embed_dim": 8, "depths": [1], "num_heads": [1], "window_size": 4}
    one_pass_folder(tmp_path, original("SwinForImageClassification", **settings), {"pixel_values": noise(2, 3, 16, 16)})
    old, model = onnx_mps.load(tmp_path / "model.onnx"), onnx_mps.from_pretrained(tmp_path)
    assert [x.shape for x in old.parameters()] != [x.shape for x in model.parameters()]
    for weight in old.parameters():
        weight.grad = weight.detach().clone()
    (stored := torch.optim.SGD(old.parameters(), lr=0.0, momentum=0.9)).step()
    resumed = torch.optim.SGD(model.parameters())
    model.load_state_dict(dict(old.state_dict(prefix="onnx_module.")))
    resumed.load_state_dict(stored.state_dict())
    assert all(resumed.state[weight]["momentum_buffer"].equal(weight) for weight in model.parameters())

    misplaced = stored.state_dict()
    misplaced["param_groups"][0]["params"].reverse()
    with pytest.raises(onnx_mps.InputError, match="order the parameters as the old optimizer did"):
        resumed.load_state_dict(misplaced)


@pytest.mark.parametrize(("number", "name"), [(3, "roberta")])
def test_an_adapter_keeps_a_layer_that_has_a_new_name(resumed, stored, tmp_path):
    """peft finds the other targets, and so does not complain."""
    old, batch = torch.load(stored / "model.pt", weights_only=False), torch.load(stored / "expected.pt")["batch"]
    base = copy.deepcopy(resumed)
    old = tune(peft.get_peft_model(old, peft.LoraConfig(target_modules=["query", "decoder_1"])), "lora")
    old.save_pretrained(tmp_path / "old", save_embedding_layers=False)
    new = peft.PeftModel.from_pretrained(resumed, tmp_path / "old")
    torch.testing.assert_close(result(new, batch), result(old, batch), rtol=1e-3, atol=1e-3)
    new.save_pretrained(tmp_path / "new", save_embedding_layers=False)
    torch.testing.assert_close(
        result(peft.PeftModel.from_pretrained(base, tmp_path / "new"), batch), result(new, batch)
    )


@each_case
def test_a_pickle(built, stored, name, tmp_path):
    model = torch.load(stored / "model.pt", weights_only=False)
    assert isinstance(model, type(built(name)[1]))
    assert_computes(model, stored)
    model.load_state_dict(load_file(stored / "model.safetensors"))
    model.save_pretrained(tmp_path)
    assert_computes(onnx_mps.from_pretrained(tmp_path), stored)


@each_case
@pytest.mark.sweep(every=3)
def test_an_adapter(resumed, stored):
    assert_computes(peft.PeftModel.from_pretrained(resumed, stored / "adapter"), stored, "adapter")


@each_of([name for name, settings in CASES[2].items() if "task_type" in settings])
@pytest.mark.sweep(every=3)
def test_an_adapter_that_names_whole_paths(resumed, stored, number, tmp_path):
    adapter = stored / "all-linear"
    if number == 2:
        upgrade_adapter(resumed, adapter, adapter := tmp_path / "new")
    assert_computes(peft.PeftModel.from_pretrained(resumed, adapter), stored, "all-linear")
