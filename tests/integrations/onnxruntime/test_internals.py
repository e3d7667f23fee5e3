"""The installed onnxruntime has each private name that we use, and a program still runs without it."""

import numpy as np
import onnxruntime
import pytest

import onnx_mps
from onnx_mps import onnxruntime_internals as internals
from onnx_mps.onnxruntime_internals import RealSession
from tests.support.session_models import doubler
from tests.support.tool_models import X


def assert_left_alone(name):
    with pytest.warns(onnx_mps.SessionFallbackWarning, match=f"cannot be patched: it has no {name}"):
        onnx_mps.patch_onnxruntime().undo()
    assert "MPSExecutionProvider" not in onnxruntime.get_available_providers()


def test_every_name_is_there():
    assert internals.missing_names(doubler()) == []
    session = onnxruntime.InferenceSession(doubler())
    assert internals.arguments_of(session)[0] == doubler()
    assert isinstance(internals.engine_of(session), internals.compiled.InferenceSession)
    for name, getter in internals._CACHED.items():
        assert getattr(session, getter)() is getattr(session, name)


@pytest.mark.parametrize("name", sorted({*internals._READ, *internals._CACHED} - {"_sess", "_providers"}))
def test_without_an_attribute_nothing_is_patched(monkeypatch, name):
    start = onnxruntime.InferenceSession.__init__

    def start_without(session, *arguments, **options):
        start(session, *arguments, **options)
        delattr(session, name)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", start_without)
    assert_left_alone(name)


def test_without_the_method_nothing_is_patched(monkeypatch):
    monkeypatch.delattr(onnxruntime.InferenceSession, internals.CREATE)
    assert_left_alone(internals.CREATE)


def test_without_the_private_modules_the_public_classes_serve(monkeypatch):
    assert internals._private_module("gone") is onnxruntime
    monkeypatch.setattr(internals, "compiled", onnxruntime)
    assert_left_alone("onnxruntime.capi")
    for session in (RealSession(doubler()), onnx_mps.InferenceSession(doubler(), onnxruntime.SessionOptions())):
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)


def test_onnxruntime_reads_a_value_of_ours():
    (ours,) = onnx_mps.InferenceSession(doubler()).run_with_ort_values(None, {"x": X})
    (theirs,) = onnxruntime.InferenceSession(doubler()).run_with_ort_values(None, {"x": ours})
    np.testing.assert_array_equal(theirs.numpy(), 4 * X)
