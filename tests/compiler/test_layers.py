"""BatchNorm, activation layers and quantised convolutions share a chain's launch, and still act as modules."""

import copy
import weakref

import pytest
import torch
from torch import nn

import onnx_mps
from tests.support import quantized
from tests.support.nn_models import export

ACTIVATIONS = [
    nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 0.25), nn.LeakyReLU(0.3), nn.ELU(0.7), nn.CELU(2.0), nn.SELU(), nn.GELU(),
    nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh(), nn.Softplus(),
]  # fmt: skip


class Residual(nn.Module):
    """A convolution and its activation, then a BatchNorm, a sum and an activation."""

    def __init__(self, activation, rank=2):
        super().__init__()
        self.conv, self.first = getattr(nn, f"Conv{rank}d")(4, 4, 3, padding=1), copy.deepcopy(activation)
        self.norm, self.second = getattr(nn, f"BatchNorm{rank}d")(4), copy.deepcopy(activation)
        for values in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(values, 0.5, 2)

    def forward(self, x):
        return self.second(self.norm(self.first(self.conv(x))) + x)


def pair(activation=ACTIVATIONS[0], rank=2, device="mps"):
    """Our module on the device, its original on the CPU, and an input."""
    torch.manual_seed(0)
    original, x = Residual(activation, rank).eval(), torch.randn(2, 4, *[5] * rank)
    return onnx_mps.load(export(original, (x,), "torchscript", opset_version=20)).to(device), original, x


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_an_activation_layer_joins_the_launch_before_it(activation, counts):
    module, original, x = pair(activation)
    assert type(module.first) is type(activation)
    with torch.no_grad():
        torch.testing.assert_close(module(x).cpu(), original(x))
    assert counts.launches == {"strided_convolution": 1}


@pytest.mark.parametrize(("rank", "launches"), [(1, 1), (3, 2)])
def test_a_batch_norm_of_any_rank_joins(rank, launches, counts):
    module, original, x = pair(rank=rank)
    with torch.no_grad():
        torch.testing.assert_close(module(x).cpu(), original(x))
    assert counts.launches.total() == launches


def without_statistics(module):
    module.norm.running_mean = module.norm.running_var = None


EDITS = {
    "hook on an activation": lambda m: m.first.register_forward_hook(lambda _, __, y: y - 1),
    "pre-hook on an activation": lambda m: m.second.register_forward_pre_hook(lambda _, x: (-x[0],)),
    "another activation": lambda m: setattr(m, "second", nn.Tanh()),
    "no activation": lambda m: setattr(m, "first", nn.Identity()),
    "slope": lambda m: setattr(m.second, "negative_slope", 0.9),
    "forward": lambda m: setattr(m.first, "forward", torch.neg),
    "hook on the convolution": lambda m: m.conv.register_forward_hook(lambda _, __, y: -y),
    "hook on the norm": lambda m: m.norm.register_forward_hook(lambda _, __, y: -y),
    "another norm": lambda m: setattr(m, "norm", nn.GroupNorm(2, 4, affine=False)),
    "eps": lambda m: setattr(m.norm, "eps", 3.0),
    "statistics": lambda m: m.norm.running_var.mul_(4),
    "no statistics": without_statistics,
    "no bias": lambda m: setattr(m.norm, "bias", None),
    "training": lambda m: m.train(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_what_is_done_to_a_layer_counts(edit, accelerator):
    module, original, x = pair(nn.LeakyReLU(0.3), device=accelerator)
    with torch.no_grad():
        before = module(x).cpu()
        for each in module, original:
            EDITS[edit](each)
        after = module(x).cpu()
        torch.testing.assert_close(after, original(x))
    torch.testing.assert_close(module.state_dict(), original.state_dict(), check_device=False)
    assert not torch.allclose(before, after)


def test_gradients_come_from_the_layers(accelerator):
    module, original, x = pair(nn.Hardsigmoid(), device=accelerator)
    for each in module, original:
        each(x).square().sum().backward()
    found, expected = ({name: p.grad.cpu() for name, p in each.named_parameters()} for each in (module, original))
    torch.testing.assert_close(found, expected)


def test_the_compiler_gets_the_layers(device):
    module, original, x = pair(device=device)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(x).cpu(), original(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_as_close_as_the_originals(dtype, counts):
    module, original, x = pair()
    with torch.no_grad():
        exact, found, plain = original(x), module.to(dtype)(x).cpu(), original.to(dtype)(x.to(dtype))
    assert found.dtype == dtype and (found - exact).norm() <= (plain - exact).norm()
    assert counts.launches["strided_convolution"] == 1


def test_a_batch_norm_of_one_channel_is_not_broadcast(accelerator):
    module, _, x = pair(device=accelerator)
    module.norm = nn.BatchNorm2d(1).to(accelerator).eval()
    with torch.no_grad(), pytest.raises(onnx_mps.ExecutionError, match="BatchNormalization"):
        module(x)


def test_an_activation_that_runs_by_itself_finds_the_chains_operands_freed(device):
    module, _, x = pair(device=device)
    operands, alive = [], []
    module.first.register_forward_hook(lambda _, __, y: operands.append(weakref.ref(y)))
    module.second.register_forward_pre_hook(lambda *_: alive.append(operands[0]() is not None))
    with torch.no_grad():
        module(x)
    assert alive == [False]


def test_a_quantised_convolution_takes_its_rounding_along(counts):
    file, feeds = quantized.quantized("vision", "qdq"), quantized.feeds("vision")
    module = onnx_mps.load(file).to("mps")
    module.run_numpy(feeds)
    counts.clear()
    module.run_numpy(feeds)
    if counts:
        fused, dequantised = counts.launches["strided_convolution"], counts.launches["dequantize_layer"]
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(lambda _, __, y: y * 0)
    counts.clear()
    (hooked,) = module.run_numpy(feeds)
    assert (hooked == hooked[0]).all()
    assert counts.launches["strided_convolution"] == 0 < fused and counts.launches["dequantize_layer"] == dequantised
