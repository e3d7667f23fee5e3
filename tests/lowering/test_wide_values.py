"""Values that stay in float32 under half precision, where they cross from one block to another."""

import torch
from torch import nn

import onnx_mps
from tests.support.nn_models import export
from tests.support.random_programs import Call


class TwoSteps(nn.Module):
    """The exporter computes the steps' common work once. A cosine in the second keeps that in float32."""

    def __init__(self, first, second):
        super().__init__()
        self.steps, self.linear = nn.ModuleList([first, second]), nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(self.steps[0](x)) + self.steps[1](x)


def test_the_wide_result_of_a_stock_layer_is_narrowed_for_the_next():
    torch.manual_seed(0)
    original = TwoSteps(Call(lambda x: x * x.sigmoid()), Call(lambda x: (x * x.sigmoid()).cumsum(0).cos()))
    x = torch.randn(2, 4)
    module = onnx_mps.load(export(original, (x,), "torchscript")).bfloat16()
    assert type(module.steps[0]) is nn.SiLU
    # bfloat16 keeps 8 bits, and results of about 1 have a few roundings in them.
    torch.testing.assert_close(module(x).float(), original(x), rtol=0, atol=2**-5)
