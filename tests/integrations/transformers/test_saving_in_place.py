"""`save_pretrained` into a folder that holds other files: what it replaces, what it keeps, and what opens next."""

import itertools
import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch

import onnx_mps
from tests.support.folders import ids, mask, opened

DECODERS = ("decoder_model.onnx", "decoder_model_merged.onnx")


@pytest.fixture
def copied(built, tmp_path):
    return lambda name: shutil.copytree(built(name)[0], tmp_path / name)


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("onnx_mps.export.writing.LARGEST_SINGLE_FILE", 0)


def tuned(folder, *arguments):
    model = onnx_mps.from_pretrained(folder, *arguments)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.1)
    return model


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_opens_as(model, folder, *arguments):
    batch = {"input_ids": ids(5), "attention_mask": mask(5)}
    batch |= {"decoder_input_ids": ids(3)} if model.config.is_encoder_decoder else {}
    torch.testing.assert_close(onnx_mps.from_pretrained(folder, *arguments)(**batch)[0], model(**batch)[0])


def move_data_out(path, target=None, location=None):
    target = target or path
    onnx.save(onnx.load(path), target, save_as_external_data=True, location=location or f"{target.name}_data")


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_the_originals_weights_are_neither_replaced_nor_hidden(built, copied, shard_size):
    folder = copied("classifier")
    built("classifier")[1].save_pretrained(folder, max_shard_size=shard_size)
    before, model = contents(folder), tuned(folder)
    with pytest.warns(UserWarning, match="keeps its old weights"):
        model.save_pretrained(folder, state_dict=None)  # as Trainer calls it
    after = contents(folder)
    assert after.keys() == before.keys() and all(after[name] == before[name] for name in before if "safet" in name)
    assert_opens_as(model, folder)


def test_our_own_checkpoint_never_stays_older_than_the_graph(built, tmp_path):
    from safetensors.torch import load_file

    opened(built("classifier")[0]).save_pretrained(tmp_path, state_dict=None)
    model = tuned(tmp_path)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize("other", ["model_O1.onnx", "model.onnx.bak"])
def test_data_that_another_graph_reads_is_kept(copied, as_if_large, other):
    folder = copied("classifier")
    move_data_out(folder / "model.onnx")
    shutil.copy(folder / "model.onnx", folder / other)
    data, model = (folder / "model.onnx_data").read_bytes(), tuned(folder)
    for _ in range(2):
        model.save_pretrained(folder)
    assert (folder / "model.onnx_data").read_bytes() == data
    assert {path.name for path in folder.glob("*data")} == {"model.onnx_data", "model.onnx.1.data"}
    assert_opens_as(model, folder)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ({"model_O1.onnx": 1}, {"model_O1.onnx": 1}),
        ({"model": 1}, {"model": 1, "model.onnx": 0}),
        (True, {"model_O1.onnx": True, "model.onnx": 0}),
    ],
)
def test_transformers_js_still_finds_the_data_of_other_variants(copied, declared, expected):
    folder = copied("bert")
    move_data_out(folder / "onnx/model.onnx", folder / "onnx/model_O1.onnx")
    model, config = tuned(folder), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"transformers.js_config": {"use_external_data_format": declared}})
    )
    model.save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    assert saved == config | {"transformers.js_config": {"use_external_data_format": expected}}


@pytest.mark.parametrize("name", ["model_O1.onnx", "onnx/model.onnx"])
@pytest.mark.long
def test_what_was_saved_last_is_what_opens(copied, name):
    folder = copied("classifier")
    (folder / name).parent.mkdir(exist_ok=True)
    shutil.copy(folder / "model.onnx", folder / name)
    plain, model = onnx_mps.from_pretrained(folder), tuned(folder, name)
    model.save_pretrained(folder)
    assert_opens_as(model, folder)
    assert_opens_as(plain, folder, "model.onnx")
    plain.save_pretrained(folder)
    assert_opens_as(plain, folder)
    assert "onnx_mps" not in (folder / "config.json").read_text()


@pytest.mark.parametrize(("read", "other"), [DECODERS, DECODERS[::-1]])
@pytest.mark.long
def test_both_forms_of_a_decoder_are_renewed(copied, read, other):
    folder = copied("t5")
    model = tuned(folder, read)
    model.save_pretrained(folder)
    assert_opens_as(model, folder, other)


@pytest.mark.parametrize(("name", "cause"), [("gpt2", "of the type 'gpt2'"), ("genai", "genai_config.json")])
def test_another_models_folder_is_refused(built, copied, name, cause):
    before = contents(folder := copied(name))
    with pytest.raises(onnx_mps.SaveError, match=cause):
        opened(built("classifier")[0]).save_pretrained(folder)
    assert contents(folder) == before


def test_a_new_head_is_refused_only_beside_weights_that_it_would_not_fit(built, copied):
    folder = copied("classifier")
    model = onnx_mps.from_pretrained(folder, num_labels=5)
    built("classifier")[1].save_pretrained(folder)
    before = contents(folder)
    with pytest.raises(onnx_mps.SaveError, match="number of labels"):
        model.save_pretrained(folder)
    assert contents(folder) == before
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder)
    assert_opens_as(model, folder)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_move_changes_nothing(copied, monkeypatch, error):
    folder = copied("bert")
    before, model, replace = contents(folder), tuned(folder), Path.replace
    for failing in range(5):  # two old files go aside, and three new ones come
        moves = itertools.count()

        def move(source, destination, moves=moves, failing=failing):
            replace(source, destination)
            if next(moves) == failing:
                raise error

        monkeypatch.setattr(Path, "replace", move)
        with pytest.raises((onnx_mps.SaveError, KeyboardInterrupt)):
            model.save_pretrained(folder, state_dict=None)
        assert contents(folder) == before


def test_a_folder_in_place_of_a_file_changes_nothing(copied):
    folder = copied("gpt2")
    model = tuned(folder)
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").mkdir()
    before = contents(folder)
    with pytest.raises(onnx_mps.SaveError, match="is a folder"):
        model.save_pretrained(folder)
    assert contents(folder) == before
