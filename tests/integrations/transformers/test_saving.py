"""`save_pretrained` writes the layout that it read, with the module's current weights."""

import json
import shutil

import onnx
import pytest
import torch

import onnx_mps
from onnx_mps.integrations.transformers.folders import Folder
from tests.support.folders import SIZES, TOKENS, export, ids, mask, opened, original, save_configs, save_tokenizer
from tests.support.graphs import assert_same, run_onnxruntime


def tuned(folder, *arguments):
    model = opened(folder, *arguments)
    torch.manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def ports(path):
    graph = onnx.load(path).graph
    return [[info.name for info in infos] for infos in (graph.input, graph.output)]


@pytest.mark.parametrize("decoders", [["decoder_model_merged"], ["decoder_model", "decoder_with_past_model"]])
def test_onnxruntime_runs_a_saved_encoder_decoder(built, decoders, tmp_path):
    source, _ = built("t5")
    model = tuned(source, f"{decoders[0]}.onnx")
    model.save_pretrained(tmp_path)
    files = [f"{stem}.onnx" for stem in ("encoder_model", *decoders)]
    assert set(Folder(tmp_path).names) == {*files, "config.json", "generation_config.json"}
    assert [ports(tmp_path / name) for name in files] == [ports(source / name) for name in files]

    def run(name, feeds):
        inputs, outputs = ports(tmp_path / name)
        return dict(zip(outputs, run_onnxruntime(tmp_path / name, {key: feeds[key] for key in inputs})))

    text, answer = {"input_ids": ids(6).numpy(), "attention_mask": mask(6).numpy()}, ids(4)
    feeds = {"encoder_hidden_states": run(files[0], text)["last_hidden_state"], "input_ids": answer[:, :3].numpy()}
    feeds |= {"encoder_attention_mask": text["attention_mask"], "use_cache_branch": torch.tensor([False]).numpy()}
    feeds |= {name: tensor.numpy() for name, tensor in model.feeder.cache.read(None, 2, 3, "cpu").items()}
    first = run(files[1], feeds)
    feeds |= {name.replace("present", "past_key_values"): array for name, array in first.items()}
    second = run(
        files[-1], feeds | {"input_ids": answer[:, 3:].numpy(), "use_cache_branch": ~feeds["use_cache_branch"]}
    )
    expected = model(ids(6), mask(6), answer).logits.detach().numpy()
    assert_same([first["logits"], second["logits"]], [expected[:, :3], expected[:, 3:]], 1e-3, 1e-4)


@pytest.mark.parametrize("name", ["genai", "genai in 4 bits"])
def test_onnxruntime_genai_generates_from_a_saved_folder(built, name, tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    model, prompt = tuned(built(name)[0]), ids(5)[:1]
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "genai_config.json").read_text())["search"]["repetition_penalty"] == 1.5
    theirs = genai.Model(str(tmp_path))
    parameters = genai.GeneratorParams(theirs)
    parameters.set_search_options(max_length=10)
    generator = genai.Generator(theirs, parameters)
    generator.append_tokens(prompt.numpy())
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == model.generate(prompt, max_length=10)[0].tolist()


def test_the_folder_is_whole_after_its_source_is_gone(built, tmp_path):
    source = shutil.copytree(built("bert")[0], tmp_path / "source")
    save_tokenizer(source)
    config = json.loads((source / "config.json").read_text()) | {"of_another_runtime": 1}
    (source / "config.json").write_text(json.dumps(config))
    model, names = tuned(source), set(Folder(source).names)
    shutil.rmtree(source)
    model.config.hidden_dropout_prob = 0.5
    model.save_pretrained(tmp_path / "saved")
    assert set(Folder(tmp_path / "saved").names) == names and "onnx/model.onnx" in names
    assert json.loads((tmp_path / "saved/config.json").read_text()) == config | {"hidden_dropout_prob": 0.5}
    torch.testing.assert_close(dict(onnx_mps.from_pretrained(tmp_path / "saved")(ids(4))), dict(model(ids(4))))


@pytest.mark.parametrize("name", ["gpt2", "t5", "masked"])
@pytest.mark.long
def test_added_tokens_are_used_and_saved(built, name, tmp_path):
    model = opened(built(name)[0])
    model.resize_token_embeddings(70, mean_resizing=False)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.save_pretrained(tmp_path)
    reopened, batch = onnx_mps.from_pretrained(tmp_path), {"input_ids": ids(4) + 6, "labels": ids(4) + 6}
    assert reopened.config.vocab_size == model(**batch).logits.shape[2] == 70
    torch.testing.assert_close(reopened(**batch).logits, model(**batch).logits)


@pytest.mark.long
def test_a_head_of_the_users_own_is_exported(built, tmp_path):
    model = opened(built("classifier")[0])
    model.classifier = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    model.save_pretrained(tmp_path)
    reopened = onnx_mps.from_pretrained(tmp_path)
    torch.testing.assert_close(reopened(ids(5)[:1]).logits, model(ids(5)[:1]).logits)
    assert reopened.config.num_labels == 4


def test_a_new_head_is_saved_beside_num_logits_to_keep(tmp_path):
    decoder = original("GPT2LMHeadModel", **SIZES, **TOKENS, n_positions=64)

    def call(num_logits_to_keep, **given):
        states = decoder.transformer(**given, use_cache=False).last_hidden_state
        return decoder.lm_head(states[:, -num_logits_to_keep:])

    inputs = {"input_ids": ids(5), "attention_mask": mask(5), "num_logits_to_keep": torch.tensor(2)}
    export(decoder, call, inputs, ["logits"], tmp_path / "source/model.onnx")
    save_configs(decoder, tmp_path / "source")
    model, (words, width) = onnx_mps.from_pretrained(tmp_path / "source"), decoder.lm_head.weight.shape
    model.lm_head = decoder.lm_head = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(width, words))
    model.save_pretrained(tmp_path / "saved")
    for kept in (0, 3):
        inputs = {"input_ids": ids(4), "attention_mask": mask(4), "num_logits_to_keep": torch.tensor(kept)}
        feeds, expected = {name: x.numpy() for name, x in inputs.items()}, call(**inputs).detach().numpy()
        assert_same([expected], run_onnxruntime(tmp_path / "saved/model.onnx", feeds), 1e-4, 1e-4)


def test_links_are_replaced_and_a_tokenizer_is_kept(built, tmp_path):
    source = shutil.copytree(built("gpt2")[0], tmp_path / "blobs")
    save_tokenizer(source)
    before, target = {path: path.read_bytes() for path in source.iterdir()}, tmp_path / "snapshot"
    target.mkdir()
    for name in ("model.onnx", "config.json"):
        (target / name).symlink_to(source / name)
    (target / "tokenizer.json").write_text("the user's")
    tuned(source).save_pretrained(target)
    assert before == {path: path.read_bytes() for path in source.iterdir()}
    assert (target / "tokenizer.json").read_text() == "the user's"


def test_a_model_that_cannot_be_saved_changes_nothing(built, tmp_path):
    model = opened(built("t5")[0])
    model.lm_head.register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(onnx_mps.SaveError):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_large_weights_go_where_the_hubs_runtimes_look(built, tmp_path, monkeypatch):
    monkeypatch.setattr("onnx_mps.export.writing.LARGEST_SINGLE_FILE", 0)
    model = tuned(built("t5")[0], "decoder_model.onnx")
    model.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.glob("*data")} == {"encoder_model.onnx_data", "decoder_model.onnx_data"}
    reopened = onnx_mps.from_pretrained(tmp_path)
    assert reopened.generate(ids(4), max_new_tokens=4).tolist() == model.generate(ids(4), max_new_tokens=4).tolist()
