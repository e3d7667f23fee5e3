import numpy as np
import pytest
from onnx import TensorProto

from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, normal, ours, pick, reference


@pytest.mark.parametrize("opset", [17, 20])
def test_dft_matches_the_reference(device, opset):
    rng = np.random.default_rng(opset)
    for _ in range(24):
        rank, inverse, onesided = pick(rng, 2, 3, 6), pick(rng, 0, 1), pick(rng, 0, 1)
        parts = inverse + 1 if onesided else pick(rng, 1, 2)
        x = normal(rng, *ints(rng, 2, 5, rank), parts, dtype=pick(rng, np.float32, np.float32, np.float64))
        length, axis = pick(rng, None, np.int64(rng.integers(1, 9))), int(rng.integers(rank)) - pick(rng, 0, rank + 1)
        details = {"opset": opset, "inverse": inverse, "onesided": onesided, "stored": (1, 2)}
        if opset == 17:
            check(device, "DFT", [x, length], reference, axis=axis, **details)
        else:
            check(device, "DFT", [x, length, np.int64(axis)], reference, **details)


def test_stft_matches_onnxruntime(device):
    rng = np.random.default_rng(0)
    for _ in range(12):
        length, step = np.int64(pick(rng, 4, 5, 8)), np.int64(rng.integers(1, 6))
        window = normal(rng, length)
        operands = [normal(rng, 2, 21, *pick(rng, (), (1,))), step]
        operands += pick(rng, [window], [window, length], [None, length])
        check(device, "STFT", operands, stored=(1, 3), onesided=pick(rng, 0, 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_stft_of_a_complex_signal(device, dtype):
    signal = normal(np.random.default_rng(0), 2, 9, 2, dtype=dtype)
    operands = [signal, np.int64(2), np.hanning(4).astype(dtype)]
    expected = reference("STFT", operands, onesided=0)
    assert_same(ours(device, "STFT", operands, onesided=0), expected, *(2 * [5 * np.finfo(dtype).eps]))


def test_transforms_of_nothing(device):
    assert ours(device, "DFT", [np.zeros((0, 6, 1), np.float32)], onesided=1)[0].shape == (0, 4, 2)
    assert ours(device, "STFT", [np.zeros((1, 3, 1), np.float32), np.int64(2), None, np.int64(4)])[0].shape == (
        1,
        0,
        3,
        2,
    )


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("output_datatype", [TensorProto.FLOAT, TensorProto.DOUBLE])
def test_windows_match_onnxruntime(device, op_type, periodic, output_datatype):
    check(device, op_type, [np.int64(13)], periodic=periodic, output_datatype=output_datatype)


@pytest.mark.parametrize(("bands", "length", "rate", "top"), [(8, 16, 8192, 4096), (80, 400, 16000, 7600)])
def test_mel_weight_matrix_matches_onnxruntime(device, bands, length, rate, top):
    check(device, "MelWeightMatrix", [*np.int64([bands, length, rate]), *np.float32([20, top])])


def test_an_exported_phase_of_constant_frames_is_finite_and_on_the_side_of_plus_pi(device):
    """PyTorch exports `angle` as Atan(imag / real), and adds pi only where imag > 0."""
    signal = np.full((1, 32, 1), -0.5, np.float32)
    (spectrum,) = ours(device, "STFT", [signal, np.int64(4), None, np.int64(8)], stored=(1, 3))
    assert np.isfinite(spectrum[..., 1] / spectrum[..., 0]).all()
    assert (spectrum[:, :, 0, 1] > 0).all()
