from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_mps
from tests import zoo
from tests.graphs import node_model
from tests.tools.models import X, stack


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


@pytest.fixture
def on_accelerator(accelerator):
    """The swapped class. These clients ask for the CPU provider by name, so it overrides that."""
    sessions = []

    def make(path, sess_options=None, providers=None):
        sessions.append(onnx_mps.InferenceSession(path, sess_options, [provider(accelerator), *providers]))
        return sessions[-1]

    yield make
    assert {session.module.device.type for session in sessions} == {accelerator}


@pytest.mark.download
def test_rapidocr_reads_the_same_text(on_accelerator, monkeypatch):
    rapidocr = pytest.importorskip("rapidocr_onnxruntime")
    page = (zoo.picture(np.random.default_rng(0), 1, 3, 160, 400)[0].transpose(1, 2, 0) * 255).astype(np.uint8)
    theirs, _ = rapidocr.RapidOCR(det_limit_side_len=160)(page)
    monkeypatch.setattr("rapidocr_onnxruntime.utils.infer_engine.InferenceSession", on_accelerator)
    ours, _ = rapidocr.RapidOCR(det_limit_side_len=160)(page)
    assert "graph" in theirs[0][1]
    assert [line[:2] for line in ours] == [line[:2] for line in theirs]
    assert [line[2] for line in ours] == pytest.approx([line[2] for line in theirs], abs=1e-4)


@pytest.mark.download
def test_piper_speaks_the_same_audio(on_accelerator, monkeypatch):
    piper = pytest.importorskip("piper")
    from huggingface_hub import hf_hub_download

    config = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json")

    def speak():
        voice = piper.PiperVoice.load(zoo.build("piper"), config)
        (chunk,) = voice.synthesize("A real module.", piper.SynthesisConfig(noise_scale=0, noise_w_scale=0))
        return chunk.audio_float_array

    theirs = speak()
    monkeypatch.setattr(onnxruntime, "InferenceSession", on_accelerator)
    assert np.linalg.norm(speak() - theirs) < 1e-3 * np.linalg.norm(theirs)
