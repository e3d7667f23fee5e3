"""Files that were exported with fixed sizes take any batch, whole, and give the file's result on each sample."""

import numpy as np
import onnx
import pytest
import torch

import onnx_mps
from tests.support.architectures import (
    ARCHITECTURES,
    CASES,
    LIMIT,
    QUICK,
    error,
    exported,
    joined,
)
from tests.support.compiling import plainly
from tests.support.graphs import run_onnxruntime


def one_at_a_time(path, name, names, samples, batch):
    """onnxruntime's results, joined. A file for several samples gets copies of one."""
    copies = [
        [x if x is y else x.copy() for x, y in zip(sample, samples[index - 1])] for index, sample in enumerate(samples)
    ]
    feeds = [joined(name, [sample] + [copy] * (batch - 1)) for sample, copy in zip(samples, copies)]
    results = [run_onnxruntime(path, dict(zip(names, feed))) for feed in feeds]
    # The state of an LSTM has its batch second too.
    axes = [1] if name.startswith("batch_second") else [0, int(name == "lstm_gru")]
    return [np.concatenate([part.take([0], axis) for part in parts], axis) for parts, axis in zip(zip(*results), axes)]


def test_there_are_49():
    assert len(ARCHITECTURES) == 49


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "exporter", "batch"), CASES)
def test_any_batch(name, exporter, batch):
    path, samples = exported(name, exporter, batch)
    modules = [onnx_mps.load(path, trainable=trainable) for trainable in (True, False)]
    names = modules[0].input_names
    for count in (3, 5, 2):
        expected = one_at_a_time(path, name, names, samples[:count], batch)
        for module in modules:
            assert not (module.onnx_sizes.batch and module.onnx_sizes.batch.obstacle)
            results = module.run_numpy(dict(zip(names, joined(name, samples[:count]))))
            assert max(error(*pair) for pair in zip(results, expected, strict=True)) < LIMIT


@pytest.mark.parametrize(("name", "exporter", "batch"), [each for each in CASES if each.values[2] == 1])
def test_gradients_are_the_sum_of_the_samples(name, exporter, batch):
    path, samples = exported(name, exporter)
    module = onnx_mps.load(path)

    def gradients(*batches):
        module.zero_grad()
        for inputs in batches:
            results = module(*inputs)
            sum(y.sin().sum() for y in (results if isinstance(results, tuple) else [results])).backward()
        return {key: p.grad.numpy().copy() for key, p in module.named_parameters() if p.grad is not None}

    expected, found = gradients(*samples[:3]), gradients(joined(name, samples[:3]))
    assert expected.keys() == found.keys()
    # A gradient that cancels out, as that of a key's bias does, is only rounding noise on the scale of the others.
    noise = 1e-6 * max(np.linalg.norm(each) for each in expected.values())
    for key, each in expected.items():
        assert np.linalg.norm(found[key] - each) < 10 * LIMIT * np.linalg.norm(each) + noise, key


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", QUICK)
def test_a_batch_costs_the_launches_of_one_sample(name, counts):
    """A batch adds only a few copies, which with a single sample are views. Compiled, those are shaders."""
    path, samples = exported(name, "torchscript")
    module = onnx_mps.load(path).to("mps")

    def launches(count):
        inputs = [torch.as_tensor(x).to("mps") for x in joined(name, samples[:count])]
        for _ in range(2):
            counts.clear()
            with torch.no_grad():
                module(*inputs)
        assert not counts.waits
        return counts.launches.copy()

    with plainly():
        copies = launches(5) - launches(1)
    assert set(copies) <= {"copy_"}
    assert launches(2).total() == launches(5).total() <= launches(1).total() + copies.total()


@pytest.mark.parametrize("name", ["vit", "swin", "gpt2"])
def test_opening_the_batch_changes_no_module_and_no_weight(name):
    path, _ = exported(name, "torchscript")
    fixed, closed = onnx_mps.load(path), onnx.load(path)
    for value in closed.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "left to the file"
    closed = onnx_mps.load(closed)
    assert closed.onnx_sizes.batch is None
    assert [(k, v.shape) for k, v in fixed.state_dict().items()] == [
        (k, v.shape) for k, v in closed.state_dict().items()
    ]
    assert [(k, type(v)) for k, v in fixed.named_modules()][1:] == [(k, type(v)) for k, v in closed.named_modules()][1:]
