"""Real models against onnxruntime: CPU provider, optimisations off, ‖ours − theirs‖ / ‖theirs‖ per output."""

import numpy as np
import pytest
import torch

import onnx_mps
from tests.support import zoo
from tests.support.zoo_reference import assert_within_rounding, expected, limit, relative_error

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


def decibels_apart(ours, theirs):
    return abs(band_levels(ours) - band_levels(theirs)).mean()


@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.parametrize("name", models(zoo.ZOO))
def test_agrees_with_onnxruntime(name, variant, device):
    path, feeds = zoo.build(name), zoo.feeds(name, variant)
    results = onnx_mps.load(path).to(device).run_numpy(feeds)
    if name in CHAOTIC:
        length = expected(name, variant)[0].size
        assert abs(results[0].size - length) <= (0.1 * length if name.endswith("_int8") else 0)
        assert_within_rounding(results, path, feeds, device, 2.0, decibels_apart)
    elif name.endswith(("_int8", "_qdq")):
        assert_within_rounding(results, path, feeds, device, limit(name))
    else:
        assert max(relative_error(*pair) for pair in zip(results, expected(name, variant), strict=True)) <= limit(name)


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


@pytest.mark.parametrize("name", CHAOTIC)
def test_parity_lays_a_chaotic_models_difference_to_rounding(name, accelerator):
    report = onnx_mps.check_parity(zoo.build(name), zoo.feeds(name), device=accelerator)
    assert len(report.steps) > 1000
    assert report.status == "rounding"


@pytest.mark.parametrize("name", ["resnet18_qdq", "minilm_int8", "minilm_q4"])
def test_a_quantised_model_survives_half_precision(name, accelerator):
    module = onnx_mps.load(zoo.build(name)).to(accelerator).half()
    assert onnx_mps.check_parity(module, zoo.feeds(name), reference=zoo.build(name)).ok
