import ctypes
import os
import queue
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime import InferenceSession, IOBinding, OrtValue, get_available_providers
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf
from typer.testing import CliRunner

import onnx_mps
from onnx_mps.integrations.onnxruntime import serving
from onnx_mps.ir import operators
from onnx_mps.onnxruntime_internals import RealSession
from onnx_mps.tools.cli import app
from tests.support import environments
from tests.support.graphs import node_model
from tests.support.session_models import W, doubler, with_adapter
from tests.support.tool_models import X, stack

CPU, MPS = "CPUExecutionProvider", "MPSExecutionProvider"
pytestmark = pytest.mark.filterwarnings("error::onnx_mps.SessionFallbackWarning")


@pytest.fixture(autouse=True)
def needs_mps(accelerator):
    if accelerator != "mps":
        pytest.skip("these tests name the mps provider")


@pytest.fixture
def patched():
    with onnx_mps.patch_onnxruntime():
        yield


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(operators, "_TABLE", {key: dict(meanings) for key, meanings in operators._TABLE.items()})


@pytest.mark.parametrize("providers", [None, [CPU], [MPS], [(MPS, {}), CPU], ["CoreMLExecutionProvider", CPU]])
def test_a_class_imported_earlier_runs_on_the_device(providers, patched, counts):
    session = InferenceSession(doubler(), providers=providers)
    assert type(session) is onnxruntime.InferenceSession
    assert session.get_providers() == list(session.get_provider_options()) == [MPS, CPU]
    counts.clear()
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)
    assert counts.launches


def test_it_can_be_undone_and_its_sessions_outlive_it():
    before = dict(vars(InferenceSession))
    outer = onnx_mps.patch_onnxruntime()
    with onnx_mps.patch_onnxruntime("cpu"):
        assert InferenceSession(doubler()).get_providers() == [CPU]
    session = InferenceSession(doubler())
    assert get_available_providers()[0] == onnxruntime.get_available_providers()[0] == MPS
    outer.undo()
    outer.undo()
    assert dict(vars(InferenceSession)) == before
    assert MPS not in get_available_providers() + InferenceSession(doubler(), providers=[CPU]).get_providers()
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "mps")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(session.run_with_ort_values(None, {"x": binding.get_outputs()[0]})[0].numpy(), 4 * X)


def run_often(session, x, counts):
    """Whether the last of many runs used the device."""
    for _ in range(10):
        counts.clear()
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], 2 * x)
    return bool(counts.launches)


@pytest.fixture
def onnxruntime_takes(monkeypatch):
    """Sets what a run on onnxruntime takes, by a clock that only such runs move."""
    state, run = SimpleNamespace(now=0.0, seconds=None, runs=0), RealSession.run

    def timed(session, names, feeds, options=None):
        state.now, state.runs = state.now + state.seconds(len(feeds["x"])), state.runs + 1
        return run(session, names, feeds, options)

    monkeypatch.setattr(RealSession, "run", timed)
    monkeypatch.setattr(serving, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


def test_each_size_of_input_runs_where_it_is_faster(patched, virtual_device, counts, onnxruntime_takes):
    onnxruntime_takes.seconds = lambda rows: 1e-5 * rows  # the device's one launch and one wait take 2e-4
    session, few, many = InferenceSession(doubler()), np.ones((2, 16), "f"), np.ones((200, 16), "f")
    assert not run_often(session, few, counts)
    assert session.get_providers() == list(session.get_provider_options()) == [CPU]
    assert run_often(session, many, counts)
    assert session.get_providers() == [MPS, CPU]
    runs = onnxruntime_takes.runs
    assert run_often(session, np.tile(many, (4, 1)), counts) and onnxruntime_takes.runs == runs
    assert not run_often(session, few[:1], counts)


def test_a_long_run_is_repeated_on_onnxruntime_only_once(patched, virtual_device, counts, onnxruntime_takes):
    onnxruntime_takes.seconds = lambda rows: 1
    assert run_often(InferenceSession(doubler()), X, counts)
    assert onnxruntime_takes.runs == 1


def test_a_device_that_is_named_keeps_its_sessions(virtual_device, counts, onnxruntime_takes):
    with onnx_mps.patch_onnxruntime("mps"):
        assert run_often(InferenceSession(doubler()), X, counts)
    assert onnxruntime_takes.runs == 0


@pytest.mark.parametrize("target", ["cpu", "mps"])
def test_a_binding_leaves_the_device_only_if_its_values_are_on_the_host(
    patched, virtual_device, counts, onnxruntime_takes, target
):
    onnxruntime_takes.seconds = lambda rows: 1e-6
    session = InferenceSession(doubler())
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", target)
    for _ in range(10):
        counts.clear()
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 2 * X)
    assert bool(counts.launches) == (target == "mps") == (binding.get_outputs()[0].device_name() == "mps")


def test_a_file_that_has_changed_never_answers_for_the_session(path, tmp_path):
    path.write_bytes(doubler())
    with onnx_mps.patch_onnxruntime("mps"):
        session = InferenceSession(path)
    os.utime(path, ns=(0, 0))
    with with_adapter(tmp_path) as options, pytest.raises(onnx_mps.UnsupportedError, match="adapter"):
        session.run(None, {"x": X}, options)


def test_a_subclass_keeps_its_methods(patched):
    class Negating(InferenceSession):
        def run(self, names, feeds):
            return [-result for result in super().run(names, feeds)]

    session = Negating(doubler())
    session.set_providers([CPU])
    assert session.get_providers()[0] == MPS
    np.testing.assert_array_equal(session.run(None, {"x": X, "w": 2 * W})[0], -4 * X)


def test_a_model_that_we_cannot_serve_stays_with_one_warning(patched, own_registry, monkeypatch):
    monkeypatch.delitem(sys.modules, "onnx2torch", raising=False)  # if a test has imported it, its Mul would serve
    for key in [key for key in operators._TABLE if "Mul" in key]:
        del operators._TABLE[key]
    with pytest.warns(onnx_mps.SessionFallbackWarning, match="stays on onnxruntime.*Mul") as caught:
        session = InferenceSession(doubler(), providers=[MPS, CPU], provider_options=[{}, {}])
        session.set_providers([MPS])
    assert (len(caught), session.get_providers()) == (1, [CPU])
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], 2 * X)
    assert type(session.io_binding()) is IOBinding


def test_options_that_we_cannot_serve_are_honoured_by_onnxruntime(patched, path):
    options, weight = onnxruntime.SessionOptions(), OrtValue.ortvalue_from_numpy(-W)
    options.add_initializer("w", weight)
    with pytest.warns(onnx_mps.SessionFallbackWarning, match="add_initializer"):
        np.testing.assert_array_equal(InferenceSession(doubler(), options).run(None, {"x": X})[0], -2 * X)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    with pytest.warns(onnx_mps.SessionFallbackWarning, match="optimized_model_filepath"):
        InferenceSession(doubler(), options)
    assert path.exists()


def test_a_run_that_we_cannot_serve_moves_the_session(patched, tmp_path):
    session = InferenceSession(doubler())
    with with_adapter(tmp_path) as options, pytest.warns(onnx_mps.SessionFallbackWarning, match="adapter") as caught:
        for _ in range(2):
            np.testing.assert_array_equal(session.run(None, {"x": X}, options)[0], -2 * X)
    assert (len(caught), session.get_providers()) == (1, [CPU])


def test_the_callers_mistakes_raise_onnxruntimes_errors(patched):
    with pytest.raises(InvalidProtobuf):
        InferenceSession(b"no model")
    session = InferenceSession(doubler())
    with pytest.raises(InvalidArgument, match="rank"):
        session.run(None, {"x": X[0]})
    assert session.get_providers()[0] == MPS


def test_bound_values_stay_on_the_device(patched, counts):
    session, state = InferenceSession(doubler()), OrtValue.ortvalue_from_numpy(X, "mps")
    binding = IOBinding(session)
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    counts.clear()
    session.run_with_iobinding(binding)
    if counts:
        assert (bool(counts.launches), bool(counts.waits), bool(counts.uploads)) == (True, False, False)
    assert isinstance(state, OrtValue)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], 4 * X)
    state.update_inplace(X)
    binding.bind_ortvalue_output("y", result := OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "mps"))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(result.numpy(), 2 * X)
    assert session.create_ortvalue_from_shape_and_type([2], np.int64, "mps").device_name() == "mps"


def test_the_callers_own_buffers_are_read_and_written(patched):
    session, x, y = InferenceSession(doubler()), torch.ones(2, 16), torch.zeros(2, 16)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (2, 16), x.data_ptr())
    binding.bind_output("y", "cpu", 0, np.float32, (2, 16), y.data_ptr())
    x *= 3
    session.run_with_iobinding(binding)
    assert y.eq(6).all()
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(array := np.zeros((2, 16), np.float32)))
    session.run_with_iobinding(binding)
    assert (array == 6).all()
    binding.bind_output("y", "cpu", 0, np.float32, (1, 16), y.data_ptr())
    with pytest.raises(onnx_mps.InputError, match=r"\[2, 16\].*\[1, 16\]"):
        session.run_with_iobinding(binding)


def test_the_address_of_a_value_on_mps_is_that_of_host_memory(patched, counts):
    value = OrtValue.ortvalue_from_numpy(X, "mps")
    memory = np.ctypeslib.as_array((ctypes.c_float * X.size).from_address(value.data_ptr()))
    assert value.device_name() == "cpu"
    np.testing.assert_array_equal(memory, X.ravel())
    memory[:] = 7
    assert (value.numpy() == 7).all()


def test_run_async_reports_results_and_errors(patched):
    session, calls = InferenceSession(doubler()), queue.Queue()
    for x in (X, X[0]):
        session.run_async(None, {"x": x}, lambda *call: calls.put(call), "mine")
    (results, data, error), failed = calls.get(timeout=60), calls.get(timeout=60)
    np.testing.assert_array_equal(results[0], 2 * X)
    assert (data, error, failed[0]) == ("mine", "", [])
    assert "rank" in failed[2]


def test_strings_and_sequences_pass_through(patched):
    model, feeds = node_model("StringConcat", [np.array(["a"], object), np.array(["b"], object)])
    assert InferenceSession(model.SerializeToString()).run(None, feeds)[0].tolist() == ["ab"]
    model, feeds = node_model("SplitToSequence", [X])
    np.testing.assert_array_equal(np.concatenate(InferenceSession(model.SerializeToString()).run(None, feeds)[0]), X)


def test_parity_and_bench_still_reach_onnxruntime(patched, own_registry, path, monkeypatch):
    onnx_mps.register_op("Tanh")(lambda x: x.clamp(-1, 1))
    path.write_bytes(stack().SerializeToString())
    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    assert onnx_mps.check_parity(path).status == "disagrees"
    result = CliRunner().invoke(app, ["bench", str(path), "--runs", "2", "--warm-up", "0", "--device", "cpu"])
    assert "onnxruntime CPU" in result.stdout
    assert "failed" not in result.stdout


@pytest.mark.long
def test_exec_runs_a_program_as_python_would(tmp_path):
    (tmp_path / "double.onnx").write_bytes(doubler())
    (tmp_path / "beside.py").write_text("from onnxruntime import InferenceSession")
    (tmp_path / "program.py").write_text("""
import sys
from beside import InferenceSession

if __name__ == "__main__":
    session = InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
    print(sys.argv[2:], session.run(None, {"x": [[1.5] * 16]})[0][0, 0], type(session._sess).__name__)
""")
    arguments = [tmp_path / "program.py", tmp_path / "double.onnx", "--help", "--device", "x"]
    printed = environments.run(sys.executable, "-m", "onnx_mps", "exec", *arguments)
    assert printed == "['--help', '--device', 'x'] 3.0 ServedSession\n"


@pytest.mark.download
@pytest.mark.quick
def test_the_oldest_onnxruntime_that_we_allow():
    """The environment of the other tests has the newest."""
    oldest = "1.30"
    assert f'"onnxruntime>={oldest}"' in (environments.ROOT / "pyproject.toml").read_text()
    python = environments.python_with(f"onnxruntime=={oldest}.0")
    environments.run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/integrations/onnxruntime")


def test_a_bad_index_that_the_device_reports_late_is_onnxruntimes_error(patched):
    model, feeds = node_model("Gather", [X, np.array([[0, 99]])], stored=[0])
    session = InferenceSession(model.SerializeToString())
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        session.run(None, feeds)
    np.testing.assert_array_equal(session.run(None, {"x1": np.array([[0, 1]])})[0][0], X[:2])
    assert session.get_providers()[0] == MPS
