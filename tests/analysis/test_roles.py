"""Which stored tensors are learned follows from their use and their values, not from a name alone."""

import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper, parser
from torch import nn

import onnx_mps

STEPS = torch.arange(8.0)
ANGLES = STEPS[:, None] * 0.3 ** torch.arange(4.0)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Holder(nn.Module):
    """A layer, and a tensor of the given name that `use` applies after it or, if `first`, before it."""

    def __init__(self, name, tensor, use, first=False):
        super().__init__()
        self.fc, self.name, self.use, self.first = nn.Linear(8, 8), name, use, first
        (self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer)(name, tensor)

    def forward(self, x):
        tensor = getattr(self, self.name)
        return self.fc(self.use(x, tensor)) if self.first else self.use(self.fc(x).tanh(), tensor)


def through_torchscript(model):
    torch.onnx.export(model.eval(), (random(2, 8, 8),), file := io.BytesIO(), dynamo=False)
    return onnx_mps.load(file.getvalue())


def written(text, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    return onnx_mps.load(model)


@pytest.mark.parametrize(
    ("name", "tensor", "use"),
    [
        ("log_std", torch.zeros(8), lambda x, w: x * w.exp()),
        ("log_std", random(8), torch.mul),
        ("mask_proj", random(8, 8), torch.matmul),
        ("mask_emb", random(8), lambda x, w: torch.where(x > 0, w, x)),
        ("pe", random(1, 8, 8), torch.add),
        ("pe", torch.zeros(1, 8, 8), torch.add),
        ("window_scale", torch.ones(8), torch.mul),
        ("freqs", random(8), lambda x, w: (x * w).sin()),
        ("anchors", random(8, 8), torch.sub),
        ("mean", random(8), torch.mul),
        ("p", torch.tensor([3.0]), lambda x, w: (x + 2) ** w),
        ("ceiling", torch.tensor(0.5), torch.minimum),
        ("A_log", (STEPS + 1).log(), lambda x, w: x * -w.exp()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_parameter_trains_whatever_it_is_called(name, tensor, use):
    model = Holder(name, nn.Parameter(tensor), use)
    module = through_torchscript(model)
    for each in (module, model):
        each(random(2, 8, 8)).square().sum().backward()
    torch.testing.assert_close(*({key: p.grad for key, p in each.named_parameters()} for each in (module, model)))


@pytest.mark.parametrize(
    ("name", "tensor", "use", "first"),
    [
        ("pe", torch.cat([ANGLES.sin(), ANGLES.cos()], 1), torch.add, False),
        ("table", 3 * (ANGLES.repeat(1, 2) + 1).cos(), torch.mul, False),
        ("weights", torch.cat([ANGLES.sin(), ANGLES.cos()], 1), lambda x, w: x + w[x.argmax(-1)], False),
        ("mask", torch.ones(8, 8).tril(), torch.mul, False),
        ("mask", torch.ones(8), torch.mul, False),
        ("penalty", torch.full((8, 8), -1e9).triu(1), torch.add, False),
        ("inv_freq", 0.3**STEPS, lambda x, w: (x * w).sin(), False),
        ("taper", torch.hann_window(8), torch.mul, False),
        ("slopes", 0.7**STEPS, torch.mul, True),
        ("center", random(8, 8), torch.sub, True),
        ("spread", random(8).exp(), torch.div, True),
        ("feature_mean", random(8), torch.sub, False),
        ("feature_std", random(8).exp(), torch.div, False),
        ("eps", torch.tensor(1e-3), torch.add, False),
        ("kernel", torch.tensor([0.2, 0.6, 0.2]).repeat(8, 1, 1), lambda x, w: F.conv1d(x, w, groups=8), False),
        ("dft", (STEPS[:, None] * torch.arange(40) / 7).cos(), lambda x, w: (x @ w)[..., :8], True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_buffer_does_not_train_whatever_it_is_called(name, tensor, use, first):
    module = through_torchscript(Holder(name, tensor, use, first))
    assert set(dict(module.named_parameters())) == {"fc.weight", "fc.bias"}


def test_statistics_that_undo_a_standardisation_do_not_train():
    text = "g(float[N,8] x) => (y) { h = MatMul(x, w)  s = Mul(h, std)  y = Add(s, mean) }"
    assert len(list(written(text, w=random(8, 8), std=random(8).exp(), mean=random(8)).parameters())) == 1


@pytest.mark.parametrize(("op", "sign"), [("Sub", 1), ("Add", -1)])
def test_a_mean_image_is_a_buffer(op, sign):
    text = f"g(float[N,3,4,4] x) => (y) {{ h = {op}(x, a)  y = Conv(h, w) }}"
    module = written(text, a=sign * (120 + random(1, 3, 4, 4)), w=random(2, 3, 1, 1))
    assert ([p.numel() for p in module.parameters()], "a" in module.state_dict()) == ([6], True)


def test_a_bias_of_one_element_trains_where_no_shape_is_known():
    text = """g(float[N,4] x) => (y) { s = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)
              h = MatMul(s, w)  y = Add(h, c) }"""
    assert sum(p.numel() for p in written(text, w=random(4, 1), c=[[0.5]]).parameters()) == 5


@pytest.mark.parametrize("step", ["Softmax(v)", "Tanh(v)", "Mul(v, keep)", "LpNormalization(v)"])
def test_a_kernel_read_through_another_operator_trains(step):
    text = f"g(float[N,2,5] x) => (y) {{ k = {step}  y = Conv(x, k) }}"
    module = written(text, v=random(3, 2, 3), keep=random(3, 2, 3) > 0)
    assert [p.numel() for p in module.parameters()] == [18]


@pytest.mark.parametrize(
    ("number", "learned"),
    [(0.73105859, True), (-1.3862841, True), (0.044715, False), (48**-0.5, False), ((2 / np.pi) ** 0.5, False)],
)
def test_a_scalar_trains_unless_a_person_could_have_written_it(number, learned):
    text = "g(float[N,4] x) => (y) { h = MatMul(x, w)  y = Mul(h, s) }"
    assert ("s" in dict(written(text, w=random(4, 4), s=number).named_parameters())) == learned
