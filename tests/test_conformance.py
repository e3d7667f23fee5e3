"""ONNX's node test cases, through the backend and judged by ONNX's own comparison."""

import tomllib
import warnings
from pathlib import Path

import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnx_mps import backend

with warnings.catch_warnings():
    # Generating the cases divides by zero and overflows on purpose.
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}

KNOWN = tomllib.loads(Path(__file__).with_name("conformance_failures.toml").read_text())
REASONS = {name: group["reason"] for group in KNOWN["failures"] for name in group["cases"]}


def marks(name):
    return [pytest.mark.xfail(reason=REASONS[name], raises=AssertionError, strict=True)] if name in REASONS else []


def as_arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in CASES])
def test_node_case(name, device):
    case = CASES[name]
    prepared = backend.prepare(case.model, device.upper())
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(as_arrays(expected), prepared.run(as_arrays(inputs)), case.rtol, case.atol)


def test_every_listed_failure_is_a_case():
    if not onnx.__version__.startswith(KNOWN["onnx"]):
        pytest.skip("other onnx releases have other cases")
    assert set(REASONS) <= set(CASES)
