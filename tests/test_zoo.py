"""Real models against onnxruntime: CPU provider, optimisations off, ‖ours − theirs‖ / ‖theirs‖ per output."""

from functools import lru_cache

import numpy as np
import onnx
import pytest
import torch

import onnx_mps
from tests import zoo
from tests.graphs import run_onnxruntime

pytestmark = pytest.mark.download

QUICK = {"minilm", "minilm_q4", "resnet18_bn", "unet_dynamo", "ppocr_cls", "silero_vad"}
# Their shapes depend on their data, or they branch on an input.
MUST_WAIT = {"kokoro", "kokoro_int8", "piper", "silero_vad", "fasterrcnn_ts"}
# onnxruntime often misses the limits against itself when one input or weight moves by its last bit.
CHAOTIC = {
    "kokoro": "it feeds on the phases of STFT bins whose imaginary part is only rounding noise",
    "kokoro_int8": "besides, one flipped rounding in its quantised text encoder changes the durations",
}


def models(names):
    return [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in names]


def limit(name):
    """Quantised activations round, so one step can flip and spread."""
    return 5e-2 if name.endswith(("_int8", "_qdq")) else 1e-2 if name.endswith("_fp16") else 1e-3


@lru_cache(maxsize=2)
def expected(name, variant):
    model = zoo.build(name)
    if name == "smollm2_q4_cache":
        # At accuracy level 4 onnxruntime rounds activations to int8.
        model = onnx.load(model)
        for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return run_onnxruntime(model, zoo.feeds(name, variant))


def assert_sounds_alike(ours, theirs, slack):
    """The waveform's phase is chaotic: onnxruntime differs from itself by 50% between optimisation levels."""
    assert abs(ours.size - theirs.size) <= slack
    frames = min(ours.size, theirs.size) // 600
    loudness = [wave.ravel()[: frames * 600].reshape(frames, 600).std(1) for wave in (ours, theirs)]
    assert np.corrcoef(*loudness)[0, 1] > 0.9


@pytest.mark.parametrize("name", models(zoo.ZOO))
def test_agrees_with_onnxruntime(name, accelerator, request):
    if name in CHAOTIC:
        request.applymarker(pytest.mark.xfail(reason=CHAOTIC[name], raises=AssertionError, strict=False))
    module = onnx_mps.load(zoo.build(name))
    for device in ("cpu", accelerator):
        for variant in (0, 1):
            results = module.to(device).run_numpy(zoo.feeds(name, variant))
            for ours, theirs in zip(results, expected(name, variant), strict=True):
                if name.startswith("kokoro"):
                    assert_sounds_alike(ours, theirs, slack=1200 if name.endswith("_int8") else 0)
                    continue
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                assert np.linalg.norm(ours.astype(float) - theirs) <= limit(name) * np.linalg.norm(theirs.astype(float))


@pytest.mark.parametrize("name", models(name for name in zoo.ZOO if name not in MUST_WAIT))
def test_a_warm_pass_neither_waits_nor_uploads(name, counts):
    module = onnx_mps.load(zoo.build(name)).to("mps")
    first, second = ({key: torch.from_numpy(x).to("mps") for key, x in zoo.feeds(name, v).items()} for v in (1, 0))
    with torch.no_grad():
        module(**first)
        module(**second)
        counts.clear()
        module(**first)
    assert counts.launches
    assert not counts.waits
    assert not counts.uploads


@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize("name", CHAOTIC)
def test_a_chaotic_model_has_no_faulty_node(name, variant, accelerator):
    report = onnx_mps.check_parity(zoo.build(name), zoo.feeds(name, variant), device=accelerator)
    assert len(report.steps) > 1000
    assert [step.text for step in report.steps if step.at_fault] == []


@pytest.mark.parametrize("name", ["resnet18_qdq", "minilm_int8", "minilm_q4"])
def test_a_quantised_model_survives_half_precision(name, accelerator):
    module = onnx_mps.load(zoo.build(name)).to(accelerator).half()
    assert onnx_mps.check_parity(module, zoo.feeds(name), reference=zoo.build(name)).ok
