"""onnxruntime's results on the zoo, and how far ours may be from them."""

from functools import lru_cache

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import GraphOptimizationLevel

import onnx_mps
from tests.support import zoo
from tests.support.graphs import run_onnxruntime

_LEVELS = ("ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
_COPIES = 8
_MARGIN = 1.5


def limit(name):
    """Quantised activations round, so one step can flip and spread."""
    return 5e-2 if name.endswith(("_int8", "_qdq")) else 1e-2 if name.endswith("_fp16") else 1e-3


@lru_cache(maxsize=2)
def expected(name, variant):
    return run_onnxruntime(zoo.build(name), zoo.feeds(name, variant))


def relative_error(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return np.linalg.norm(ours.astype(float) - theirs) / max(np.linalg.norm(theirs.astype(float)), 1e-30)


def assert_within_rounding(results, path, feeds, device, fixed_limit, distance=relative_error):
    """The rule for a model that amplifies rounding, so that onnxruntime disagrees with itself.

    Every node agrees when it is fed the reference's inputs, and the results differ by at most `fixed_limit`, or by 1.5
    times onnxruntime's largest difference from itself if that is more.
    """
    report = onnx_mps.check_parity(path, feeds, device=device)
    assert report.steps or report.status == "agrees"  # it skips the nodes only where the results are within 1e-3
    assert [step.text for step in report.steps if step.at_fault] == []

    theirs = run_onnxruntime(path, feeds)
    errors = np.array([distance(*pair) for pair in zip(results, theirs, strict=True)])
    allowed, variants = np.full(len(errors), fixed_limit), _variants(path, feeds)
    # Further runs could only raise the limit.
    while (errors > allowed).any() and (variant := next(variants, None)):
        allowed = np.maximum(allowed, [_MARGIN * distance(*pair) for pair in zip(variant, theirs)])
    assert (errors <= allowed).all(), (errors, allowed)


def _variants(path, feeds):
    """onnxruntime's results at each level of optimisation, and on copies whose weights have their last bit moved."""
    for level in _LEVELS:
        yield run_onnxruntime(path, feeds, getattr(GraphOptimizationLevel, level))
    for seed in range(_COPIES):
        model, rng = onnx.load(path), np.random.default_rng(seed)
        for tensor in (each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT):
            values = numpy_helper.to_array(tensor)
            moved = np.nextafter(values, np.where(rng.random(values.shape) < 0.5, -np.inf, np.inf).astype(np.float32))
            is_round = ~np.isfinite(values) | (np.nan_to_num(values) % (1 / 256) == 0)  # an exponent, a mask or a size
            tensor.CopyFrom(numpy_helper.from_array(np.where(is_round, values, moved), tensor.name))
        yield run_onnxruntime(model, feeds)
