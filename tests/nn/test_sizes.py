"""Calling a model that was exported for one batch size with another."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.text_graphs import normal, parsed

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Tokens(nn.Module):
    """A class token, and heads that are merged with the batch."""

    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = x.reshape(len(x), 8, 16).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return self.attention(x, x, x, need_weights=True)[0][:, 0]


class Net(nn.Module):
    def __init__(self, tail=nn.Identity):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.tokens, self.fc, self.tail = Tokens(), nn.Linear(8, 3), tail()

    def forward(self, x):
        return self.tail(self.fc(self.tokens(self.norm(self.conv(x)).relu())))


class Positive(nn.Module):
    def forward(self, x):
        return x[x > -100].reshape(1, 3)


def exported(model, *example):
    model.eval()
    torch.onnx.export(model, example, file := io.BytesIO(), dynamo=False, do_constant_folding=False)
    return file.getvalue()


def pair(batch=1, **options):
    torch.manual_seed(0)
    original = Net(**options)
    return original, onnx_mps.load(exported(original, torch.ones(batch, 3, 4, 4)))


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_training_follows_the_original_over_changing_batches(batch, device):
    original, module = pair(batch)
    module.to(device)
    for model, place in ((original, "cpu"), (module, device)):
        optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
        for count in (5, 3, 1, 4):
            x = torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(count))
            optimizer.zero_grad()
            model(x.to(place)).square().mean().backward()
            optimizer.step()
    state = module.state_dict()
    assert state["tokens.token"].shape == (1, 1, 8)
    for name in ("conv.weight", "norm.running_mean", "norm.running_var", "tokens.token", "fc.weight"):
        torch.testing.assert_close(state[name].cpu(), original.state_dict()[name], rtol=1e-4, atol=1e-5)


def test_hooks_and_blocks_see_a_real_batch():
    (original, module), seen, x = pair(), [], torch.randn(5, 3, 4, 4)
    for model in (original, module):
        for part in (model.norm, model.tokens):
            part.register_forward_hook(lambda _, inputs, result: seen.append(result))
        model(x)
    torch.testing.assert_close(seen[2:], seen[:2])
    features = torch.randn(7, 8, 4, 4)
    torch.testing.assert_close(copy.deepcopy(module.tokens)(features), original.tokens(features))


def test_an_unpickled_module_takes_any_batch():
    (original, module), x = pair(), torch.randn(3, 3, 4, 4)
    torch.testing.assert_close(pickle.loads(pickle.dumps(module))(x), original(x))


@pytest.mark.long
def test_compile_and_export_keep_the_batch_open():
    original, module = pair()
    program = torch.export.export(module, (torch.ones(2, 3, 4, 4),), dynamic_shapes=[{0: torch.export.Dim("n", min=2)}])
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    for count in (3, 5):
        x = torch.randn(count, 3, 4, 4)
        torch.testing.assert_close([program.module()(x), compiled(x)], [original(x)] * 2)
    with pytest.raises(onnx_mps.InputError, match="baked in"):
        torch.compile(module, backend="eager")(torch.ones(1, 3, 2, 8))


@pytest.mark.long
def test_sample_by_sample_gives_results_and_gradients_but_no_batch_statistics(device):
    original, module = pair(tail=Positive)
    x = torch.randn(3, 3, 4, 4)
    expected, found = torch.cat([original(sample[None]) for sample in x]), module.to(device)(x.to(device))
    (expected.sum() + found.sum().cpu()).backward()
    torch.testing.assert_close([found.cpu(), module.conv.weight.grad.cpu()], [expected, original.conv.weight.grad])
    assert "sample by sample" in str(onnx_mps.inspect(module))
    assert "NonZero" in onnx_mps.inspect(module).to_dict()["sizes"]["sample_by_sample"]

    with pytest.raises(onnx_mps.InputError, match=r"sample by sample.*NonZero.*BatchNorm 'norm'"):
        module.train()(x.to(device))
    assert module(x[:1].to(device)).shape == (1, 3)


def per_sample(model, axes, **feeds):
    """onnxruntime's result for each of three samples. `axes` has the batch axis of the inputs that have one."""
    return [
        run_onnxruntime(model, {name: x.take([i], axes[name]) if name in axes else x for name, x in feeds.items()})
        for i in range(3)
    ]


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x)  y = Sub(x, m)",
        "y = Softmax<axis=0>(x)",
        "t = Transpose(x)  s = MatMul(x, t)  y = MatMul(s, x)",
        "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
        """m = ReduceSum<keepdims=0>(x)  zero = Constant<value_float=0.0>()  c = Greater(m, zero)  y = If(c)<
           then_branch = a() => (float[1,4] u) { u = Relu(x) }, else_branch = b() => (float[1,4] v) { v = Neg(x) }>""",
    ],
)
def test_samples_are_never_mixed_though_nothing_is_baked_in(body):
    model, x = parsed(f"g(float[1,4] x) => (y) {{ {body} }}"), np.float32([[1, 2, 3, 4], [-9, 1, 2, 3], [0, 50, 1, 2]])
    expected = np.concatenate([y for (y,) in per_sample(model, {"x": 0}, x=x)])
    assert_same(onnx_mps.load(model).run_numpy({"x": x}), [expected])


def test_a_branch_on_a_flag_takes_a_whole_batch():
    text = """g(float[1,4] x, bool c) => (y) { y = If(c)<
              then_branch = a() => (float[1,2,2] u) { u = Reshape(x, s) },
              else_branch = b() => (float[1,2,2] v) { v = ConstantOfShape(s) }> }"""
    module, x = onnx_mps.load(parsed(text, s=[1, 2, 2])), torch.randn(3, 4)
    assert not module.onnx_sizes.batch.obstacle
    torch.testing.assert_close([module(x, True), module(x, False)], [x.reshape(3, 2, 2), torch.zeros(3, 2, 2)])


def test_each_sample_gets_its_own_noise():
    module = onnx_mps.load(parsed("g(float[1,64] x) => (y) { n = RandomNormal<shape=[1,64]>()  y = Add(x, n) }"))
    first, second = module(torch.zeros(2, 64))
    assert not torch.equal(first, second)


def test_an_input_left_at_one_sample_is_shared_and_other_counts_must_agree():
    text = "g(float[1,4] x, float[1,2] c) => (y) { j = Concat<axis=1>(x, c)  y = Reshape(j, s) }"
    module, x, c = onnx_mps.load(parsed(text, s=[1, 3, 2])), torch.randn(3, 4), torch.randn(1, 2)
    torch.testing.assert_close(module(x, c), torch.cat([x, c.expand(3, 2)], 1).reshape(3, 3, 2))
    with pytest.raises(onnx_mps.InputError, match=r"'x' holds 3 samples.*'c' holds 2"):
        module(x, torch.ones(2, 2))


def test_a_setting_costs_no_extra_runs_unless_it_differs_between_samples():
    text = "g(float[1,6] x, int64[1] n) => (y) { p = Slice(x, zero, n, one)  y = ReduceSum(p, one) }"
    module, x = onnx_mps.load(parsed(text, zero=[0], one=[1])), torch.randn(3, 6)
    assert module.onnx_sizes.batch.apart == (1,)
    torch.testing.assert_close(module(x, [4]), x[:, :4].sum(1, keepdim=True))
    expected = torch.stack([row[:n].sum(0, keepdim=True) for row, n in zip(x, (2, 6, 3))])
    torch.testing.assert_close(module(x, [2, 6, 3]), expected)


@pytest.mark.parametrize("steps", ["1", "5", "T"])
def test_a_state_has_its_batch_second(steps):
    text = f"""g(float[{steps},1,3] x, float[1,1,2] h) => (y, state) {{
               all, state = GRU<hidden_size=2>(x, w, r, , , h)  y = Reshape(all, s) }}"""
    model = parsed(text, w=normal(1, 6, 3), r=normal(1, 6, 2), s=[-1, 1, 2])
    feeds = {"x": normal(1 if steps == "1" else 5, 3, 3), "h": normal(1, 3, 2)}
    expected = [np.concatenate(parts, 1) for parts in zip(*per_sample(model, {"x": 1, "h": 1}, **feeds))]
    assert_same(onnx_mps.load(model).run_numpy(feeds), expected)


def test_results_without_a_batch_axis_are_stacked_and_those_without_samples_come_once():
    text = """g(float[1,3] x) => (vector, number, anchors) {
              vector = Squeeze(x)  number = ReduceMax<keepdims=0>(x)  anchors = Neg(table) }"""
    module, x = onnx_mps.load(parsed(text, table=np.float32([[1, 2], [3, 4]]))), torch.randn(5, 3)
    assert [y.shape for y in module(x[:1])] == [(3,), (), (2, 2)]
    torch.testing.assert_close(module(x), (x, x.amax(1), -torch.tensor([[1.0, 2], [3, 4]])))


def test_results_whose_sizes_differ_between_samples_cannot_be_joined():
    module = onnx_mps.load(parsed("g(float[1,3] x) => (y) { n = NonZero(x)  u = Unsqueeze(n, a)  y = Neg(u) }", a=[0]))
    with pytest.raises(onnx_mps.InputError, match=r"\[1, 2, 1\] for one sample and \[1, 2, 2\]"):
        module(torch.tensor([[1.0, 0, 0], [1, 1, 0]]))


@pytest.mark.parametrize("body", ["y = Add(x, table)", "c = CumSum(x, zero)  y = Reshape(c, shape)"])
def test_a_first_axis_that_is_no_batch_is_refused(body):
    model = parsed(f"g(float[4,3] x) => (y) {{ {body} }}", table=normal(4, 3), zero=0, shape=[4, 3, 1])
    with pytest.raises(onnx_mps.InputError, match=r"size 8 on axis 0.* for 4.*cannot be opened as a batch"):
        onnx_mps.load(model)(torch.ones(8, 3))


def test_rows_and_counts_that_depend_on_the_data_are_joined():
    text = """g(float[1,3] x) => (found, count) {
              row = Squeeze(x, zero)  places = NonZero(row)  found = Transpose(places)  count = Shape<end=1>(found) }"""
    found, count = onnx_mps.load(parsed(text, zero=[0]))(torch.tensor([[1.0, 0, 0], [0, 1, 1]]))
    assert (found.tolist(), count.tolist()) == ([[0], [1], [2]], [1, 2])


def test_a_class_token_and_its_position_accumulate_their_own_gradients():
    text = """g(float[1,2,4] x) => (y) {
              tokens = Concat<axis=1>(token, x)  positions = Concat<axis=1>(first, rest)
              y = Add(tokens, positions) }"""
    model = parsed(text, token=normal(1, 1, 4), first=normal(1, 1, 4), rest=normal(1, 2, 4))
    module = onnx_mps.load(model, roles={"*": "parameter"})
    for count in (1, 1, 3):
        (module(torch.ones(count, 2, 4)) * 2).sum().backward()
    assert [weight.grad.unique().tolist() for weight in module.parameters()] == [[10]] * 3


class Formula(nn.Module):
    def __init__(self, formula, **layers):
        super().__init__()
        self.formula = formula
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, *inputs):
        return self.formula(self, *inputs)


def _two_towers(m, images, texts):
    images = m.vision(images.reshape(int(images.shape[0]), 6))
    texts = m.text(texts).reshape(int(texts.shape[0]), 4)
    return images, texts, images @ texts.t(), (images[:, None] - texts[None]).abs().sum(-1).t()


@pytest.mark.parametrize("counts", [(3, 3), (1, 4), (2, 1), (2, 5), (1, 1)])
def test_a_file_for_one_pair_scores_every_pair(counts, tmp_path):
    original = Formula(_two_towers, vision=nn.Linear(6, 4), text=nn.Linear(5, 2))
    module = onnx_mps.load(exported(original, torch.ones(1, 2, 3), torch.ones(1, 2, 5)))
    images, texts = torch.randn(counts[0], 2, 3), torch.randn(counts[1], 2, 5)
    torch.testing.assert_close(module(images, texts), original(images, texts))
    path = onnx_mps.save_onnx(module, tmp_path / "open.onnx", dynamic_batch=True)
    feeds = dict(zip(module.input_names, (images.numpy(), texts.numpy())))
    assert_same(run_onnxruntime(path, feeds), module.run_numpy(feeds))


def test_a_pair_is_found_behind_attention_pooling():
    """Its axes of size 1 hide which of them is the batch, as in SigLIP."""

    def scores(m, images, texts):
        pooled = m.pool(torch.ones(int(images.shape[0]), 1, 4), images, images)[0][:, 0]
        return texts @ pooled.t(), pooled

    original = Formula(scores, pool=nn.MultiheadAttention(4, 2, batch_first=True))
    module = onnx_mps.load(exported(original, torch.ones(1, 3, 4), torch.ones(1, 4)))
    images, texts = torch.randn(2, 3, 4), torch.randn(5, 4)
    torch.testing.assert_close(module(images, texts), original(images, texts))


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: torch.cat([x[:1] * 2, x[1:]]),
        lambda m, x: (x.reshape(int(x.shape[0]), 24) @ x.flatten(1).t()).softmax(-1),
    ],
)
def test_a_model_that_relates_its_samples_is_not_run_on_each(formula):
    original, x = Formula(formula), torch.randn(3, 3, 8)
    module = onnx_mps.load(exported(original, x[:1]))
    torch.testing.assert_close(module(x[:1]), original(x[:1]))
    with pytest.raises(onnx_mps.InputError, match="cannot be opened as a batch"):
        module(x)


def test_an_empty_part_of_each_sample():
    original, x = Formula(lambda m, x: torch.cat([x[0, :3] * 2, x[0, 3:]])[None]), torch.randn(2, 3, 8)
    torch.testing.assert_close(onnx_mps.load(exported(original, x[:1]))(x), x * 2)


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y.squeeze(),
        lambda y: y.squeeze().sigmoid(),
        lambda y: y.squeeze(0),
        lambda y: y[0].softmax(0),
        lambda y: y.reshape(-1),
        lambda y: y.reshape(-1).softmax(0),
        lambda y: y.t(),
        lambda y: y - y.mean(),
        lambda y: y.reshape(1, -1, 1).sum(0),
    ],
)
def test_opening_the_batch_leaves_a_heads_width_open(tail, width):
    original = Formula(lambda m, x: tail(m.head(m.body(x).tanh())), body=nn.Linear(6, 6), head=nn.Linear(6, width))
    module, x = onnx_mps.load(exported(original, torch.ones(1, 6))), torch.randn(3, 6)
    module.head = original.head = nn.Linear(6, 8)
    torch.testing.assert_close(module(x[:1]), original(x[:1]))
    (join,), each = module.onnx_sizes.batch.joins, [original(sample[None]) for sample in x]
    torch.testing.assert_close(module(x), torch.stack(each) if join == "stack" else torch.cat(each, join))


def test_rows_of_places_take_a_batch_in_one_pass():
    def rows(m, x):
        return m.boxes(x).permute(2, 3, 0, 1).reshape(-1, 4)

    original, seen = Formula(rows, boxes=nn.Conv2d(3, 8, 3, stride=2)), []
    module, x = onnx_mps.load(exported(original, torch.ones(1, 3, 8, 8))), torch.randn(3, 3, 10, 14)
    module.boxes.register_forward_hook(lambda layer, inputs, result: seen.append(len(result)))
    torch.testing.assert_close(module(x), torch.cat([original(sample[None]) for sample in x]))
    assert seen == [3]
