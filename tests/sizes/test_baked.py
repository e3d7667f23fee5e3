"""A size that an exporter baked in is refused, and a graph without one takes any size."""

import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from tests.support.text_graphs import normal, parsed

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula
        self.conv, self.gru = nn.Conv1d(4, 4, 3, padding=2), nn.GRU(4, 4, batch_first=True)
        self.table = nn.Parameter(torch.randn(4, 64))

    def forward(self, x):
        return self.formula(self, x, int(x.shape[-1]))


def assigned(x, n):
    x = x.clone()
    x[..., n // 2 :] = 0
    return x


def loaded(formula):
    original = Formula(formula).eval()
    torch.onnx.export(original, (torch.ones(1, 4, 30),), file := io.BytesIO(), dynamo=False, input_names=["audio"])
    return original, onnx_mps.load(file.getvalue())


# The input is [1, 4, n].
BAKED = {
    "slice": lambda m, x, n: x.cumsum(-1)[..., :n],
    "slice of a padded result": lambda m, x, n: m.conv(x)[..., :n],
    "half": lambda m, x, n: x[..., : n // 2],
    "second half": lambda m, x, n: x[..., n // 2 :],
    "all but the last": lambda m, x, n: x[..., : n - 1],
    "last": lambda m, x, n: x[..., n - 1],
    "parts": lambda m, x, n: x.split([n - 10, 10], -1)[0],
    "rows": lambda m, x, n: x.reshape(-1, 4 * n),
    "rows of a strided result": lambda m, x, n: x[..., ::2].reshape(-1, n // 2),
    "outer factor": lambda m, x, n: x.reshape(1, 4, n // 10, -1),
    "table": lambda m, x, n: x + m.table[:, :n],
    "positions": lambda m, x, n: x * torch.arange(n),
    "reversed": lambda m, x, n: x[..., torch.arange(n - 1, -1, -1)],
    "resize": lambda m, x, n: F.interpolate(m.conv(x), size=n),
    "window": lambda m, x, n: F.max_pool1d(x, n),
    "adaptive window": lambda m, x, n: F.adaptive_avg_pool1d(x, 3),
    "mean": lambda m, x, n: x.sum(-1) / n,
    "spread": lambda m, x, n: x.mean(-1, keepdim=True).expand(-1, -1, n),
    "sort": lambda m, x, n: x.topk(n)[0],
    "unrolled": lambda m, x, n: sum(x[..., step] for step in range(n)),
    "scale": lambda m, x, n: (x / n) @ x.transpose(1, 2),
    "root": lambda m, x, n: x.softmax(-1) * n**-0.5,
    "padding that came out as none": lambda m, x, n: m.conv(F.pad(x, (0, -n % 6))),
    "small adaptive window": lambda m, x, n: F.adaptive_max_pool1d(x, 15),
    "assignment": lambda m, x, n: assigned(x, n),
}
OPEN = {
    "layers": lambda m, x, n: F.max_pool1d(m.conv(x).relu(), 2).softmax(-1),
    "global pool": lambda m, x, n: x * F.adaptive_avg_pool1d(x, 1).sigmoid(),
    "recurrence": lambda m, x, n: m.gru(x.transpose(1, 2))[0][:, -1],
    "ends": lambda m, x, n: x[..., 1:] - x[..., :-1] + x[..., :1] + x[..., -1:] + x[..., 0, None],
    "padding taken off": lambda m, x, n: m.conv(x)[..., :-2],
    "limit": lambda m, x, n: x[..., :48],
    "rest": lambda m, x, n: x.reshape(1, 2, -1),
    "frames": lambda m, x, n: x.reshape(1, 4, -1, 5).mean(-1),
    "tokens as rows": lambda m, x, n: x.transpose(1, 2).reshape(-1, 4),
    "scale": lambda m, x, n: F.interpolate(x, scale_factor=2),
    "channels": lambda m, x, n: x[:, :2] * x[:, 2:],
    "scores": lambda m, x, n: (x.transpose(1, 2) @ x).softmax(-1) @ x.transpose(1, 2),
    "chunks": lambda m, x, n: x.chunk(2, -1)[0],
    "tanh GELU": lambda m, x, n: 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh()),
    "hard-swish": lambda m, x, n: x * F.relu6(x + 3) / 6,
    "reflection": lambda m, x, n: F.conv1d(F.pad(x, (1, 1), "reflect"), m.conv.weight, stride=2),
    "causal padding": lambda m, x, n: F.conv1d(F.pad(x, (2, 0)), m.conv.weight),
    "top 3": lambda m, x, n: x.topk(3)[0],
}


@pytest.mark.parametrize("name", BAKED)
def test_a_baked_size_is_refused(name):
    original, module = loaded(BAKED[name])
    x = torch.randn(3, 4, 30)
    torch.testing.assert_close(module(x), torch.cat([original(sample[None]) for sample in x]))
    for length in (60, 1):
        with pytest.raises(onnx_mps.InputError, match=rf"'audio' has size {length} on axis 2.* for 30, and node '/"):
            module(torch.ones(1, 4, length))


@pytest.mark.parametrize("name", OPEN)
def test_any_other_size_is_taken(name):
    original, module = loaded(OPEN[name])
    assert not module.onnx_sizes.batch.obstacle
    for shape in ((1, 4, 60), (3, 4, 15)):
        x = torch.randn(shape)
        torch.testing.assert_close(module(x), torch.cat([original(sample[None]) for sample in x]))


def test_sizes_that_the_graph_reads_stay_open():
    text = """g(float[1,6,4] x, float[1,6] mask) => (y) {
              s = Shape<end=2>(x)  t = Concat<axis=0>(s, heads)  r = Reshape(x, t)
              u = Concat<axis=0>(s, ones)  m = Reshape(mask, u)  y = Mul(r, m) }"""
    x, mask = normal(3, 9, 4), normal(3, 9)
    (y,) = onnx_mps.load(parsed(text, heads=[2, 2], ones=[1, 1])).run_numpy({"x": x, "mask": mask})
    np.testing.assert_allclose(y, (x * mask[..., None]).reshape(3, 9, 2, 2))


def test_padding_that_is_computed_in_floats_leaves_the_batch_alone():
    text = """g(float[1,8] x) => (y) { n = Shape<start=1>(x)  f = Cast<to=1>(n)  r = Sqrt(f)  k = Cast<to=7>(r)
              all = Concat<axis=0>(k, zeros)  pads = Gather(all, order)  y = Pad(x, pads) }"""
    module = onnx_mps.load(parsed(text, zeros=[0, 0, 0], order=[3, 2, 1, 0]))
    assert not module.onnx_sizes.batch.obstacle
    torch.testing.assert_close(module(torch.ones(3, 16)), F.pad(torch.ones(3, 16), [0, 4]))


def test_a_size_that_weights_fix_is_named_when_it_fails_and_follows_a_new_layer():
    original = nn.Sequential(nn.Conv1d(4, 2, 1), nn.Flatten(), nn.Linear(60, 3))
    torch.onnx.export(original, (torch.ones(1, 4, 30),), file := io.BytesIO(), dynamo=False)
    module = onnx_mps.load(file.getvalue())
    with pytest.raises(onnx_mps.InputError, match=r"size 20 on axis 2.* for 30.*/2/Gemm"):
        module(torch.ones(2, 4, 20))
    module[0], module[2] = nn.Conv1d(1, 2, 1), nn.Linear(40, 3)
    assert module(torch.ones(2, 1, 20)).shape == (2, 3)


def test_a_session_follows_the_same_rule():
    text = "g(float[1,30] x) => (y) { c = CumSum(x, axis)  s = Slice(c, zero, end, one)  y = Reshape(s, shape) }"
    model = parsed(text, axis=1, zero=[0], end=[30], one=[1], shape=[1, -1])
    session = onnx_mps.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    x = normal(3, 30)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], x.cumsum(1), 1e-4, 1e-5)
    with pytest.raises(onnx_mps.InputError, match="30"):
        session.run(None, {"x": normal(1, 50)})


def test_small_windows_are_baked_where_the_exporter_records_an_adaptive_pool():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(3)).eval()
    module = onnx_mps.load(torch.onnx.export(model, (torch.ones(1, 2, 6, 6),), verbose=False).model_proto)
    with pytest.raises(onnx_mps.InputError, match="exported for 6"):
        module(torch.ones(1, 2, 12, 12))


def test_a_vouched_axis_takes_any_size():
    original = Formula(lambda m, x, n: m.conv(x) / 30).eval()
    torch.onnx.export(original, (torch.ones(1, 4, 30),), file := io.BytesIO(), dynamo=False, input_names=["audio"])
    x = torch.randn(2, 4, 50)
    with pytest.raises(onnx_mps.InputError, match=r"dynamic_axes=\{'audio': \[2\]\}"):
        onnx_mps.load(file.getvalue())(x)
    module = onnx_mps.load(file.getvalue(), dynamic_axes={"audio": [-1]})
    torch.testing.assert_close([module(x), pickle.loads(pickle.dumps(module))(x)], [original(x)] * 2)
    for wrong, cause in (({"sound": [2]}, "inputs are"), ({"audio": [3]}, "has 3 axes")):
        with pytest.raises(onnx_mps.InputError, match=cause):
            onnx_mps.load(file.getvalue(), dynamic_axes=wrong)


def test_same_padding_takes_the_sizes_that_it_is_right_for():
    def same(m, x, n):
        for _ in range(2):
            x = F.conv1d(F.pad(x, (int(x.shape[-1]) % 2, 1)), m.conv.weight, stride=2)
        return x

    original, module = loaded(same)
    x = torch.randn(2, 4, 42)
    torch.testing.assert_close(module(x), original(x))
    with pytest.raises(onnx_mps.InputError, match="differs from 30 by a multiple of 4"):
        module(x[..., :32])


def test_a_batch_that_a_node_divides_by_is_refused():
    module = onnx_mps.load(parsed("g(float[3,4] x) => (y) { y = Div(x, n) }", n=np.float32(3)))
    with pytest.raises(onnx_mps.InputError, match="number of samples"):
        module(torch.ones(5, 4))


def test_a_constant_result_ties_every_axis_but_the_batch():
    text = "g(float[1,8] x) => (y, priors) { y = Relu(x)  priors = Neg(table) }"
    module = onnx_mps.load(parsed(text, table=np.float32([[0, 1], [2, 3]])))
    assert module(torch.ones(3, 8))[0].shape == (3, 8)
    with pytest.raises(onnx_mps.InputError, match="axis 1"):
        module(torch.ones(1, 16))


@pytest.mark.parametrize(
    ("length", "formula"),
    [
        (2, lambda m, x, n: x.sum(-1) / (n - 1)),
        (2, lambda m, x, n: x.roll(n // 2, -1)),
        (3, lambda m, x, n: x.topk(n // 2)[0]),
        (3, lambda m, x, n: x.abs() ** (1 / n)),
        (4, lambda m, x, n: x.tanh() * n**-0.5),
        (4, lambda m, x, n: x.reshape(1, -1, n)),
        (6, lambda m, x, n: F.avg_pool1d(x, n // 2)),
    ],
)
def test_a_small_size_is_not_taken_for_the_models_own_number(length, formula):
    torch.onnx.export(Formula(formula).eval(), (torch.ones(1, 4, length),), file := io.BytesIO(), dynamo=False)
    with pytest.raises(onnx_mps.InputError, match="baked in"):
        onnx_mps.load(file.getvalue())(torch.ones(1, 4, 2 * length))
