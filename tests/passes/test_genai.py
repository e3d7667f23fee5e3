"""A decoder from onnxruntime-genai's model builder has its original's layers, names and blocks."""

import copy

import onnx
import pytest
import torch
from torch import nn
from transformers.models.phi3.modeling_phi3 import Phi3MLP

import onnx_mps
from tests.support import folders, genai
from tests.support.graphs import run_onnxruntime

peft = pytest.importorskip("peft")

IDS = torch.tensor([[5, 9, 3, 17, 4], [8, 8, 30, 2, 11]])
FEEDS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
FEEDS |= {f"past_key_values.{i}.{kind}": torch.zeros(2, 2, 0, 16) for i in range(2) for kind in ("key", "value")}
BOTH_TYPES = pytest.mark.parametrize("dequantize", [False, True])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64, "max_position_embeddings": 64}
    model = folders.original("LlamaForCausalLM", **folders.SIZES, **folders.TOKENS, **sizes, tie_word_embeddings=True)
    genai.round_like_the_file(model)
    genai.write_genai_folder(model, folder := tmp_path_factory.mktemp("llama"))
    return model, folder / "model.onnx"


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours).cpu(), theirs, rtol=1e-4, atol=1e-4)


def in_onnxruntime(path):
    model = onnx.load(path)
    for attribute in (each for node in model.graph.node for each in node.attribute if each.name == "accuracy_level"):
        attribute.i = 1  # or it rounds the activations
    return run_onnxruntime(model, {name: x.numpy() for name, x in FEEDS.items()})[0]


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@BOTH_TYPES
def test_the_layers_are_the_originals(llama, dequantize):
    original, path = llama
    module = onnx_mps.load(path, dequantize=dequantize)
    theirs = {name: type(each) for name, each in original.named_modules() if name != "model.rotary_emb"}
    assert dict(module.named_modules()).keys() == theirs.keys()
    assert all(isinstance(module.get_submodule(name), nn.Linear) for name in theirs if theirs[name] is nn.Linear)
    if dequantize:
        module.load_state_dict(original.state_dict())
    assert_close(module(**FEEDS)[0], original(IDS).logits)


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.1", "model.layers.1.input_layernorm", "model.norm"])
def test_a_block_gives_what_the_originals_gives(llama, name):
    original, module, seen = llama[0], onnx_mps.load(llama[1]), []
    for model, feeds in ((original, {"input_ids": IDS}), (module, FEEDS)):
        with model.get_submodule(name).register_forward_hook(lambda block, inputs, output: seen.append(output)):
            model(**feeds)
    assert_close(*(each[0] if isinstance(each, tuple) else each for each in seen))


@BOTH_TYPES
@pytest.mark.long
def test_an_adapter_crosses_both_ways_and_is_saved(llama, dequantize, device, tmp_path):
    theirs = with_lora(copy.deepcopy(llama[0]))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = peft.PeftModel.from_pretrained(onnx_mps.load(llama[1], dequantize=dequantize), tmp_path / "theirs").to(
        device
    )
    assert_close(ours(**FEEDS)[0], theirs(IDS).logits)
    assert_close(in_onnxruntime(onnx_mps.save_onnx(ours, tmp_path / "tuned.onnx")), theirs(IDS).logits)
    assert_close(onnx_mps.load(tmp_path / "tuned.onnx")(**FEEDS)[0], theirs(IDS).logits)

    ours = with_lora(onnx_mps.load(llama[1], dequantize=dequantize))
    ours.save_pretrained(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(llama[0]), tmp_path / "ours")
    assert_close(ours(**FEEDS)[0], theirs(IDS).logits)


def test_saving_joins_the_projections_again(llama, path):
    def contents(file):
        graph = onnx.load(file).graph
        nodes = [(node.name, node.op_type, [*node.input], [*node.output], [*node.attribute]) for node in graph.node]
        return nodes, {tensor.name: (tensor.dims, tensor.raw_data) for tensor in graph.initializer}

    assert contents(onnx_mps.save_onnx(onnx_mps.load(llama[1]), path)) == contents(llama[1])


def test_a_replaced_projection_is_saved(llama, path):
    module = onnx_mps.load(llama[1])
    module.model.layers[1].self_attn.k_proj = nn.Linear(32, 32)
    onnx_mps.save_onnx(module, path, example_inputs=FEEDS)
    assert_close(in_onnxruntime(path), module(**FEEDS)[0])


def test_an_adapter_of_phi3s_joined_gate_and_up_goes_to_both(llama, tmp_path):
    theirs = copy.deepcopy(llama[0])
    for layer in theirs.model.layers:
        joined = Phi3MLP(theirs.config)
        joined.gate_up_proj.weight.data = torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight])
        joined.down_proj, layer.mlp = layer.mlp.down_proj, joined
    config = peft.LoraConfig(r=2, target_modules=["gate_up_proj", "o_proj"], init_lora_weights=False)
    peft.get_peft_model(theirs, config).save_pretrained(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(onnx_mps.load(llama[1]), tmp_path)(**FEEDS)[0], theirs(IDS).logits)


def test_norms_that_the_builder_has_added_one_to_get_their_weights_back(llama):
    original, model = llama[0], onnx.load(llama[1])
    next(node for node in model.graph.node if "Sigmoid" in node.name).name = "/model/layers.0/linear_attn/Sigmoid"
    module = onnx_mps.load(model)  # which now passes for a Qwen3.5
    assert_close(module.model.norm.weight, original.model.norm.weight - 1)
    assert_close(module(**FEEDS)[0], original(IDS).logits)


def test_the_projections_can_stay_joined(llama):
    module = onnx_mps.load(llama[1], split_projections=False)
    assert module.model.layers[0].self_attn.qkv_proj.out_features == 128
    assert_close(module(**FEEDS)[0], llama[0](IDS).logits)
