"""What a module does around its work on mps."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx import helper

import onnx_mps
from onnx_mps.mps.kernels.kernel import checked_or_warn
from onnx_mps.testing import presenting
from tests.support.graphs import make_model

IDS = np.array([[1, 2, 3]])


def embeddings(*more, outputs=("y",), **options):
    """Words from a table of 50, and positions from one of 8."""
    nodes = [
        helper.make_node("Gather", ["words", "ids"], ["w"], name="/words/Gather"),
        helper.make_node("Size", ["ids"], ["length"]),
        helper.make_node("Range", ["zero", "length", "one"], ["steps"]),
        helper.make_node("Gather", ["places", "steps"], ["p"], name="/places/Gather"),
        helper.make_node("Add", ["w", "p"], ["y"]),
        *more,
    ]
    rng = np.random.default_rng(0)
    weights = {"words": rng.random((50, 4), np.float32), "places": rng.random((8, 4), np.float32), "zero": 0, "one": 1}
    return onnx_mps.load(make_model(nodes, {"ids": IDS}, outputs, weights), **options).to("mps")


@pytest.mark.parametrize("trainable", [True, False])
def test_a_wait_of_the_callers_raises_torchs_own_error(virtual_device, trainable):
    module = embeddings(trainable=trainable)
    module(torch.tensor([[1, 7]]).to("mps"))  # a first call may wait, to probe its shaders
    y = module(torch.tensor([[1, 77]]).to("mps"))
    with pytest.raises(torch.AcceleratorError, match=r"index 77 .* with size 50$"):
        y.cpu()
    assert torch.AcceleratorError.__init__ is RuntimeError.__init__


def test_a_wait_of_ours_raises_our_error(counts):
    with pytest.raises(onnx_mps.ExecutionError, match=r"index 61 .* 50 entries in node '/words/Gather'.* input 'ids'"):
        embeddings().run_numpy({"ids": IDS + 60})
    with pytest.raises(onnx_mps.ExecutionError, match=r"'/words/Gather'") as caught:
        embeddings(helper.make_node("NonZero", ["y"], ["z"]), outputs=["z"])(IDS + 60)
    assert "NonZero" not in str(caught.value)


def test_a_session_names_a_bad_token(counts):
    node = helper.make_node("Gather", ["words", "ids"], ["y"], name="lookup")
    model = make_model([node], {"ids": IDS}, ["y"], {"words": np.ones((50, 4), np.float32)})
    with pytest.raises(onnx_mps.ExecutionError, match=r"'lookup'.* input 'ids'"):
        onnx_mps.InferenceSession(model.SerializeToString()).run(None, {"ids": IDS + 60})


def test_a_shaders_first_probe_does_not_swallow_a_bad_index(virtual_device):
    torch.ones(3, device="mps")[torch.tensor([5]).to("mps")]
    with pytest.raises(torch.AcceleratorError, match="index 5"):
        checked_or_warn(lambda: torch.ones(1, device="mps").item(), "probed", torch.float32)


def test_a_sequence_that_is_too_long_is_named(counts):
    with pytest.raises(onnx_mps.OnnxMpsError, match=r"'/places/Gather'"):
        embeddings().run_numpy({"ids": np.ones((1, 9), np.int64)})


def test_an_error_of_the_callers_own_is_left_alone(virtual_device):
    module = embeddings()
    module(IDS)
    with pytest.raises(torch.AcceleratorError, match=r"with size 3$"):
        torch.ones(3, device="mps")[torch.tensor([5]).to("mps")].cpu()


def test_a_module_does_not_move_to_a_device_that_would_abort(virtual_device):
    module = embeddings().cpu()
    with presenting(torch="2.16", macos="14.6"):
        for moved in (module, torch.nn.Sequential(module)):
            with pytest.raises(onnx_mps.OnnxMpsError, match="needs macOS 15"):
                moved.to("mps")
        assert module.half().device.type == "cpu"


def test_modules_take_turns_on_mps(counts):
    modules, running, most = [embeddings(), embeddings()], set(), []

    def dwell(*_):
        running.add(threading.get_ident())
        time.sleep(0.002)
        most.append(len(running))
        running.remove(threading.get_ident())

    for module in modules:
        module.words.register_forward_hook(dwell)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: modules[i % 2].run_numpy({"ids": IDS}), range(12)))
    assert most == [1] * 12
