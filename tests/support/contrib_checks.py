"""Helpers for the tests of quantised and com.microsoft operators."""

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

import onnx_mps
from tests.support.graphs import assert_same, node_model, run_onnxruntime

DOMAIN = "com.microsoft"
OLD_RUNTIME = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def codes(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def scales(rng, size, *shape):
    return np.asarray(rng.uniform(0.5, 1.5, shape) * size, np.float32)


def maybe(rng, value):
    return value if rng.random() < 0.5 else None


def pick(rng, *options):
    return options[rng.integers(len(options))]


def contrib_model(op_type, inputs, domain=DOMAIN, float_outputs=(), softmax_opset=None, **details):
    """onnxruntime cannot infer the types of `float_outputs`."""
    model, feeds = node_model(op_type, inputs, domain=domain, **details)
    if softmax_opset:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", softmax_opset))
    for index in float_outputs:
        model.graph.output[index].CopyFrom(helper.make_tensor_value_info(f"y{index}", TensorProto.FLOAT, None))
    return model, feeds


def run(device, op_type, inputs, **details):
    model, feeds = contrib_model(op_type, inputs, **details)
    return onnx_mps.load(model).to(device).run_numpy(feeds)


def both(device, op_type, inputs, **details):
    model, feeds = contrib_model(op_type, inputs, **details)
    return onnx_mps.load(model).to(device).run_numpy(feeds), run_onnxruntime(model, feeds)


def check(device, op_type, inputs, atol=2e-5, **details):
    assert_same(*both(device, op_type, inputs, **details), atol=atol)


def check_codes(device, op_type, inputs, **details):
    """A value within float32's error of a rounding tie may fall either way; onnxruntime's own kernels differ there."""
    (ours,), (theirs,) = both(device, op_type, inputs, **details)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    differences = np.abs(ours.astype(int) - theirs)
    assert differences.max() <= 1
    assert differences.sum() <= 1 + differences.size // 200


def tensors_of(feeds, device):
    return [torch.from_numpy(array).to(device) for array in feeds.values()]


def cosine(a, b):
    return torch.cosine_similarity(a.flatten().cpu(), b.flatten().cpu(), 0).item()
