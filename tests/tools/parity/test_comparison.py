import numpy as np
import pytest

import onnx_mps
from onnx_mps.tools.parity.comparison import Measure, compare
from tests.support.parity_models import graph, normal


def test_errors_hide_neither_among_many_nor_behind_a_mask():
    many = np.ones(10**8 // 25, np.float32)
    assert not compare(np.concatenate([many[1:], [1.5]]), many).within(1e-3)
    assert not compare(np.float32([2, -3e38]), np.float32([1, -3e38])).within(1e-3)
    assert compare(np.float16([1, -65504]), np.float32([1, -3e38])).within(1e-3)
    assert not compare(np.float32([2e-9]), np.float32([1e-9])).within(1e-3)


@pytest.mark.parametrize("fill", [-1e4, -1e9])
@pytest.mark.parametrize("kept", [np.arange(10) < 8, np.arange(10) < 2, np.tri(64, 10, dtype=bool)])
def test_wrong_values_are_seen_beside_large_ones(kept, fill):
    text = 'g(float[N,8] x) => (y) { a = MatMul(x, "fc.weight")  y = Where(kept, a, fill) }'
    file = graph(text, fc__weight=normal(8, 10) / 4, kept=kept, fill=np.float32(fill))
    module = onnx_mps.load(file)
    assert onnx_mps.check_parity(module, normal(64, 8), reference=file).status == "agrees"
    module.fc.weight.data *= 1.02
    report = onnx_mps.check_parity(module, normal(64, 8), reference=file)
    assert (report.status, report.first_divergence.value) == ("disagrees", "a")


@pytest.mark.parametrize("lenient", [False, True])
def test_one_wrong_channel_of_scores_is_seen_beside_boxes(lenient):
    theirs = abs(normal(1, 5, 300)) * np.float32([300, 300, 300, 300, 0.01])[:, None]
    ours = theirs.copy()
    ours[:, 4] = 0
    difference = compare(ours, theirs, Measure(lenient))
    assert not difference.within(5e-2)
    assert "at [0, 4, " in difference.worst


def test_a_signal_is_seen_on_a_large_offset():
    assert not compare(1e4 - normal(100), 1e4 + normal(100)).within(1e-3)


def test_rounding_passes_in_dead_channels_and_near_zero():
    for seed in range(50):
        rng = np.random.default_rng(seed)
        values = rng.normal(rng.normal(-2, 2, (256, 1)), 1, (256, 49)).astype("f")
        noisy = values + rng.normal(0, 3e-6, values.shape).astype("f")
        assert compare(noisy, values).within(1e-3)
        assert compare(noisy.clip(0), values.clip(0)).within(1e-3)


def test_a_scaled_channel_is_told_from_scattered_flips():
    theirs, measure = normal(32, 512), Measure(lenient=True, floor=1 / 16, channels=-1)
    flipped = theirs + 0.03 * (np.random.default_rng(0).random(theirs.shape) < 0.01)
    assert compare(flipped, theirs, measure).within(5e-3)
    assert compare(theirs * (1 + 0.02 * (np.arange(512) == 7)), theirs, measure).worst == "most of channel 7"


def test_an_element_near_zero_is_not_taken_for_part_of_a_dead_channel():
    theirs = normal(24, 384)
    theirs[:, 0] *= 1e-9
    theirs[5, 100] = 1e-9
    ours = theirs.copy()
    ours[5, 100] = 1e-5
    assert compare(ours, theirs).within(1e-3)
