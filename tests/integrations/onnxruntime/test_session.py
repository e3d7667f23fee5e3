from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_mps
from tests.support.graphs import node_model
from tests.support.session_models import W, doubler, with_adapter
from tests.support.tool_models import X, stack


def provider(device):
    return f"{device.upper()}ExecutionProvider"


def test_it_describes_a_model_as_onnxruntime_does():
    model = stack()
    model.producer_name, model.doc_string, model.model_version, model.graph.doc_string = "maker", "about", 3, "inner"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    ours, theirs = (
        kind(model.SerializeToString()) for kind in (onnx_mps.InferenceSession, onnxruntime.InferenceSession)
    )
    for ports in ("get_inputs", "get_outputs"):
        described = [[(port.name, port.type, port.shape) for port in getattr(each, ports)()] for each in (ours, theirs)]
        assert described[0] == described[1]
    for field, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), field)


def test_run_gives_the_named_outputs_as_arrays(device):
    model, feeds = node_model("TopK", [X, np.array([2])], stored=[1], outputs=2)
    session = onnx_mps.InferenceSession(model.SerializeToString(), onnxruntime.SessionOptions(), [provider(device)])
    values, indices = session.run(None, feeds)
    assert indices.tolist() == np.argsort(-X)[:, :2].tolist()
    assert [result.tolist() for result in session.run(["y1", "y0"], feeds)] == [indices.tolist(), values.tolist()]
    with pytest.raises(onnx_mps.InputError, match="Unknown output 'z'"):
        session.run(["z"], feeds)


def test_providers_are_tried_in_order(accelerator):
    def chosen(*providers):
        session = onnx_mps.InferenceSession(stack(), providers=providers)
        assert session.get_providers()[0] == provider(session.module.device.type)
        return session.module.device.type

    assert chosen() == accelerator
    assert chosen("TensorrtExecutionProvider", (provider(accelerator), {}), provider("cpu")) == accelerator
    assert chosen(provider("cpu"), provider(accelerator)) == "cpu"
    with pytest.raises(onnx_mps.InputError, match="None of the providers"):
        chosen(provider("cuda" if accelerator == "mps" else "mps"))


def test_threads_get_their_own_results(device):
    session = onnx_mps.InferenceSession(stack(), providers=[provider(device)])
    feeds = [{"x0": X[: 1 + i % 4] * i} for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, results):
        np.testing.assert_array_equal(result, session.run(None, feed)[0])


def test_a_sequence_of_maps_is_described_as_onnxruntime_does():
    model = node_model("ZipMap", [X[:, :2]], domain="ai.onnx.ml", classlabels_int64s=[3, 4])[0]
    floats = onnx.helper.make_tensor_type_proto(1, [])
    model.graph.output[0].type.CopyFrom(
        onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(7, floats))
    )
    (ours,) = onnx_mps.InferenceSession(model).get_outputs()
    (theirs,) = onnxruntime.InferenceSession(model.SerializeToString()).get_outputs()
    assert (ours.type, ours.shape) == (theirs.type, theirs.shape)


@pytest.mark.parametrize("as_path", [False, True])
def test_a_default_value_can_be_overridden_for_one_run(as_path, device, path):
    path.write_bytes(doubler())
    session = onnx_mps.InferenceSession(path if as_path else doubler(), providers=[provider(device)])
    assert [(port.name, port.shape) for port in session.get_overridable_initializers()] == [("w", [16])]
    assert [port.name for port in session.get_inputs()] == ["x"]
    np.testing.assert_array_equal(session.run(None, {"x": X, "w": -W})[0], -2 * X)
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize("method", ["add_initializer", "add_external_initializers"])
def test_options_that_replace_a_weight_are_refused(method):
    options, value = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(W)
    getattr(options, method)(*(("w", value) if method == "add_initializer" else (["w"], [value])))
    with pytest.raises(onnx_mps.UnsupportedError, match=f"'w' through {method};"):
        onnx_mps.InferenceSession(doubler(), options)


def test_a_data_file_given_in_memory_is_refused(path):
    onnx.save(onnx.load_from_string(doubler()), path, save_as_external_data=True, location="w.data", size_threshold=0)
    options = onnxruntime.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["w.data"], [W], [W.nbytes])
    with pytest.raises(onnx_mps.UnsupportedError, match=r"'w\.data'"):
        onnx_mps.InferenceSession(path, options)


def test_other_options_are_honoured_and_left_as_they_were():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.add_free_dimension_override_by_name("N", 4)
    session = onnx_mps.InferenceSession(doubler(), options)
    assert session.get_inputs()[0].shape == [4, 16]
    assert session.get_session_options().intra_op_num_threads == 2
    np.testing.assert_array_equal(onnxruntime.InferenceSession(doubler(), options).run(None, {"x": X})[0], 2 * X)


def test_run_options_that_matter_are_not_ignored(tmp_path):
    session, options = onnx_mps.InferenceSession(doubler()), onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    np.testing.assert_array_equal(session.run(None, {"x": X}, options)[0], 2 * X)
    options.terminate = True
    with pytest.raises(onnx_mps.InputError, match="terminate"):
        session.run(None, {"x": X}, options)
    with with_adapter(tmp_path) as options, pytest.raises(onnx_mps.UnsupportedError, match="adapter"):
        session.run(None, {"x": X}, options)


def test_values_stay_on_the_device_between_runs(counts):
    session = onnx_mps.InferenceSession(doubler())
    (value,) = session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)})
    counts.clear()
    (value,) = session.run_with_ort_values(["y"], {"x": value})
    assert (value.device_name(), value.shape(), value.data_type()) == ("mps", [4, 16], "tensor(float)")
    if counts:
        assert (bool(counts.launches), bool(counts.waits), bool(counts.uploads)) == (True, False, False)
    np.testing.assert_array_equal(value.numpy(), 4 * X)
    np.testing.assert_array_equal(onnxruntime.InferenceSession(doubler()).run(None, {"x": value})[0], 8 * X)


def test_it_still_serves_where_it_is_assigned_over_onnxruntimes_class(accelerator, monkeypatch):
    def session(path, sess_options=None, providers=(), **options):
        return onnx_mps.InferenceSession(path, sess_options, [provider(accelerator), *providers])

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    made = onnxruntime.InferenceSession(doubler(), onnxruntime.SessionOptions(), providers=[provider("cpu")])
    assert made.module.device.type == accelerator
    np.testing.assert_array_equal(made.run(None, {"x": X}, onnxruntime.RunOptions())[0], 2 * X)
