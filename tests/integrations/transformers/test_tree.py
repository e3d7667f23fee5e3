"""The model has the original's class, paths and shapes, so weights and adapters cross between the two."""

import copy
import pickle
import shutil
import warnings

import onnx
import peft
import pytest
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import onnx_mps
from onnx_mps.integrations.transformers.dry_runs import DryRun
from onnx_mps.integrations.transformers.original import build_original, scales_embeddings
from tests.support.folders import (
    SIZES,
    TOKENS,
    WIDTH,
    encoder_decoder_folder,
    export,
    ids,
    mask,
    mbart,
    opened,
    original,
    save_configs,
)
from tests.support.whole_folders import SOUND, TEXT, VISION, embedding_file, noise, one_pass_folder

CLOSE = {"rtol": 1e-3, "atol": 2e-4}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def pair(built, name, **options):
    folder, source = built(name)
    return opened(folder, **options), copy.deepcopy(source)


def nudge(model, only=""):
    torch.manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if only in name:
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def logits(model):
    answer = {"decoder_input_ids": ids(3)} if model.config.is_encoder_decoder else {}
    return model.eval()(noise(2, 8, 20) if model.config.model_type == "whisper" else ids(6), **answer).logits


def shapes(model):
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "name", ["classifier", "masked", "gpt2", "llama", "genai", "t5", "whisper", "roberta", "mbart"]
)
def test_states_cross_both_ways(built, name):
    ours, theirs = pair(built, name)
    assert isinstance(ours, type(theirs)) and shapes(ours) == shapes(theirs)
    theirs.load_state_dict(nudge(ours).state_dict())
    torch.testing.assert_close(logits(theirs), logits(ours), **CLOSE)
    ours.load_state_dict(nudge(theirs).state_dict())
    torch.testing.assert_close(logits(ours), logits(theirs), **CLOSE)


SWIN = {"image_size": 8, "patch_size": 2, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4}


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize(
    ("name", "settings", "unread"),
    [
        ("Dinov2ForImageClassification", VISION, ["dinov2.embeddings.mask_token"]),
        ("SwinForImageClassification", SWIN, []),
        ("Wav2Vec2ForCTC", SOUND, ["wav2vec2.masked_spec_embed"]),
        ("BeitForImageClassification", VISION | {"use_relative_position_bias": True}, []),
    ],
)
@pytest.mark.long
def test_weights_that_the_exporter_has_cut_or_joined_cross_too(name, settings, unread, tmp_path):
    theirs, side = original(name, **settings), settings.get("image_size")
    batch = {theirs.main_input_name: noise(2, 3, side, side) if side else noise(2, 1000)}
    ours = onnx_mps.from_pretrained(one_pass_folder(tmp_path, theirs, batch) and tmp_path)
    assert theirs.load_state_dict(nudge(ours).state_dict(), strict=False) == (unread, [])
    torch.testing.assert_close(theirs(**batch).logits, ours(**batch).logits, **CLOSE)
    assert ours.load_state_dict(nudge(theirs).state_dict(), strict=False) == ([], unread)
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, **CLOSE)


ONE_LAYER = TEXT | {"num_hidden_layers": 1}
STAGE = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic", "out_features": ["stage1"]}
DETR = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
DETR |= {"backbone_config": {"model_type": "resnet", **STAGE}, "d_model": 16, "num_queries": 3}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("NemotronForCausalLM", ONE_LAYER | TOKENS | {"num_key_value_heads": 4, "use_cache": False}),  # 1 + weight
        ("ConvBertForSequenceClassification", ONE_LAYER | {"embedding_size": WIDTH}),  # a column, held twice
        ("PoolFormerForImageClassification", {"depths": [1] * 4, "hidden_sizes": [8] * 4}),  # two scales in a block
        ("DetrForObjectDetection", DETR),  # frozen BatchNorms, and a table that is only repeated
    ],
)
@pytest.mark.long
def test_weights_that_have_lost_their_name_or_shape_cross_and_train_as_the_originals(name, settings, tmp_path):
    theirs = original(name, **settings).requires_grad_(True)
    for buffer in (buffer for key, buffer in theirs.named_buffers() if "normalization" in key):
        buffer.uniform_(0.5, 1)
    is_text = theirs.main_input_name == "input_ids"
    batch = {"input_ids": ids(5), "attention_mask": mask(5)} if is_text else {"pixel_values": noise(2, 3, 32, 32)}
    one_pass_folder(tmp_path, theirs, batch, ["logits", "pred_boxes"] if name.startswith("Detr") else ["logits"])
    ours = onnx_mps.from_pretrained(tmp_path)
    assert shapes(ours) == shapes(theirs)
    theirs.load_state_dict(nudge(ours).state_dict())
    for each in (ours, theirs):
        each(**batch).logits.square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, **CLOSE)
    ours.load_state_dict(nudge(theirs).state_dict())
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, **CLOSE)

    # Earlier releases stored these tensors as `load` has them.
    old = nudge(onnx_mps.load(tmp_path / "model.onnx"))
    for weight in old.parameters():
        weight.grad = weight.detach().clone()
    (stored := torch.optim.SGD(old.parameters(), lr=0.0, momentum=0.9)).step()
    resumed = torch.optim.SGD(ours.parameters())
    ours.load_state_dict(old.state_dict())
    resumed.load_state_dict(stored.state_dict())
    assert all(resumed.state[weight]["momentum_buffer"].equal(weight) for weight in ours.parameters())
    torch.testing.assert_close(ours(**batch).logits, torch.utils._pytree.tree_leaves(old(**batch))[0], **CLOSE)


@pytest.mark.long
def test_barts_bias_for_the_logits_crosses_although_it_has_become_the_heads(tmp_path):
    sizes = {key: size for key, size in mbart().config.to_dict().items() if key.startswith(("encoder_", "decoder_"))}
    theirs = original("BartForConditionalGeneration", **sizes, vocab_size=64, d_model=WIDTH, max_position_embeddings=16)
    theirs.final_logits_bias.normal_()
    encoder_decoder_folder(tmp_path, theirs)
    ours = onnx_mps.from_pretrained(tmp_path)
    assert shapes(ours) == shapes(theirs)
    theirs.load_state_dict(nudge(ours).state_dict())
    torch.testing.assert_close(logits(theirs), logits(ours), **CLOSE)
    theirs.final_logits_bias.normal_()
    ours.load_state_dict(state := theirs.state_dict())
    torch.testing.assert_close(logits(ours), logits(theirs), **CLOSE)
    state["lm_head.bias"] = state.pop("final_logits_bias")[0] + 1  # as earlier releases stored it
    ours.load_state_dict(state)
    torch.testing.assert_close(logits(ours), logits(theirs) + 1, **CLOSE)

    tuned = nudge(peft.get_peft_model(ours, peft.LoraConfig(target_modules=["q_proj"], bias="all")), "lm_head.bias")
    tuned.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(onnx_mps.from_pretrained(tmp_path), tmp_path / "adapter")
    torch.testing.assert_close(again.lm_head.bias, tuned.lm_head.bias)


def test_a_dry_run_leaves_no_meta_tensor_in_the_classs_cache():
    kind = transformers.BeitModel
    config = kind.config_class(**VISION | {"image_size": 40}, use_relative_position_bias=True)
    assert DryRun(build_original(kind, config), {"pixel_values": torch.empty(1, 3, 40, 40)}).output
    assert not kind(config).layers[0].relative_position_bias.generate_relative_position_index((5, 5)).is_meta


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("direction", [1, -1], ids=["from ours", "from the original"])
@pytest.mark.parametrize(
    ("name", "task"),
    [("classifier", "SEQ_CLS"), ("gpt2", "CAUSAL_LM"), ("genai in 4 bits", "CAUSAL_LM"), ("t5", "SEQ_2_SEQ_LM")],
)
def test_adapters_cross_both_ways(built, name, task, direction, tmp_path):
    source, target = pair(built, name)[::direction]
    tuned = nudge(peft.get_peft_model(source, peft.LoraConfig(task_type=task, target_modules="all-linear")), "default")
    tuned.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(target, tmp_path)), logits(tuned), **CLOSE)


def test_an_adapter_beside_the_graphs_is_never_left_out_unasked_and_can_be_applied(built, tmp_path):
    folder, model = shutil.copytree(built("gpt2")[0], tmp_path / "model"), pair(built, "gpt2")[0]
    tuned = nudge(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")), "default")
    tuned.save_pretrained(folder)
    with pytest.raises(onnx_mps.InputError, match=r"ignore_adapter=True.*PeftModel\.from_pretrained"):
        onnx_mps.from_pretrained(folder)
    base = onnx_mps.from_pretrained(folder, ignore_adapter=True)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, folder)), logits(tuned))


@pytest.mark.parametrize("has_embedding_graph", [False, True])
@pytest.mark.long
def test_a_scaled_embedding_gives_and_takes_the_originals_rows(tmp_path, has_embedding_graph, gpu):
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16, "use_cache": False}
    theirs = original("Gemma2ForCausalLM", **SIZES | {"num_hidden_layers": 1}, **TOKENS, **sizes)
    table, tokens = theirs.get_input_embeddings(), {"input_ids": ids(5)}
    embedded, name = {"inputs_embeds": table(ids(5)).detach()}, "model.onnx"
    if has_embedding_graph:
        embedding_file(theirs, tmp_path / "embed_tokens.onnx")
        name = "decoder_model_merged.onnx"
    inputs = (embedded if has_embedding_graph else tokens) | {"attention_mask": mask(5)}
    export(theirs, lambda **given: theirs(**given).logits, inputs, ["logits"], tmp_path / name)
    save_configs(theirs, tmp_path)
    ours = pickle.loads(pickle.dumps(onnx_mps.from_pretrained(tmp_path)))
    torch.testing.assert_close(ours.get_input_embeddings()(ids(5)), embedded["inputs_embeds"])
    torch.testing.assert_close(ours(**embedded).logits, theirs(**embedded).logits, **CLOSE)
    assert ours.generate(ids(3), max_new_tokens=2).equal(theirs.generate(ids(3), max_new_tokens=2))
    torch.testing.assert_close(ours.to(gpu)(ids(5).to(gpu)).logits.cpu(), theirs(**tokens).logits, **CLOSE)

    prompted = peft.get_peft_model(theirs, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    prompted.save_pretrained(tmp_path / "prompt")
    crossed = peft.PeftModel.from_pretrained(ours.cpu(), tmp_path / "prompt", torch_device="cpu")
    torch.testing.assert_close(logits(crossed), logits(prompted), **CLOSE)


@pytest.mark.parametrize("change", ["adapted", "resized", "replaced", "quantised and adapted"])
@pytest.mark.long
def test_a_scaled_embedding_is_saved(built, change, tmp_path):
    folder = shutil.copytree(built("gemma")[0], tmp_path / "source")
    if change.startswith("quantised"):
        quantize_dynamic(folder / "model.onnx", folder / "model.onnx", op_types_to_quantize=["Gather"])
    ours = onnx_mps.from_pretrained(folder)
    if change.endswith("adapted"):
        nudge(peft.get_peft_model(ours, peft.LoraConfig(target_modules=["embed_tokens"])), "lora_")
    elif change == "resized":
        ours.resize_token_embeddings(70, mean_resizing=False)
    else:
        ours.set_input_embeddings(nn.Embedding(64, WIDTH))  # which scales nothing, as it would in the original
    assert change == "replaced" or ours.get_input_embeddings()(ids(5)).std() > 0.8
    ours.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logits(onnx_mps.from_pretrained(tmp_path / "saved")), logits(ours), **CLOSE)


def test_inputs_embeds_are_refused_where_the_scale_stays_behind_the_layer(built):
    with pytest.raises(onnx_mps.InputError, match="scales its token embeddings"):
        pair(built, "gemma", trainable=False)[0](inputs_embeds=noise(2, 5, WIDTH))


@pytest.mark.long
def test_inputs_embeds_are_scaled_where_the_original_scales_them(tmp_path):
    """Marian's encoder takes them as they are, and its decoder scales them."""
    sizes = {key: size for key, size in mbart().config.to_dict().items() if key.startswith(("encoder_", "decoder_"))}
    sizes |= {"vocab_size": 64, "d_model": WIDTH, "decoder_start_token_id": 0, "max_position_embeddings": 16}
    theirs = encoder_decoder_folder(tmp_path, original("MarianMTModel", **sizes, **TOKENS, scale_embedding=True))
    ours, given = onnx_mps.from_pretrained(tmp_path), {"inputs_embeds": noise(2, 6, WIDTH)}
    for answer in ({"decoder_input_ids": ids(3)}, {"decoder_inputs_embeds": noise(2, 3, WIDTH)}):
        torch.testing.assert_close(ours(**given, **answer).logits, theirs(**given, **answer).logits, **CLOSE)
    assert ours.generate(**given, max_new_tokens=3).equal(theirs.generate(**given, max_new_tokens=3))


def test_inputs_embeds_are_refused_where_the_scale_depends_on_the_ids(tmp_path):
    theirs = original("EsmForMaskedLM", **ONE_LAYER, token_dropout=True, pad_token_id=1, mask_token_id=2)
    one_pass_folder(tmp_path, theirs, {"input_ids": ids(5), "attention_mask": mask(5)})
    with pytest.raises(onnx_mps.InputError, match="scales its token embeddings"):
        onnx_mps.from_pretrained(tmp_path)(inputs_embeds=noise(2, 5, WIDTH))


@pytest.mark.parametrize("name", ["BartModel", "MarianModel"])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_scale_of_one_is_no_scale(name, is_scaled):
    kind = getattr(transformers, name)
    config = kind.config_class(encoder_layers=1, decoder_layers=1, scale_embedding=is_scaled)
    assert scales_embeddings(build_original(kind, config)) == is_scaled


def test_weights_that_fit_nothing_are_an_error(built, tmp_path):
    """The adapter is for the backbone alone, whose keys lack `bert.`."""
    peft.get_peft_model(pair(built, "bert")[1], peft.LoraConfig()).save_pretrained(tmp_path)
    model = pair(built, "classifier")[0]
    with pytest.raises(onnx_mps.InputError, match="None of these weights fits"):
        model.load_state_dict(built("gpt2")[1].state_dict(), strict=False)
    with pytest.raises(onnx_mps.InputError, match=r"None of these weights fits.*lora_"):
        peft.PeftModel.from_pretrained(model, tmp_path)


@pytest.mark.parametrize(("name", "adapted"), [("gpt2", False), ("gpt2", True), ("genai in 4 bits", True)])
@pytest.mark.long
def test_a_checkpoint_opens_in_the_original_class_and_resumes(built, name, adapted, tmp_path):
    def fresh():
        model = pair(built, name)[0]
        if adapted:
            model.add_adapter(peft.LoraConfig(target_modules="all-linear"))
        return model

    ours, theirs = nudge(fresh(), "lora_" if adapted else ""), built(name)[1]
    transformers.Trainer(ours, transformers.TrainingArguments(tmp_path, use_cpu=True)).save_model()
    reopened = type(theirs).from_pretrained(tmp_path, config=theirs.config, generation_config=theirs.generation_config)
    torch.testing.assert_close(logits(reopened), logits(ours), **CLOSE)
    resumed = fresh()
    resumed.load_state_dict(transformers.modeling_utils.load_state_dict(str(tmp_path / "model.safetensors")))
    torch.testing.assert_close(logits(resumed), logits(ours))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["classifier", "tagger", "gpt2", "gpt2 in two files", "genai", "llava"])
def test_base_model_and_hidden_states(built, name, gpu):
    ours, theirs = pair(built, name)
    real = mask(6) if name in ("classifier", "tagger") else mask(6).flip(1)
    batch = {"input_ids": ids(6), "attention_mask": real}
    on_device = {key: value.to(gpu) for key, value in batch.items()}
    ours.to(gpu)
    for inner, fields in (
        (lambda model: model.base_model, ["last_hidden_state", "pooler_output"]),
        (lambda model: model, ["logits", "hidden_states"]),
    ):
        wish = {"output_hidden_states": "hidden_states" in fields}
        found, expected = inner(ours)(**on_device, **wish), inner(theirs)(**batch, **wish)
        for field in (field for field in fields if field in expected):
            results = (
                output[field] if isinstance(output[field], tuple) else [output[field]] for output in (found, expected)
            )
            for x, y in zip(*results, strict=True):
                rows = real == 1 if x.ndim == 3 else slice(None)
                torch.testing.assert_close(x.cpu()[rows], y[rows], **CLOSE)
    assert not any(module._forward_hooks for module in ours.onnx_module.modules())


def test_hidden_states_in_inference_mode(built):
    with torch.inference_mode():
        found, expected = (each(ids(6), output_hidden_states=True).hidden_states for each in pair(built, "classifier"))
    torch.testing.assert_close(found, expected, **CLOSE)


def test_an_encoder_decoders_hidden_states(built):
    ours, theirs = (each(ids(6), decoder_input_ids=ids(3), output_hidden_states=True) for each in pair(built, "t5"))
    for field in ("encoder_hidden_states", "decoder_hidden_states"):
        torch.testing.assert_close(ours[field], theirs[field], **CLOSE)


def test_a_decoders_backbone_does_not_run_its_head(built):
    model, calls = pair(built, "llama")[0], []
    model.get_output_embeddings().register_forward_hook(lambda *_: calls.append("head"))
    model.base_model(ids(4))
    assert not calls
    model(ids(4), labels=ids(4))
    assert calls == ["head"]


@pytest.mark.parametrize("name", ["classifier", "llama"])
def test_freezing_base_model_leaves_the_head(built, name):
    trained = []
    for model in pair(built, name):
        model.base_model.requires_grad_(False)
        trained.append([key for key, weight in model.named_parameters() if weight.requires_grad])
    assert trained[0] == trained[1] != []


def test_edits_reach_the_graph_and_come_back(built):
    model, seen = pair(built, "classifier")[0], []
    model.onnx_module.classifier = head = nn.Linear(WIDTH, 4)
    assert model.classifier is head and model.state_dict()["classifier.weight"].shape == (4, WIDTH)
    model.bert.register_forward_hook(lambda block, inputs, result: seen.append(result.shape))
    assert model(ids(4)).logits.shape == (2, 4) and seen == [(2, WIDTH)]
    with pytest.raises(onnx_mps.OnnxMpsError, match="stands for a part of a graph"):
        model.bert = nn.Identity()
    assert model.half().onnx_module.bert.embeddings.word_embeddings.weight.dtype == torch.float16
    assert model.train().onnx_module.training


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_graphs_of_its_own(built, duplicate):
    model, batch = pair(built, "llama")[0], {"input_ids": ids(5), "labels": ids(5)}
    loss = model(**batch).loss
    twin = duplicate(model)
    assert type(twin) is type(model) and twin(**batch).loss == loss
    assert nudge(twin)(**batch).loss != loss and model(**batch).loss == loss


def test_tools_take_the_model(built):
    torchinfo, model = pytest.importorskip("torchinfo"), pair(built, "classifier")[0]
    assert (
        torchinfo.summary(model, input_data=ids(4), verbose=0).total_params == built("classifier")[1].num_parameters()
    )
    assert onnx_mps.check_parity(model).ok


def test_num_labels_gives_a_new_head(built, tmp_path):
    ours, theirs = pair(built, "classifier", id2label=dict(enumerate("abcde")))
    assert ours.config.label2id["e"] == 4 and torch.equal(
        ours.bert.pooler.dense.weight, theirs.bert.pooler.dense.weight
    )
    ours(ids(4), labels=torch.tensor([4, 0])).loss.backward()
    assert ours.classifier.weight.grad.shape == (5, WIDTH)
    ours.save_pretrained(tmp_path)
    reopened = onnx_mps.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(reopened), logits(ours))
    assert reopened.config.id2label == ours.config.id2label
    torch.testing.assert_close(logits(pair(built, "classifier", num_labels=3)[0]), logits(theirs), **CLOSE)


@pytest.mark.parametrize("outputs", [["last_hidden_state"], ["last_hidden_state", "pooler_output"]])
@pytest.mark.long
def test_num_labels_makes_a_classifier_of_a_backbone(outputs, tmp_path):
    batch = {"input_ids": ids(5), "attention_mask": mask(5)}
    one_pass_folder(tmp_path / "source", original("BertModel", **TEXT), batch, outputs)
    ours = onnx_mps.from_pretrained(tmp_path / "source", num_labels=3)
    theirs = original("BertForSequenceClassification", **TEXT, num_labels=3)
    theirs.load_state_dict(nudge(ours).state_dict())
    torch.testing.assert_close(*(each(**batch, labels=torch.tensor([2, 0])).loss for each in (ours, theirs)), **CLOSE)
    ours.save_pretrained(tmp_path / "saved")
    reopened = onnx_mps.from_pretrained(tmp_path / "saved")
    assert shapes(reopened) == shapes(theirs) and reopened.config.num_labels == 3
    torch.testing.assert_close(logits(reopened), logits(theirs), **CLOSE)


@pytest.mark.sweep(every=4)
@pytest.mark.parametrize("name", ["masked", "roberta", "llama", "genai"])
@pytest.mark.long
def test_num_labels_makes_a_classifier_of_a_language_model(built, name, tmp_path):
    (ours, source), batch = pair(built, name, num_labels=3), {"input_ids": ids(5), "labels": torch.tensor([2, 0])}
    source.config.num_labels = 3
    theirs = transformers.AutoModelForSequenceClassification.from_config(source.config).eval()
    theirs.load_state_dict(ours.state_dict())
    theirs.base_model.load_state_dict(source.base_model.state_dict(), strict=False)
    torch.testing.assert_close(ours(**batch).loss, theirs(**batch).loss, **CLOSE)
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(onnx_mps.from_pretrained(tmp_path)), logits(theirs), **CLOSE)


@pytest.mark.parametrize("name", ["llama", "genai", "gpt2 without positions"])
def test_packed_samples_do_not_see_each_other(built, name, gpu):
    ours, theirs = pair(built, name)
    samples = [ids(length)[0] for length in (4, 1, 5)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x} for x in samples])
    found = ours.to(gpu)(**transformers.BatchEncoding(batch).to(gpu))
    expected = torch.cat([theirs(sample[None]).logits for sample in samples], 1)
    torch.testing.assert_close(found.logits.cpu(), expected, **CLOSE)
    loss = nn.functional.cross_entropy(expected[0, :-1], batch["labels"][0, 1:].cpu())
    torch.testing.assert_close(found.loss.cpu(), loss, **CLOSE)


def rename(path, change):
    """Give a file the names that another exporter would have."""
    file = onnx.load(path)
    stored = {tensor.name for tensor in file.graph.initializer}
    for tensor in file.graph.initializer:
        tensor.name = change(tensor.name)
    for node in file.graph.node:
        node.name = change(node.name)
        node.input[:] = [change(name) if name in stored else name for name in node.input]
    onnx.save(file, path)


def test_a_wrappers_prefix_is_dropped(built, tmp_path):
    """sentence-transformers exports its model as the first of a list of modules."""
    folder, theirs = shutil.copytree(built("bert")[0], tmp_path / "bert"), built("bert")[1]
    rename(
        folder / "onnx/model.onnx",
        lambda name: f"/0/auto_model{name}" if name[0] == "/" else name if "::" in name else f"0.auto_model.{name}",
    )
    assert shapes(onnx_mps.from_pretrained(folder)) == shapes(theirs)


def test_layers_that_an_optimiser_has_fused_are_in_the_backbone(built, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    folder, theirs = shutil.copytree(built("classifier")[0], tmp_path / "bert"), built("classifier")[1]
    path = str(folder / "model.onnx")
    optimize_model(path, "bert", 4, WIDTH, opt_level=0).save_model_to_file(path)
    ours = onnx_mps.from_pretrained(folder)
    assert shapes(ours) != shapes(theirs)
    torch.testing.assert_close(*(x(ids(4), output_hidden_states=True).hidden_states for x in (ours, theirs)), **CLOSE)
    ours.base_model.requires_grad_(False)
    assert [key for key, x in ours.named_parameters() if x.requires_grad] == ["classifier.weight", "classifier.bias"]


def test_names_of_an_older_transformers_become_todays(tmp_path):
    theirs = one_pass_folder(
        tmp_path, original("ViTForImageClassification", **VISION), {"pixel_values": noise(2, 3, 16, 16)}
    )

    def older(name):
        dot = "/" if name[0] == "/" else "."
        for new, old in {
            "layers.": "encoder/layer.", "q_proj": "attention/query", "k_proj": "attention/key",
            "v_proj": "attention/value", "o_proj": "output/dense", "mlp/fc1": "intermediate/dense",
            "mlp/fc2": "output/dense",
        }.items():  # fmt: skip
            name = name.replace(new.replace("/", dot), old.replace("/", dot))
        return name

    rename(tmp_path / "model.onnx", older)
    ours = onnx_mps.from_pretrained(tmp_path)
    assert "vit.encoder.layer.0.attention.attention.query.weight" in ours.onnx_module.state_dict()
    ours.load_state_dict(nudge(theirs).state_dict())
    torch.testing.assert_close(*(each(noise(2, 3, 16, 16)).logits for each in (ours, theirs)), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RobertaForSequenceClassification", "Qwen3ForCausalLM", "GPT2LMHeadModel"])
def test_the_dynamo_exporters_files(name, tmp_path):
    theirs = original(
        name, **{k: v for k, v in TEXT.items() if k != "intermediate_size"}, num_key_value_heads=2, use_cache=False
    )
    batch, sizes = {"input_ids": ids(5), "attention_mask": mask(5)}, dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            theirs, (), tmp_path / "model.onnx", kwargs=batch, dynamic_shapes=dict.fromkeys(batch, sizes),
            input_names=list(batch), output_names=["logits"], verbose=False,
        )  # fmt: skip
    save_configs(theirs, tmp_path)
    ours = onnx_mps.from_pretrained(tmp_path)
    assert shapes(ours) == shapes(theirs)
    ours.load_state_dict(nudge(theirs).state_dict())
    labels = ids(6) if theirs.can_generate() else torch.tensor([0, 1])
    found, expected = (each(ids(6), labels=labels, output_hidden_states=True) for each in (ours, theirs))
    torch.testing.assert_close((found.loss, found.hidden_states), (expected.loss, expected.hidden_states), **CLOSE)
