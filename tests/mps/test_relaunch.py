"""A 4-bit layer repeats its launch, and still follows whatever is done to its tensors."""

import numpy as np
import pytest
import torch

import onnx_mps
from tests.support.graphs import node_model


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("with_zeros", [False, True])
def test_a_repeated_launch_reads_todays_tensors(rows, with_zeros, counts):
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(256, size=shape, dtype=np.uint8) for shape in ((6, 2, 16), (6,)))
    x, scales, bias = (rng.standard_normal(shape, np.float32) for shape in ((rows, 64), (12,), (6,)))
    inputs = [x, codes, scales, zeros if with_zeros else None, None, bias]
    settings = {"K": 64, "N": 6, "bits": 4, "block_size": 32}
    model, _ = node_model("MatMulNBits", inputs, stored=range(1, 6), domain="com.microsoft", **settings)
    ours, theirs = (onnx_mps.load(model, trainable=False).to(device) for device in ("mps", "cpu"))
    wide = torch.randn(rows * 64 + 1, generator=torch.Generator().manual_seed(0))

    def compare():
        for view in lambda t: t[:-1].view(rows, 64), lambda t: t[1:].view(rows, 64), lambda t: t[1:].view(64, rows).T:
            torch.testing.assert_close(ours(view(wide.to("mps"))).cpu(), theirs(view(wide)), rtol=1e-4, atol=1e-3)

    compare()
    for module in ours, theirs:
        (layer,) = (each for each in module.modules() if isinstance(each, torch.nn.Linear))
        layer.weight_scale = layer.weight_scale * 2
        layer.weight_quantized.data = layer.weight_quantized.flip(0)
        layer.bias.add_(1)
    compare()
    assert counts.launches["matmul_nbits" if rows == 2 else "dequantize_rows"] == 6
