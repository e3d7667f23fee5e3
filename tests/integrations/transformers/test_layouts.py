"""Which files are chosen and downloaded, and what is never run."""

import json
import pickle
import shutil

import huggingface_hub
import onnx
import pytest

import onnx_mps
from onnx_mps.integrations.transformers.folders import Folder
from onnx_mps.integrations.transformers.layouts import Layout, choose_layout
from tests.support.folders import ids

SPLIT = ["encoder_model", "decoder_model", "decoder_with_past_model"]
JS = [f"onnx/{part}{variant}" for part in (*SPLIT, "decoder_model_merged") for variant in ("", "_q4")]


def choose(tmp_path, stems, *arguments):
    for stem in stems:
        (tmp_path / stem).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{stem}.onnx").touch()
    return Layout(*(name and name[:-5] for name in choose_layout(Folder(tmp_path), *arguments)))


@pytest.mark.parametrize(
    ("stems", "file_name", "expected"),
    [
        (["model", "model_quantized", "onnx/model"], None, ["model"]),
        (["onnx/model", "onnx/model_q4", "onnx/decoder_model_merged"], None, ["onnx/model"]),
        (["onnx/model", "onnx/model_q4"], "model_q4.onnx", ["onnx/model_q4"]),
        (["onnx/model", "onnx/model_q4"], "onnx/model_q4.onnx", ["onnx/model_q4"]),
        (["onnx/model_q4"], None, ["onnx/model_q4"]),
        (["cpu/int4/phi"], None, ["cpu/int4/phi"]),
        (["decoder_model", "decoder_with_past_model"], None, ["decoder_model", None, "decoder_with_past_model"]),
        (SPLIT, None, ["decoder_model", "encoder_model", "decoder_with_past_model"]),
        (JS, None, ["onnx/decoder_model_merged", "onnx/encoder_model"]),
        (JS, "encoder_model_q4.onnx", ["onnx/decoder_model_merged_q4", "onnx/encoder_model_q4"]),
        (JS, ["encoder_model.onnx", "decoder_model_merged_q4.onnx"], ["onnx/decoder_model_merged_q4", JS[0]]),
        (JS, "decoder_with_past_model_q4.onnx", [JS[3], JS[1], JS[5]]),
        (["encoder_model", "decoder_model_merged_q4"], None, ["decoder_model_merged_q4", "encoder_model"]),
    ],
)
def test_choices(tmp_path, stems, file_name, expected):
    assert choose(tmp_path, stems, file_name) == Layout(*expected)


def test_a_subfolder_narrows_the_choice(tmp_path):
    assert choose(tmp_path, ["cpu/model", "cuda/model"], None, "cuda").model == "cuda/model"


@pytest.mark.parametrize(
    ("stems", "file_name", "message"),
    [
        (["onnx/model_q4", "onnx/model_fp16"], None, r"no plain one.*\n  onnx/model_fp16.onnx\n  onnx/model_q4.onnx"),
        (["model"], "model_q4.onnx", r"no file 'model_q4.onnx'.*\n  model.onnx"),
        (["cpu/model", "cuda/model"], "model.onnx", "several files called"),
        (["model", "encoder_model"], ["model.onnx", "encoder_model.onnx"], "not the parts of one model"),
        ([], None, "holds no .onnx file"),
    ],
)
def test_errors_list_the_candidates(tmp_path, stems, file_name, message):
    with pytest.raises(onnx_mps.ModelFileError, match=message):
        choose(tmp_path, stems, file_name)


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built("gpt2")[0], tmp_path / "gpt2")


def test_only_the_needed_files_are_downloaded(folder, tmp_path, monkeypatch):
    (folder / "onnx").mkdir()
    model = onnx.load(folder / "model.onnx")
    onnx.save(model, folder / "onnx/model_q4.onnx", save_as_external_data=True, location="model_q4.onnx_data")
    for name in ("model.safetensors", "modeling.py", "tokenizer.json", "onnx/model_fp16.onnx_data"):
        (folder / name).touch()

    def download(repository, name, **options):
        assert (repository, options["revision"]) == ("someone/tiny", "v2")
        (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(folder / name, tmp_path / "cache" / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: Folder(folder).names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    loaded = onnx_mps.from_pretrained("someone/tiny", "model_q4.onnx", revision="v2", token="made-up token")
    assert loaded(ids(3)).logits.shape[:2] == (2, 3) and b"made-up token" not in pickle.dumps(loaded)
    needed = {"config.json", "generation_config.json", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data"}
    assert set(Folder(tmp_path / "cache").names) == needed


def test_offline_the_cache_is_used(folder, tmp_path):
    repository, commit = tmp_path / "cache/models--someone--tiny", "0" * 40
    snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
    (snapshot / "model.onnx").rename(snapshot / "model_q4.onnx")
    with pytest.warns(UserWarning, match="the only model of 'someone/tiny' in the cache"):
        model = onnx_mps.from_pretrained(
            "someone/tiny", revision=commit, local_files_only=True, cache_dir=repository.parent
        )
    assert model.can_generate()


def test_a_name_that_is_nowhere(tmp_path):
    with pytest.raises(onnx_mps.ModelFileError, match="not a folder, is not in Hugging Face's cache"):
        onnx_mps.from_pretrained("someone/tiny", local_files_only=True, cache_dir=tmp_path)


def test_a_folders_code_is_not_run(built, folder):
    code = f"open({str(folder / 'ran')!r}, 'w').close()"
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(code)
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    ours, theirs = (m.generate(ids(4), max_new_tokens=4) for m in (onnx_mps.from_pretrained(folder), built("gpt2")[1]))
    assert ours.tolist() == theirs.tolist() and not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", None, "neither config.json nor genai_config.json"),
        ("config.json", "{", "Cannot read 'config.json'"),
        ("config.json", '{"model_type": "gpt2", "n_layer": "two"}', "config.json of .* is not valid"),
        ("genai_config.json", '{"model": {"decoder": {}}}', "genai_config.json of .* lacks or misstates 'type'"),
        ("genai_config.json", '{"model": []}', "genai_config.json of .* lacks or misstates"),
    ],
)
def test_bad_configurations(folder, name, text, message):
    (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(onnx_mps.ModelFileError, match=message):
        onnx_mps.from_pretrained(folder)


def test_genai_names_its_own_inputs(built, tmp_path):
    source, original = built("genai")
    model = onnx.load(source / "model.onnx")
    for node in model.graph.node:
        node.input[:] = [name.replace("past_key_values.", "kv_") for name in node.input]
    for info in model.graph.input:
        info.name = info.name.replace("past_key_values.", "kv_")
    onnx.save(model, tmp_path / "llama.onnx")
    config = (source / "genai_config.json").read_text().replace("past_key_values.", "kv_")
    (tmp_path / "genai_config.json").write_text(config.replace("model.onnx", "llama.onnx"))
    ours, theirs = (each.generate(ids(4), max_new_tokens=4) for each in (onnx_mps.from_pretrained(tmp_path), original))
    assert ours.tolist() == theirs.tolist()
