"""Real models against onnxruntime: CPU provider, optimisations off, ‖ours − theirs‖ / ‖theirs‖ per output."""

import numpy as np
import pytest
import torch

import onnx_mps
from tests.support import zoo
from tests.support.zoo_reference import expected, limit

pytestmark = pytest.mark.download

QUICK = {"minilm", "minilm_int8", "minilm_q4", "resnet18_bn", "unet_dynamo", "ppocr_cls", "silero_vad"}
# Their shapes depend on their data, or they branch on an input.
MUST_WAIT = {"kokoro", "kokoro_int8", "piper", "silero_vad", "fasterrcnn_ts"}
# Their waveform is chaotic: it feeds on the phases of STFT bins whose imaginary part is only rounding noise, and in
# int8 one flipped rounding changes the durations. So they are held to how they sound, and node by node.
CHAOTIC = ("kokoro", "kokoro_int8")


def models(names):
    return [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in names]


def band_levels(wave):
    """The mean power spectrum in decibels: a Hann window of 512, a hop of 256, and 32 bands of 8 bins."""
    frames = np.lib.stride_tricks.sliding_window_view(wave.ravel(), 512)[::256]
    power = abs(np.fft.rfft(frames * np.hanning(512))[:, :256]) ** 2
    return 10 * np.log10(power.mean(0).reshape(32, 8).mean(1))


def assert_sounds_alike(ours, theirs, length_slack):
    assert abs(ours.size - theirs.size) <= length_slack * theirs.size
    assert abs(band_levels(ours) - band_levels(theirs)).mean() <= 2


@pytest.mark.parametrize("name", models(zoo.ZOO))
def test_agrees_with_onnxruntime(name, accelerator):
    module = onnx_mps.load(zoo.build(name))
    for device in ("cpu", accelerator):
        for variant in (0, 1):
            results = module.to(device).run_numpy(zoo.feeds(name, variant))
            for ours, theirs in zip(results, expected(name, variant), strict=True):
                if name in CHAOTIC:
                    assert_sounds_alike(ours, theirs, length_slack=0.1 if name.endswith("_int8") else 0)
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
    assert report.status == "rounding"


@pytest.mark.parametrize("name", ["resnet18_qdq", "minilm_int8", "minilm_q4"])
def test_a_quantised_model_survives_half_precision(name, accelerator):
    module = onnx_mps.load(zoo.build(name)).to(accelerator).half()
    assert onnx_mps.check_parity(module, zoo.feeds(name), reference=zoo.build(name)).ok
