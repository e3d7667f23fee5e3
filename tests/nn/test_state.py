"""No state leaks from one call into another, and the plain path shows itself to tools."""

import inspect
import io
import threading
import traceback
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from tests.support import originals
from tests.support.devices import ACCELERATOR

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """A module from a function of (module, *inputs) and its named children."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def export(original, *inputs, open_axis=None, **options):
    names = [f"in{i}" for i in range(len(inputs))]
    axes = None if open_axis is None else {"in0": {open_axis: "n"}}
    file = io.BytesIO()
    torch.onnx.export(original.eval(), inputs, file, dynamo=False, input_names=names, dynamic_axes=axes, **options)
    return file.getvalue()


def load(original, *inputs, **options):
    return onnx_mps.load(export(original, *inputs, **options))


def same(ours, expected):
    torch.testing.assert_close(ours.detach().cpu(), expected.detach().cpu(), rtol=1e-4, atol=1e-4)


def _dropout_stays(original, x, place):
    model = load(original, x).to(ACCELERATOR)
    for each in (model, original.to(ACCELERATOR)):
        each.head[place] = nn.Dropout(0.5, inplace=True)
        each.train()
    for call in range(3):
        torch.manual_seed(call)
        expected = original(x.to(ACCELERATOR))
        torch.manual_seed(call)
        same(model(x), expected)


def test_in_place_dropout_stays():
    head = nn.Sequential(nn.Linear(8, 16), nn.Hardswish(), nn.Dropout(), nn.Linear(16, 4))  # MobileNetV3's classifier
    _dropout_stays(Net(lambda m, x: m.head(m.body(x)), body=nn.Linear(8, 8), head=head), torch.randn(2, 8), 2)


def test_compiling_keeps_the_order_of_calls():
    def forward(m, x):
        x = m.stem(x)
        shortcut = m.shortcut(x)
        return shortcut + m.out(m.conv(m.act(x)))

    layers = dict(stem=nn.Conv2d(3, 4, 1), shortcut=nn.Conv2d(4, 4, 1), conv=nn.Conv2d(4, 4, 3, padding=1))
    original, x = Net(forward, act=nn.ReLU(), out=nn.Tanh(), **layers), torch.randn(2, 3, 5, 5)
    model = load(original, x).to(ACCELERATOR)
    model.act.inplace = original.act.inplace = True
    with torch.no_grad():
        same(model(x), original(x))


class _TimedBlock(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation, self.linear, self.time = activation, nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, t):
        return self.linear(x) + self.time(self.activation(t))


def _shared_work_stays_right(activation, first_step, device):
    def forward(m, x, t):
        t = m.embed(t)
        return m.b(m.a(x, t), t)

    original = Net(forward, embed=nn.Linear(4, 4), a=_TimedBlock(activation), b=_TimedBlock(activation))
    x, t = torch.randn(2, 4), torch.randn(2, 4)
    model = load(original, x, t).to(device)
    for each in (model, original):
        each.a.time = nn.Sequential(first_step, each.a.time)
    with torch.no_grad():
        same(model(x, t), original(x, t))
    with torch.inference_mode():
        same(model(x, t), original(x, t))


def test_shared_work_under_inference_mode():
    _shared_work_stays_right(F.silu, nn.ReLU(inplace=True), ACCELERATOR)


def _hook_leaves_no_trace(original, x, name, hook, device):
    model = load(original, x, do_constant_folding=False).to(device)
    with torch.no_grad():
        with model.get_submodule(name).register_forward_pre_hook(hook):
            model(x)
        same(model(x), original(x))


def test_removed_hook_leaves_constants_alone():
    def shift(layer, inputs):
        inputs[0].add_(1)

    original = Net(lambda m, x: m.out(x + m.places(torch.arange(5))), places=nn.Embedding(12, 4), out=nn.Linear(4, 4))
    _hook_leaves_no_trace(original, torch.randn(2, 5, 4), "places", shift, ACCELERATOR)


class _Positioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, table):
        return self.linear(x + table)


def test_captured_table_is_the_users():
    original = Net(lambda m, x: m.block(x, (torch.arange(x.shape[1])[:, None] * 0.3).sin()), block=_Positioned())
    x, seen = torch.randn(2, 5, 4), []
    model = load(original, x, open_axis=1)
    with model.block.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[1].detach().numpy())):
        model(x)
    seen[0] -= seen[0].mean()  # as for a plot
    same(model(x), original(x))


def _overlapping(model, layer, first, second):
    """`second` starts while `first` is inside `layer`, and ends after it. A lock in the library only delays this."""
    first_inside, second_inside, first_done, results = *(threading.Event() for _ in range(3)), {}

    def wait(layer, inputs):
        is_first = threading.current_thread().name == "first"
        (first_inside if is_first else second_inside).set()
        (second_inside if is_first else first_done).wait(2)

    def run_first():
        results["first"] = first()
        first_done.set()

    with layer.register_forward_pre_hook(wait):
        (thread := threading.Thread(target=run_first, name="first")).start()
        first_inside.wait(5)
        results["second"] = second()
        thread.join()
    return results


def test_fed_defaults_in_threads():
    original, x = Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(2, 4)
    model = load(original, x, keep_initializers_as_inputs=True)
    calls = [lambda value=value: model(x, **{"b.bias": torch.full((4,), value)}) for value in (5.0, 7.0)]
    _overlapping(model, model.a, *calls)
    same(model(x), original(x))  # long after both calls have returned


def _class_patch_applies(kind, forward, original, x):
    model = load(original, x)
    with mock.patch.object(kind, "forward", forward):
        same(model(x), original(x))


def test_forward_patched_on_the_class():
    original = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    _class_patch_applies(nn.Linear, lambda m, x: F.linear(x, m.weight.sign(), m.bias), original, torch.randn(2, 4))


def _result_stays_editable(layers, x):
    def forward(m, x):
        for layer in m.layers:
            x = layer(x).tanh() * 2 + x
        return x

    model, gain = (
        load(Net(forward, layers=nn.ModuleList(layers)), x).to(ACCELERATOR),
        torch.ones((), device=ACCELERATOR, requires_grad=True),
    )
    for _ in range(3):
        with torch.no_grad():
            y = model(x)
        y *= gain  # a learned temperature on a frozen model's result
        assert y.requires_grad


def test_a_result_is_no_view():
    _result_stays_editable([nn.Linear(4, 4) for _ in range(5)], torch.randn(2, 4))


def test_tracebacks_and_inspect_show_the_code_that_runs(device):
    module, (ids, *others) = originals.pair("bert", device=device)[0], originals.arguments("bert", device)
    with pytest.raises(onnx_mps.ExecutionError) as caught:
        module(ids, *(x[:, :2] for x in others))
    frames = [
        frame for error in (caught.value, caught.value.__cause__) for frame in traceback.extract_tb(error.__traceback__)
    ]
    assert all(frame.line for frame in frames) and any("call_layer(self." in frame.line for frame in frames)
    assert inspect.getsource(module._onnx_code.run) == module.code


def test_the_profiler_sees_the_layers(device):
    original, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)), torch.randn(2, 4)
    model = load(original, x).to(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True) as profile:
        model(x)
    assert sum(event.name.startswith("nn.Module: Linear") for event in profile.events()) == 2
