"""The common layers trace with dynamic sizes."""

from functools import partial

import pytest
import torch

from onnx_mps.ops.standard import attention, conv, normalization, pad, pool
from tests.support.layer_checks import Layer, random_tensors

WEIGHT, SCALE = random_tensors((4, 4, 3, 3), (4,))
LAYERS = {
    "conv": partial(conv.conv, w=WEIGHT, b=SCALE, pads=[1, 1, 1, 1], kernel_shape=[3, 3]),
    "conv same": partial(conv.conv, w=WEIGHT, auto_pad="SAME_UPPER", strides=[2, 2]),
    "conv transpose": partial(conv.conv_transpose, w=WEIGHT, b=SCALE, auto_pad="SAME_UPPER", strides=[2, 2]),
    "max pool": lambda x: pool.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])[0],
    "max pool ceil": lambda x: pool.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)[0],
    "max pool same": lambda x: pool.max_pool(x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER")[0],
    "average pool": partial(pool.average_pool, kernel_shape=[2, 2], strides=[2, 2]),
    "average pool uneven": partial(
        pool.average_pool, kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1], ceil_mode=1
    ),
    "global pool": pool.global_average_pool,
    "pad to a multiple": lambda x: pad.pad(x, [0, 0, 0, 0, 0, 0, -x.shape[2] % 4, 0]),
    "pad reflect": partial(pad.pad, pads=[0, 0, 1, 1, 0, 0, 1, 1], mode="reflect"),
    "batch norm": lambda x: normalization.batch_normalization(x, SCALE, SCALE, SCALE, SCALE.abs())[0],
    "instance norm": partial(normalization.instance_normalization, scale=SCALE, b=SCALE),
    "layer norm": lambda x: normalization.layer_normalization(x.transpose(1, 3), SCALE, SCALE)[0],
    "rms norm": lambda x: normalization.rms_normalization(x.transpose(1, 3), SCALE),
    "attention": lambda x: attention.attention(x, x[:, :2], x[:, :2], None, x[:, 2:], x[:, 2:], is_causal=1)[0],
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_export_serves_other_sizes(name):
    if "pool" in name and torch.__version__ < "2.14":
        pytest.skip("torch 2.11's own pools tie an export to odd or even sizes")
    example, other = random_tensors((2, 4, 12, 6), (3, 4, 15, 6))
    dynamic = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Layer(LAYERS[name]), (example,), dynamic_shapes=(dynamic,))
    torch.testing.assert_close(program.module()(other), LAYERS[name](other))


def test_they_compile_as_one_graph():
    def every_layer(x):
        return [layer(x) for layer in LAYERS.values()]

    (x,) = random_tensors((2, 4, 12, 6))
    torch.testing.assert_close(torch.compile(every_layer, fullgraph=True, backend="eager")(x), every_layer(x))
