"""peft on a loaded module, and saving the result."""

import numpy as np
import peft
import pytest
import torch
from onnx import helper

import onnx_mps
from tests.support.graphs import make_model
from tests.support.nn_models import EXPORTERS, assert_close, assert_file_matches, inputs, loaded, original, perturbed


def lora(*targets, **options):
    return peft.LoraConfig(r=2, target_modules=list(targets), **options)


def adapted(name, config, device="cpu"):
    return perturbed(peft.get_peft_model(loaded(name).to(device), config)).eval()


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.long
def test_lora_trains_and_merges(exporter, device, path):
    module = peft.get_peft_model(loaded("text", exporter).to(device), lora("query", "value"))
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    assert len(trained) == 3 * 2 * 2
    optimizer, losses = torch.optim.AdamW(trained, lr=1e-2), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(module(*inputs("text")).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    expected, merged = module(*inputs("text")), module.merge_and_unload()
    assert isinstance(merged, onnx_mps.OnnxModule)
    assert_close(merged(*inputs("text")), expected)
    assert_file_matches(merged, onnx_mps.save_onnx(merged, path), "text")


def test_an_adapter_of_the_original_model_fits(tmp_path):
    theirs = perturbed(peft.get_peft_model(original("text"), lora("query", "words")))
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    ours, again = (peft.PeftModel.from_pretrained(base, tmp_path) for base in (loaded("text"), original("text")))
    assert_close(ours(*inputs("text")), again(*inputs("text")))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("text", lora("query", "twice", lora_dropout=0.5)),
        ("text", lora("words")),
        ("text", lora("value", use_dora=True)),
        ("text", lora("key", lora_bias=True, use_rslora=True)),
        ("text", lora("query", modules_to_save=["head", "norm"])),
        ("text", lora("twice", modules_to_save=["blocks.1"])),
        ("text", lora("query", trainable_token_indices={"words": [1, 4, 13, 39]})),
        ("text", peft.LoraConfig(target_modules="all-linear")),
        ("text", peft.IA3Config(target_modules=["key", "twice"], feedforward_modules=["twice"])),
        ("text", peft.LoHaConfig(target_modules=["value"])),
        ("vision", lora("stem.0", "mix", "fc")),
        ("vision", lora("stem.0", use_dora=True, modules_to_save=["fc"])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unmerged_adapters_are_saved_and_left_unmerged(name, config, device, path):
    module = adapted(name, config, device).train()
    before, random_state = {key: value.clone() for key, value in module.state_dict().items()}, torch.get_rng_state()
    with torch.device(device), torch.inference_mode():
        onnx_mps.save_onnx(module, path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(layer.training for layer in module.modules() if hasattr(layer, "base_layer"))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_file_matches(module.eval(), path, name)


@pytest.mark.parametrize("merged", [False, True])
def test_the_adapters_in_force_are_saved(merged, tmp_path):
    module = adapted("text", lora("query", modules_to_save=["head"]))
    module.add_adapter("second", lora("query", "key"))
    perturbed(module).eval()
    for index, active in enumerate([["default"], ["second"], ["default", "second"]]):
        module.base_model.set_adapter(active)
        if merged:
            module.merge_adapter()
        assert_file_matches(module, onnx_mps.save_onnx(module, tmp_path / f"{index}.onnx"), "text")
    with module.disable_adapter():
        assert_file_matches(module, onnx_mps.save_onnx(module, tmp_path / "disabled.onnx"), "text")


def test_an_adapter_that_a_second_reader_of_the_weight_misses_is_refused(path):
    nodes = [
        helper.make_node("Gemm", ["x", "fc.weight"], ["h"], transB=1),
        helper.make_node("Mul", ["h", "fc.weight"], ["y"]),
    ]
    square = np.random.default_rng(0).standard_normal((3, 3), np.float32)
    module = onnx_mps.load(make_model(nodes, {"x": square}, ["y"], {"fc.weight": square}))
    with pytest.raises(onnx_mps.SaveError, match=r"'fc\.weight' has an adapter"):
        onnx_mps.save_onnx(perturbed(peft.get_peft_model(module, lora("fc"))), path)
