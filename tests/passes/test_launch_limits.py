"""How many launches real models take on the virtual device, once their shaders and tables exist."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import onnx_mps
from tests.support import zoo
from tests.support.graphs import run_onnxruntime
from tests.support.pass_models import export

pytestmark = pytest.mark.download

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_IMAGES, _SOUND = (2, 3, 16, 16), (2, 100)
# Each model's settings, and the shape of its input.
FAMILIES = {
    "vit": (_SIZES | {"image_size": 16, "patch_size": 4}, _IMAGES),
    "dinov2": (_SIZES | {"image_size": 16, "patch_size": 4}, _IMAGES),
    "wav2vec2": (_SIZES | {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}, _SOUND),
    "sam_vision_model": (
        _SIZES | {"image_size": 16, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1], "mlp_dim": 48},
        _IMAGES,
    ),
    "torch": ({}, (2, 5, 32)),
}


class HiddenStates(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).last_hidden_state


def run_twice(module, inputs, counts):
    """The first result, and the launches of the second call where the device counts them."""
    module, inputs = module.to("mps"), [x.to("mps") for x in inputs]
    with torch.no_grad():
        first = module(*inputs)
        counts.clear()
        module(*inputs)
    return first, counts.launches.total() if counts else None


@pytest.mark.parametrize(("name", "limit"), [pytest.param("minilm", 60, marks=pytest.mark.quick), ("ppocr_det", 140)])
def test_a_frozen_model_stays_within_its_limit(name, limit, counts):
    path, feeds = zoo.build(name), zoo.feeds(name)
    module = onnx_mps.load(path, trainable=False)
    found, launches = run_twice(module, [torch.from_numpy(feeds[each]) for each in module.input_names], counts)
    if counts:
        assert launches <= limit and not counts.waits and not counts.uploads
    (expected,) = run_onnxruntime(path, feeds)
    assert np.linalg.norm(found.cpu().numpy() - expected) <= 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_export_takes_at_most_a_tenth_more_than_its_original(name, dynamo, counts):
    torch.manual_seed(0)
    settings, shape = FAMILIES[name]
    inputs = (torch.randn(shape),)
    if name != "torch":
        config = transformers.AutoConfig.for_model(name, **settings, initializer_range=0.2)
        original = HiddenStates(transformers.AutoModel.from_config(config))
    elif dynamo:
        original, inputs = nn.Transformer(32, 4, 2, 2, 48, batch_first=True), (*inputs, torch.randn(2, 7, 32))
    else:  # the TorchScript exporter fails on the decoder
        original = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2)
    for parameter in (each for each in original.parameters() if each.ndim == 1 or not each.any()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    found, ours = run_twice(onnx_mps.load(export(original.eval(), inputs, (0,), dynamo)), inputs, counts)
    if counts:
        assert not counts.waits and not counts.uploads
    expected, theirs = run_twice(original, inputs, counts)
    if counts:
        assert ours <= 1.1 * theirs
    torch.testing.assert_close(found.cpu(), expected.cpu(), rtol=1e-3, atol=1e-4)
