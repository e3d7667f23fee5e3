"""The zoo's quantised models: launches, adapters and their float forms."""

import peft
import pytest
import torch

import onnx_mps
from tests.support import zoo
from tests.support.quantized import error
from tests.support.zoo_reference import assert_within_rounding, expected, limit

pytestmark = pytest.mark.download

FLOAT_MODELS = {"minilm_q4": "minilm", "minilm_int8": "minilm", "resnet18_qdq": "resnet18_ts", "kokoro_int8": "kokoro"}


def inputs_of(name, device, variant=0):
    return {key: torch.from_numpy(x).to(device) for key, x in zoo.feeds(name, variant).items()}


@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize(
    ("name", "most"),
    [pytest.param("minilm_q4", 90, marks=pytest.mark.quick), ("minilm_int8", 170), ("resnet18_qdq", 75)],
)
def test_launches(name, most, variant, counts):
    module, inputs = onnx_mps.load(zoo.build(name), trainable=False).to("mps"), inputs_of(name, "mps", variant)
    with torch.no_grad():
        module(**inputs)
        counts.clear()
        y = module(**inputs)
    if counts:
        assert counts.launches.total() <= most
        assert not counts.waits
        assert not counts.uploads
    if name.endswith("_q4"):
        assert error(y.cpu(), expected(name, variant)[0]) <= limit(name)
    else:
        assert_within_rounding([y.cpu().numpy()], zoo.build(name), zoo.feeds(name, variant), "mps", limit(name))


@pytest.mark.parametrize(
    ("name", "targets", "adapted"),
    [
        pytest.param("minilm_q4", ["query", "value"], 12, marks=pytest.mark.quick),
        ("minilm_int8", ["query", "value"], 12),
        ("minilm_int8", "all-linear", 36),
        ("resnet18_qdq", ["conv2", "fc"], 9),
        ("smollm2_q4_cache", "all-linear", 30 * 7 + 1),
    ],
)
def test_every_adapter_gets_a_gradient(name, targets, adapted, accelerator):
    model = peft.get_peft_model(onnx_mps.load(zoo.build(name)), peft.LoraConfig(r=4, target_modules=targets))
    results = model.to(accelerator)(**inputs_of(name, accelerator))
    y = results if isinstance(results, torch.Tensor) else results[0]
    y.square().mean().backward()
    assert [bool(p.grad.any()) for key, p in model.named_parameters() if "lora_B" in key] == [True] * adapted


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_dequantizing_gives_the_float_exports_parameters(name):
    modules = onnx_mps.load(zoo.build(name), dequantize=True), onnx_mps.load(zoo.build(FLOAT_MODELS[name]))
    ours, theirs = ({key: parameter.shape for key, parameter in module.named_parameters()} for module in modules)
    assert ours == theirs


@pytest.mark.parametrize("name", ["minilm_q4", "minilm_int8"])
def test_the_modules_are_the_float_exports(name):
    ours, theirs = (dict(onnx_mps.load(zoo.build(each)).named_modules()).keys() for each in (name, "minilm"))
    assert ours == theirs
