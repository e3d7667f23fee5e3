"""Positions, masks and other tables that depend on sizes alone follow the module and belong to the caller."""

import copy

import numpy as np
import pytest
import torch

import onnx_mps
from tests.support.formulas import model_of, random
from tests.support.graphs import assert_same, run_onnxruntime

POSITIONS = "p = Cast<to=1>(Range(zero, Squeeze(Shape<start=1>(x)), one))"


def model(text, outputs=("y",)):
    return model_of(f"{POSITIONS}; {text}", {"x": random(2, 5)}, {"zero": np.array(0), "one": np.array(1)}, outputs)


def test_tables_follow_the_module(accelerator):
    module, x = onnx_mps.load(model("y = Mul(x, Floor(Div(p, 2.0)))")), torch.ones(1, 4)
    for device, dtype in (
        ("cpu", torch.float32),
        (accelerator, torch.float32),
        (accelerator, torch.half),
        ("cpu", torch.half),
    ):
        for each in module.to(device, dtype), copy.deepcopy(module).float():
            y = each(x)
            assert (y.device.type, y.tolist()) == (device, [[0, 0, 1, 1]])
            assert y.dtype == (dtype if each is module else torch.float32)
    assert not module.onnx_graph_edited and module.graph and not module.onnx_graph_edited


def test_a_table_from_inference_mode_serves_training(device):
    module, x = onnx_mps.load(model("y = Mul(x, p)")).to(device), torch.ones(1, 3, device=device)
    with torch.inference_mode():
        module(x)
    module(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [[0, 1, 2]]


def test_a_table_that_is_returned_belongs_to_the_caller(device):
    module, x = (
        onnx_mps.load(model("y = Mul(x, p); q = Reshape(p, [-1, 1])", ["y", "q"])).to(device),
        torch.ones(1, 3, device=device),
    )
    first, second = module(x)[1], module(x)[1]
    first.zero_()
    assert second.tolist() == module(x)[1].tolist() == [[0], [1], [2]]


def test_random_numbers_are_drawn_anew(device):
    module, x = onnx_mps.load(model("y = Add(x, RandomUniformLike(p))")).to(device), torch.zeros(1, 30, device=device)
    assert not torch.equal(module(x), module(x))


@pytest.mark.parametrize("view", ["Slice(t, [0], n)", "Reshape(t, n)", "Expand(t, n)", "Dropout(t)"])
def test_a_view_of_a_table_belongs_to_the_caller_too(view, device):
    feeds = {"x": random(2, 5), "n": np.array([5])}
    file = model_of(f"{POSITIONS}; t = Sqrt(p); y = {view}", feeds, {"zero": np.array(0), "one": np.array(1)})
    module, expected = onnx_mps.load(file).to(device), run_onnxruntime(file, feeds)
    first, second = module(**feeds), module(**feeds)
    first.zero_()
    assert_same([second.cpu().numpy()], expected)
    module.run_numpy(feeds)[0].fill(0)
    assert_same(module.run_numpy(feeds), expected)


def test_a_table_follows_an_edit_of_its_constant(device):
    stored = {"zero": np.array(0), "one": np.array(1), "c": np.array([[1], [2], [3]], np.int32)}
    file = model_of(f"{POSITIONS}; y = Add(x, Cast<to=1>(Mul(Cast<to=6>(p), c)))", {"x": random(3, 5)}, stored)
    module, x = onnx_mps.load(file).to(device), torch.zeros(3, 5, device=device)
    before = module(x)
    (constant,) = (buffer for buffer in module.buffers() if buffer.numel() == 3)
    constant.mul_(2)
    assert torch.equal(module(x), 2 * before)
