import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnx_mps.ops.standard.conv import deform_conv
from tests.support import shader_checks
from tests.support.graphs import assert_matches_onnxruntime, node_model
from tests.support.layer_checks import normal, pick
from tests.support.shader_checks import work_of

pytestmark = shader_checks.STRICT_SHADERS


def random_case(rng, rank, batch=2):
    group, offset_group, channels = pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 2, 4, 18)
    lengths, kernel = rng.integers(5, 8, rank), rng.integers(1, 4, rank)
    strides, dilations, pads = rng.integers(1, 3, rank), rng.integers(1, 3, rank), rng.integers(0, 3, (2, rank))
    sizes = (lengths + pads.sum(0) - dilations * (kernel - 1) - 1) // strides + 1
    taps = offset_group * math.prod(kernel)
    inputs = [
        normal(rng, batch, channels, *lengths),
        0.2 * normal(rng, 4, channels // group, *kernel),
        2 * normal(rng, batch, taps * rank, *sizes),
        normal(rng, 4),
        normal(rng, batch, taps, *sizes),
    ]
    geometry = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.flatten().tolist()}
    return inputs, geometry | {"group": group, "offset_group": offset_group}


def test_matches_onnxruntime(device):
    rng = np.random.default_rng(0)
    for _ in range(40):
        inputs, attributes = random_case(rng, 2, batch=pick(rng, 0, 1, 2, 2))
        inputs[2] = inputs[2].round(pick(rng, 0, 6))
        inputs[3:] = [pick(rng, array, None) for array in inputs[3:]]
        model, feeds = node_model("DeformConv", inputs, stored=(1, 3), opset=pick(rng, 19, 22), **attributes)
        assert_matches_onnxruntime(model, feeds, device)


@pytest.mark.parametrize("rank", [1, 3])
def test_a_uniform_offset_is_a_convolution_of_the_shifted_input(rank, device):
    """onnxruntime and ONNX's reference have two spatial axes only."""
    rng = np.random.default_rng(rank)
    x, w = torch.tensor(normal(rng, 2, 3, *[5, 6, 7][:rank])), torch.tensor(normal(rng, 4, 3, *[2, 3, 2][:rank]))
    shifts, shifted = [0.25, 0.5, 0.875][:rank], x
    for axis, shift in enumerate(shifts, 2):
        following = torch.cat([shifted, torch.zeros_like(shifted)], axis).narrow(axis, 1, x.shape[axis])
        shifted = shifted.lerp(following, shift)
    expected = (F.conv1d if rank == 1 else F.conv3d)(shifted, w)
    offset = torch.tensor(shifts * w[0, 0].numel()).reshape(1, -1, *[1] * rank).expand(2, -1, *expected.shape[2:])
    y = deform_conv(x.to(device), w.to(device), offset.to(device))
    torch.testing.assert_close(y.cpu(), expected, rtol=1e-4, atol=1e-5)


def test_four_spatial_axes(device):
    x = torch.arange(16.0).reshape(1, 1, 2, 2, 2, 2).to(device)
    y = deform_conv(x, torch.ones(1, 1, 1, 1, 1, 1, device=device), torch.full((1, 4, 2, 2, 2, 2), 0.5, device=device))
    assert y.flatten()[[0, -1]].tolist() == [7.5, 15 / 16]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_gradients_halves_and_strides(rank, accelerator):
    inputs, attributes = random_case(np.random.default_rng(rank), rank)
    function = partial(deform_conv, **attributes)
    shader_checks.assert_gradients_match_cpu(function, inputs, accelerator)
    shader_checks.assert_half_follows_float(function, inputs, accelerator)
    shader_checks.assert_ignores_strides(function, inputs, accelerator)


def test_sampling_is_one_shader_launch(counts):
    inputs, attributes = random_case(np.random.default_rng(0), 2)
    work = work_of(partial(deform_conv, **attributes), inputs, counts)
    assert (work.launches["deform_sample"], work.launches["gather"], work.waits, work.uploads) == (1, 0, {}, {})


def test_an_offset_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"offset must have shape \[1, 8, 2, 2\]"):
        deform_conv(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 2, 2), torch.ones(1, 8, 3, 3))
