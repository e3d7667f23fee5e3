import numpy as np
import pytest

import onnx_mps
from tests.support.graphs import run_onnxruntime
from tests.support.random_graphs import RandomGraph


def close(found, expected, seed):
    np.testing.assert_allclose(found, expected, 1e-3, 1e-4, strict=True, err_msg=f"seed {seed}")


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.long
def test_a_batch_is_the_files_result_on_each_sample(opset):
    opened = 0
    for seed in range(100 * opset, 100 * opset + 100):
        model, shapes = RandomGraph(seed, opset).model(batch=1, steps=2 + seed % 6)
        rng = np.random.default_rng(seed)
        samples = [{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(3)]
        expected = [run_onnxruntime(model, sample)[0] for sample in samples]
        module = onnx_mps.load(model, trainable=seed % 2 == 0)
        close(module.run_numpy(samples[0])[0], expected[0], seed)

        batch = module.onnx_sizes.batch
        feeds = {
            name: np.concatenate([sample[name] for sample in samples], batch.axes.get(position, 0))
            for position, name in enumerate(shapes)
        }
        (join,) = batch.joins
        joined = np.stack(expected) if join == "stack" else np.concatenate(expected, join)
        close(module.run_numpy(feeds)[0], joined, seed)
        opened += not batch.obstacle
    assert opened > 80
