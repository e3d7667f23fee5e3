"""ONNX's node test cases, through the backend and judged by ONNX's own comparison."""

import functools
import re
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.runner import Runner

import onnx_mps
from onnx_mps import backend
from tests.support.devices import ACCELERATOR
from tests.support.node_cases import CASES, as_arrays

KNOWN = tomllib.loads(Path(__file__).with_name("conformance_failures.toml").read_text())
FAILURES = {name: group for group in KNOWN["failures"] for name in group["cases"]}
with np.errstate(invalid="ignore"):
    FLOATS_WRAP_IN_4_BITS = np.float32([17]).astype(ml_dtypes.uint4)[0] == 1


def marks(name):
    if FLOATS_WRAP_IN_4_BITS and re.search(r"FLOAT(16)?_to_U?INT[24]", name):
        return [pytest.mark.skip(reason="this ml_dtypes generates other values where the cast is undefined")]
    if name not in FAILURES:
        return []
    strict = not FAILURES[name].get("depends_on_hardware")
    return [pytest.mark.xfail(reason=FAILURES[name]["reason"], raises=(AssertionError, TypeError), strict=strict)]


@functools.lru_cache(maxsize=1)
def loaded(name):
    """A case's module. It is loaded once, for the CPU, and then moves on to the accelerator."""
    return onnx_mps.load(CASES[name].model)


@pytest.mark.parametrize(
    ("device", "name"),
    [pytest.param(device, name, marks=marks(name)) for name in CASES for device in ("cpu", ACCELERATOR)],
)
def test_node_case(name, device, monkeypatch):
    monkeypatch.setattr("onnx_mps.integrations.backend.load", lambda model: loaded(name))
    torch.manual_seed(0)
    case = CASES[name]
    prepared = backend.prepare(case.model, device.upper())
    for inputs, expected in case.data_sets:
        Runner.assert_similar_outputs(as_arrays(expected), prepared.run(as_arrays(inputs)), case.rtol, case.atol)


def test_every_listed_failure_is_a_case():
    if not onnx.__version__.startswith(KNOWN["onnx"]):
        pytest.skip("other onnx releases have other cases")
    assert set(FAILURES) <= set(CASES)
