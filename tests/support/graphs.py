"""Small ONNX models for tests, and their comparison with onnxruntime."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnx_mps
from onnx_mps.analysis.support import REVIEWED_OPSET
from onnx_mps.tools.parity.exact import make_products_exact


def make_model(nodes, feeds, outputs, weights=None, opset=21, domains=None):
    """Inputs take their types and ranks from `feeds`; every axis is dynamic."""
    if onnx.defs.onnx_opset_version() < opset <= REVIEWED_OPSET:
        pytest.skip(f"this onnx lacks opset {opset}")
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feeds.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], initializers)
    versions = {"": opset} | {node.domain: 1 for node in nodes if node.domain} | (domains or {})
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()], ir_version=10
    )


def node_model(op_type, inputs, *, stored=(), outputs=1, opset=21, domain="", **attributes):
    """A model of one node, and its feeds. None skips an input; the positions in `stored` become initializers."""
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    arrays = {name: np.asarray(array) for name, array in zip(names, inputs) if name}
    weights = {names[i]: arrays.pop(names[i]) for i in stored if i < len(names) and names[i]}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, name="node", domain=domain, **attributes)
    return make_model([node], arrays, results, weights, opset), arrays


def run_onnxruntime(model, feeds, level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL):
    """The results of a ModelProto or a file, with quantised products that are exact on every processor."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    is_file = not isinstance(model, onnx.ModelProto)
    exact = onnx.load(model) if is_file else copy.deepcopy(model)
    source = exact.SerializeToString() if make_products_exact(exact) or not is_file else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_same(ours, theirs, rtol=1e-4, atol=1e-5):
    assert len(ours) == len(theirs)
    for mine, expected in zip(ours, theirs):
        if isinstance(expected, list):
            assert_same(mine, expected, rtol, atol)
            continue
        assert (mine.shape, mine.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "iubO":
            np.testing.assert_array_equal(mine, expected)
        else:
            np.testing.assert_allclose(mine.astype(np.float64), expected.astype(np.float64), rtol, atol)


def assert_matches_onnxruntime(model, feeds, device, rtol=1e-4, atol=1e-5, **load_options):
    ours = onnx_mps.load(model, **load_options).to(device).run_numpy(feeds)
    assert_same(ours, run_onnxruntime(model, feeds), rtol, atol)
