"""What depends on sizes alone is computed once for each size."""

import copy

import numpy as np
import torch

import onnx_mps
from tests.graphs import assert_same, run_onnxruntime
from tests.passes.formulas import model_of, random

POSITIONS = "p = Cast<to=1>(Range(zero, Squeeze(Shape<start=1>(x)), one))"


def model(text, outputs=("y",)):
    return model_of(f"{POSITIONS}; {text}", {"x": random(2, 5)}, {"zero": np.array(0), "one": np.array(1)}, outputs)


def test_a_table_is_made_again_only_for_another_size(counts):
    file = model("t = Floor(Sqrt(p)); h = Softmax(Add(x, t)); y = Mul(Softmax(h), Floor(Exp(t)))")
    module = onnx_mps.load(file).to("mps")
    for shape, is_new in ((2, 5), True), ((2, 5), False), ((3, 5), False), ((3, 9), True), ((3, 9), False):
        feeds = {"x": random(*shape)}
        counts.clear()
        assert_same(module.run_numpy(feeds), run_onnxruntime(file, feeds))
        assert (counts.launches["floor"], counts.launches["arange"]) == (2 * is_new, is_new)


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
