import numpy as np
from onnx import helper

import onnx_mps
from tests.support.graphs import assert_same, make_model, run_onnxruntime


def ml_model(op_type, *inputs, outputs=1, version=3, **attributes):
    """A model of one node of ai.onnx.ml, and its feeds."""
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, list(feeds), results, name="node", domain="ai.onnx.ml", **attributes)
    return make_model([node], feeds, results, domains={"ai.onnx.ml": version}), feeds


def run(device, model, feeds):
    return onnx_mps.load(model).to(device).run_numpy(feeds)


def check(device, model, feeds, rtol=1e-4, atol=1e-5):
    """Against onnxruntime. ZipMap's dictionaries are compared as rows."""

    def as_arrays(results):
        return [np.array([list(row.values()) for row in y]) if isinstance(y, list) else y for y in results]

    assert_same(as_arrays(run(device, model, feeds)), as_arrays(run_onnxruntime(model, feeds)), rtol, atol)


def strings(*items):
    return np.array(items, object)
