"""`generate` gives the tokens of the model that the files were exported from."""

import copy

import pytest
import torch
import transformers
from transformers import BatchEncoding, StaticCache

import onnx_mps
from onnx_mps.integrations.transformers.positions import Numbering, find_numbering
from tests.support.devices import presenting_if_virtual
from tests.support.folders import ids, opened

DECODERS = [
    "gpt2",
    "gpt2 in two files",
    "gpt2 without a cache",
    "genai",
    "genai in 4 bits",
    "genai with a window",
    "genai with only the last logits",
]
SEARCHES = {
    "greedy": {},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "without a cache": {"use_cache": False},
}


def left_padded():
    mask = torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])
    return {"input_ids": ids(6) * mask, "attention_mask": mask}


def assert_same_tokens(model, original, batch, **options):
    options = {"max_new_tokens": 6, "min_new_tokens": 6} | options
    ours = model.generate(**BatchEncoding(dict(batch)).to(model.device), **options)
    assert ours.tolist() == original.generate(**batch, **options).tolist()


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", DECODERS)
def test_left_padded_batches(built, name, search, device):
    folder, original = built(name)
    assert_same_tokens(opened(folder).to(device), original, left_padded(), **SEARCHES[search])


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("file_name", ["decoder_model_merged.onnx", "decoder_model.onnx"], ids=["merged", "split"])
@pytest.mark.parametrize("name", ["t5", "whisper"])
@pytest.mark.long
def test_encoder_decoders(built, name, file_name, device):
    folder, original = built(name)
    torch.manual_seed(0)
    batch = left_padded() if name == "t5" else {"input_features": torch.randn(2, 8, 20)}
    for trainable in (True, False):
        model = opened(folder, file_name, trainable=trainable).to(device)
        assert_same_tokens(model, original, batch)
        assert_same_tokens(model, original, batch, num_beams=2)


@pytest.mark.parametrize("name", ["gpt2", "genai", "genai with a window"])
@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "top_k": 8}, {"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 4}],
    ids=["sampling", "lookup", "chunks"],
)
def test_other_searches(built, name, options):
    folder, original = built(name)
    model, prompt, found = opened(folder, trainable=False), ids(3)[:1].repeat(1, 3), []
    for each in (model, original):
        torch.manual_seed(0)
        found.append(each.generate(prompt, max_new_tokens=8, **options).tolist())
    assert found[0] == found[1]


def test_a_streamer_gets_every_token(built, device):
    class Collector(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    streamer, model = Collector(), opened(built("genai")[0]).to(device)
    tokens = model.generate(ids(4)[:1].to(device), max_new_tokens=5, streamer=streamer)
    assert streamer == [*tokens[0].tolist(), "end"]


@pytest.mark.parametrize("name", ["gpt2", "genai"])
def test_a_conversation_continues_from_its_cache(built, name, device):
    """The second turn is padded too, so the mask has holes."""
    folder, original = built(name)
    model, first = opened(folder).to(device), BatchEncoding(left_padded()).to(device)
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    turn = model.generate(**first, **options, return_dict_in_generate=True)
    assert turn.cache.layers[0].keys.device.type == device
    for length in (3, 4):
        mask = torch.cat([first.attention_mask.cpu(), torch.ones(2, 4 + length, dtype=torch.long)], 1)
        mask[1, -length] = 0
        batch = {"input_ids": torch.cat([turn.sequences.cpu(), ids(length)], 1), "attention_mask": mask}
        ours = model.generate(**BatchEncoding(dict(batch)).to(device), cache=copy.deepcopy(turn.cache), **options)
        assert ours.tolist() == original.generate(**batch, **options).tolist()


def test_several_tokens_behind_an_encoder_decoders_cache(built):
    folder, original = built("t5")
    model, text, answer = opened(folder), ids(6), ids(5)
    cache = model(text, decoder_input_ids=answer[:, :2]).cache
    ours = model(text, decoder_input_ids=answer[:, 2:], cache=cache, output_hidden_states=True)
    theirs = original(text, decoder_input_ids=answer, output_hidden_states=True)
    expected = [x[:, 2:] for x in (theirs.logits, *theirs.decoder_hidden_states)]
    torch.testing.assert_close([ours.logits, *ours.decoder_hidden_states], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "genai in 4 bits", "genai with a window", "t5"])
@pytest.mark.long
def test_a_step_neither_waits_nor_uploads(built, name, counts):
    model = opened(built(name)[0], trainable=False).to("mps")
    prompt, token = ids(4).to("mps"), ids(1).to("mps")
    arguments = {"input_ids": prompt, "decoder_input_ids": token} if name == "t5" else {"input_ids": token}
    with torch.no_grad():
        cache = model(**arguments).cache
        model(**arguments, cache=cache)
        counts.clear()
        model(**arguments, cache=cache)
    assert cache.get_seq_length() == 3
    assert not counts.waits and not counts.uploads


def test_generate_appends_in_place_to_its_own_cache_only(built, counts):
    model, storages = opened(built("genai")[0]).to("mps"), []
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "return_dict_in_generate": True}
    first = model.generate(ids(4).to("mps"), **options)
    given = first.cache.layers[0].keys
    expected = given.cpu()
    model.register_forward_hook(lambda _, __, output: storages.append(output.cache.layers[0].keys.untyped_storage()))
    model.generate(first.sequences, cache=first.cache, **options)
    assert len(storages) == 4 and all(storage is storages[0] for storage in storages)
    assert storages[0] is not given.untyped_storage() and torch.equal(given.cpu(), expected)


@pytest.mark.parametrize("version", ["2.14", "2.15"])
def test_a_windows_empty_buffer_grows_on_older_torch(built, version, mps_device):
    folder, original = built("genai with a window")
    with presenting_if_virtual(torch=version):
        assert_same_tokens(opened(folder).to("mps"), original, {"input_ids": ids(5)})


def test_padding_that_a_file_would_count_as_positions_is_refused(built):
    folder, original = built("gpt2 without positions")
    model = opened(folder)
    assert_same_tokens(model, original, {"input_ids": ids(5)})
    with pytest.raises(onnx_mps.InputError, match="position_ids"):
        model.generate(**left_padded(), max_new_tokens=2)


def test_what_a_file_cannot_do_is_refused(built):
    model = opened(built("gpt2")[0])
    with pytest.raises(onnx_mps.InputError, match="DynamicCache"):
        model(ids(3), cache=StaticCache(model.config, max_cache_len=8))
    with pytest.raises(onnx_mps.InputError, match="output_attentions"):
        model(ids(3), output_attentions=True)
    with pytest.raises(onnx_mps.InputError, match="no input for 'token_type_ids'"):
        model(ids(3), token_type_ids=ids(3))
    with pytest.raises(onnx_mps.InputError, match="3 cached and 1 new"):
        model(ids(1), attention_mask=torch.ones(2, 1, dtype=torch.long), cache=model(ids(3)).cache)


def test_a_plain_load_of_a_decoder_points_here(built):
    with pytest.raises(onnx_mps.InputError, match=r"(?s)Missing input 'past_key_values.0.key'.*from_pretrained"):
        onnx_mps.load(built("gpt2")[0] / "model.onnx")(ids(3))


@pytest.mark.parametrize(
    ("name", "numbering"),
    [
        *((name, Numbering(counts_padding=True)) for name in ("gpt2", "gpt_neo", "gpt_bigcode", "xglm")),
        *((name, Numbering()) for name in ("llama", "gptj", "falcon", "t5")),
        ("opt", Numbering(first=0)),
        ("roberta", Numbering(first=2)),
    ],
)
def test_the_original_shows_how_it_numbers_positions(name, numbering):
    assert find_numbering(transformers.AutoConfig.for_model(name)) == numbering


def test_an_encoder_decoder_takes_an_assistant(built):
    folder, original = built("t5")
    found = opened(folder).generate(ids(5)[:1], assistant_model=opened(folder), max_new_tokens=5)
    assert found.tolist() == original.generate(ids(5)[:1], max_new_tokens=5).tolist()
