"""Autocast on mps is noticed on every version of torch, so that no shortcut in float32 takes its place."""

import torch

import onnx_mps
from tests.support.formulas import model_of, random


def test_a_small_convolution_follows_autocast(counts):
    feeds = {"x": random(1, 2, 5, 5)}
    model = model_of("y = Relu(Conv(x, w))", feeds, {"w": random(3, 2, 3, 3)})
    module, x = onnx_mps.load(model, trainable=False).to("mps"), torch.tensor(feeds["x"]).to("mps")
    with torch.no_grad():
        assert module(x).dtype == torch.float32
        if counts:
            assert counts.launches == {"strided_convolution": 1}
        with torch.autocast("mps", torch.float16):
            assert module(x).dtype == torch.float16
