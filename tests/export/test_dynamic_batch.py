"""`save_onnx(..., dynamic_batch=True)` writes the opened graph."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.architectures import CASES, LIMIT, batch_axis, error, exported, joined
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.random_graphs import RandomGraph
from tests.support.text_graphs import normal, parsed


def declared(path):
    graph = onnx.load(path).graph
    return [[each.dim_param or each.dim_value for each in x.type.tensor_type.shape.dim] for x in graph.input]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "exporter", "batch"), CASES)
def test_onnxruntime_agrees_at_other_sizes(name, exporter, batch, path):
    source, samples = exported(name, exporter, batch)
    module = onnx_mps.load(source)
    for parameter in module.parameters():
        parameter.data *= 1.01
    onnx_mps.save_onnx(module, path, dynamic_batch=True)
    onnx.checker.check_model(path, full_check=True)
    assert declared(path)[0][batch_axis(name)] == "batch"
    assert onnx.load(path).opset_import == onnx.load(source).opset_import
    again = onnx_mps.load(path)
    assert list(again.state_dict()) == list(module.state_dict())
    for count in (1, 3):
        feeds = dict(zip(module.input_names, joined(name, samples[:count])))
        for results in (run_onnxruntime(path, feeds), again.run_numpy(feeds)):
            assert max(error(*pair) for pair in zip(module.run_numpy(feeds), results, strict=True)) < LIMIT


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.long
def test_random_graphs(opset, path):
    for seed in range(40):
        model, shapes = RandomGraph(seed, opset).model(batch=1, steps=2 + seed % 6)
        module = onnx_mps.load(model)
        if not (batch := module.onnx_sizes.batch).obstacle:
            onnx_mps.save_onnx(module, path, dynamic_batch=True, overwrite=True)
            feeds = {
                name: normal(*shape).repeat(3, batch.axes.get(i, 0)) for i, (name, shape) in enumerate(shapes.items())
            }
            feeds = {name: x * normal(*x.shape) for name, x in feeds.items()}
            assert_same(module.run_numpy(feeds), run_onnxruntime(path, feeds), 1e-3, 1e-4)


def test_by_default_the_axes_stay(path):
    source, _ = exported("vit", "torchscript")
    onnx_mps.save_onnx(onnx_mps.load(source), path)
    assert declared(path) == [[1, 3, 32, 32]]
    assert len(onnx.load(path).graph.node) == len(onnx.load(source).graph.node)


def test_with_a_new_head(path):
    source, samples = exported("vit", "torchscript")
    module = onnx_mps.load(source)
    module.heads.head = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 2)).eval()
    (x,) = joined("vit", samples[:3])
    onnx_mps.save_onnx(module, path, dynamic_batch=True, example_inputs=torch.from_numpy(x[:2]))
    feeds = {module.input_names[0]: x}
    assert_same(module.run_numpy(feeds), run_onnxruntime(path, feeds))


def test_a_model_that_runs_sample_by_sample_is_refused(path):
    module = onnx_mps.load(parsed("g(float[1,4] x) => (int64[2,?] y) { y = NonZero(x) }"))
    with pytest.raises(onnx_mps.SaveError, match=r"cannot be opened.*NonZero"):
        onnx_mps.save_onnx(module, path, dynamic_batch=True)
    assert not path.exists()


def test_an_open_batch_stays_as_it_is(path):
    module = onnx_mps.load(parsed("g(float[N,4] x) => (float[N,4] y) { y = Relu(x) }"))
    onnx_mps.save_onnx(module, path, dynamic_batch=True)
    assert declared(path) == [["N", 4]]
    np.testing.assert_array_equal(run_onnxruntime(path, {"x": -np.ones((3, 4), "f")})[0], 0)
