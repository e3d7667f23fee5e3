"""With a config.json, a model drops what its original drops: under one seed, both give the same training step."""

import copy
import pickle
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import onnx_mps
from tests.support import folders
from tests.support.folders import SIZES, ids, mask, opened

TEXT = {"input_ids": ids(5), "attention_mask": mask(5)}
BERT = SIZES | {"intermediate_size": 48}
BART = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
        (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))}  # fmt: skip
RELATIVE = {"relative_attention": True, "position_buckets": 8, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
ENCODERS = {
    "BertForSequenceClassification": BERT,
    "BertForTokenClassification": BERT,
    "RobertaForSequenceClassification": BERT,
    "DistilBertForSequenceClassification": SIZES | {"hidden_dim": 48},
    "MPNetModel": BERT,
    "AlbertForSequenceClassification": BERT | {"embedding_size": 8, "hidden_dropout_prob": 0.1},
    "DebertaV2ForSequenceClassification": BERT | {"pooler_hidden_size": 32} | RELATIVE,
    "ModernBertModel": BERT | folders.TOKENS | {"cls_token_id": 1, "sep_token_id": 2, "attention_dropout": 0.1},
    "T5EncoderModel": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    "ViTForImageClassification": BERT | {"image_size": 16, "patch_size": 8, "hidden_dropout_prob": 0.1},
}
OFTEN = ("BertForSequenceClassification", "DistilBertForSequenceClassification", "T5EncoderModel")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    @cache
    def build(name="BertForSequenceClassification", dynamo=False):
        model, folder = folders.original(name, **ENCODERS[name]), tmp_path_factory.mktemp("model")
        inputs = {"pixel_values": torch.randn(2, 3, 16, 16)} if name.startswith("ViT") else TEXT
        outputs = ["logits" if "For" in name else "last_hidden_state"]
        if dynamo:
            torch.onnx.export(model, (), folder / "model.onnx", kwargs=inputs, output_names=outputs, verbose=False)
        else:
            folders.export(model, lambda **given: model(**given)[0], inputs, outputs, folder / "model.onnx")
        folders.save_configs(model, folder)
        return folder, model, inputs

    return build


def training_result(model, inputs):
    torch.manual_seed(1)
    try:
        return model.train()(**inputs)[0]
    finally:
        model.eval()


def assert_drops_alike(ours, original, inputs):
    expected, undropped = training_result(original, inputs), original(**inputs)[0]
    assert not torch.allclose(expected, undropped, atol=1e-2)
    assert_close(training_result(ours, inputs), expected, atol=1e-3, rtol=1e-3)
    assert_close(ours(**inputs)[0], undropped, atol=1e-3, rtol=1e-3)


def rates(model):
    return {path: layer.p for path, layer in model.named_modules() if type(layer) is nn.Dropout}


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in OFTEN else pytest.mark.slow) for n in ENCODERS])
def test_an_encoder_drops_what_its_original_drops(encoder, name):
    folder, original, inputs = encoder(name)
    assert_drops_alike(ours := opened(folder), original, inputs)
    never_called = {"albert.encoder.albert_layer_groups.0.albert_layers.0.dropout"}
    assert rates(original).keys() - never_called <= rates(ours).keys()


@pytest.mark.slow
def test_the_dynamo_exporters_file_does_too(encoder):
    folder, original, inputs = encoder(dynamo=True)
    assert_drops_alike(ours := opened(folder), original, inputs)
    assert rates(ours) == rates(original)


def test_a_model_that_is_opened_in_inference_mode_has_them_too(encoder):
    folder, original, _ = encoder()
    with torch.inference_mode():
        assert rates(onnx_mps.from_pretrained(folder)) == rates(original)


def test_attention_that_is_not_fused_does_too(encoder):
    folder, original, inputs = encoder()
    assert_drops_alike(opened(folder, optimize=False), original, inputs)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_decoder_does_too(built, name):
    folder, original = built(name)
    inputs = {"input_ids": ids(5)} | ({"decoder_input_ids": ids(4)} if name == "t5" else {})
    assert_drops_alike(opened(folder), original, inputs)


@pytest.mark.slow
def test_dropout_by_function_comes_back_as_layers(tmp_path, monkeypatch):
    settings = {"vocab_size": 64, "d_model": 32, "attention_dropout": 0.2, "activation_dropout": 0.3}
    original = folders.original("BartForConditionalGeneration", **BART, **settings)
    folders.encoder_decoder_folder(tmp_path, original)
    ours = onnx_mps.from_pretrained(tmp_path)
    assert set(rates(ours).values()) == {0.1, 0.2, 0.3}
    monkeypatch.setattr(torch, "rand", lambda *_: torch.tensor(1.0))  # the original also draws for LayerDrop
    assert_drops_alike(ours, original, {"input_ids": ids(5), "decoder_input_ids": ids(4)})


@pytest.mark.long
def test_the_layers_set_the_rates_also_in_a_copy(encoder, device):
    folder, original, inputs = encoder()
    ours = opened(folder)
    assert_drops_alike(pickle.loads(pickle.dumps(ours)), original, inputs)
    ours = copy.deepcopy(ours).to(device)
    undropped = ours(**inputs).logits
    for path in rates(ours):
        ours.get_submodule(path).p = 0.0
    assert_close(training_result(ours, inputs), undropped)
    ours.bert.encoder.layer[0].attention.self.dropout.p = 0.5
    dropped = training_result(ours, inputs)
    assert not torch.allclose(dropped, undropped)
    dropped.sum().backward()


def test_the_saved_file_has_none(encoder, tmp_path):
    folder, original, inputs = encoder()
    ours = opened(folder).train()
    ours.save_pretrained(tmp_path)
    assert b"Dropout" not in (tmp_path / "model.onnx").read_bytes()
    assert_drops_alike(onnx_mps.from_pretrained(tmp_path), original, inputs)
    assert onnx_mps.check_parity(ours.eval().onnx_module).ok


def test_the_padding_row_does_not_train(encoder):
    ours = opened(encoder()[0])
    ours(input_ids=torch.tensor([[0, 5, 0]])).logits.sum().backward()
    gradient = ours.get_input_embeddings().weight.grad
    assert gradient[5].any() and not gradient[0].any()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "ResNetForImageClassification",
            {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"},
        ),
        (
            "SegformerForSemanticSegmentation",
            {
                "hidden_sizes": [4, 8],
                "depths": [1, 1],
                "num_attention_heads": [1, 1],
                "num_encoder_blocks": 2,
                "decoder_hidden_size": 4,
            },
        ),
        pytest.param(
            "EfficientNetForImageClassification",
            {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128, "image_size": 32},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "MobileNetV2ForImageClassification", {"depth_multiplier": 0.1, "image_size": 32}, marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.long
def test_a_network_with_folded_batch_norms_has_its_originals_keys(name, settings, tmp_path):
    original, inputs = folders.original(name, **settings), {"pixel_values": torch.randn(4, 3, 32, 32)}
    folders.export(original, lambda **given: original(**given)[0], inputs, ["logits"], tmp_path / "model.onnx")
    folders.save_configs(original, tmp_path)
    ours = onnx_mps.from_pretrained(tmp_path)
    assert_close(ours(**inputs).logits, original(**inputs).logits, atol=1e-3, rtol=1e-3)
    training_result(ours, inputs).sum().backward()
    torch.optim.SGD(ours.parameters(), lr=1e-3).step()
    original.load_state_dict(ours.state_dict())
    ours.save_pretrained(tmp_path / "saved")
    for each in (original, onnx_mps.from_pretrained(tmp_path / "saved")):
        assert_close(each(**inputs).logits, ours(**inputs).logits, atol=1e-3, rtol=1e-3)

    old = onnx_mps.load(tmp_path / "model.onnx", batch_norms=False)
    ours.load_state_dict(old.state_dict(prefix="onnx_module."))  # as format 2 stored it
    assert_close(ours(**inputs).logits, old(**inputs), atol=1e-3, rtol=1e-3)
