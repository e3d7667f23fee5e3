"""ONNX's own node test cases."""

import copy
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

with warnings.catch_warnings():
    # Generating the cases divides by zero and overflows on purpose.
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}


def as_arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def with_settings_stored(model, arrays):
    """Small inputs after the first become constants, as axes and bounds are in real files."""
    model, kept = copy.deepcopy(model), arrays[:1]
    for info, array in list(zip(model.graph.input, arrays))[1:]:
        if isinstance(array, np.ndarray | np.generic) and array.ndim <= 1 and array.dtype in (np.int64, np.float32):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
            model.graph.input.remove(info)
        else:
            kept.append(array)
    return model, kept
