"""LSTM, GRU and RNN come back as torch's layers."""

import copy
import pickle

import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.devices import ACCELERATOR
from tests.support.graphs import run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore")


class Tagger(nn.Module):
    def __init__(self, rnn, returns="all"):
        super().__init__()
        self.rnn, self.returns = rnn, returns
        self.head = nn.Linear(rnn.hidden_size * (1 + rnn.bidirectional), 3) if returns != "state" else None

    def forward(self, x, *states):
        y, last = self.rnn(x, states if len(states) == 2 else next(iter(states), None))
        last = last if isinstance(last, tuple) else (last,)
        if self.returns == "state":
            return (last[0][-1].tanh(),)
        return (self.head(y), *last) if self.returns == "all" else (self.head(y),)


def states(count, *shape):
    return [torch.randn(shape) for _ in range(count)]


# The model, its further inputs, and the exporter's options.
TORCHSCRIPT, DYNAMO = {"dynamo": False}, {"dynamo": True, "verbose": False}
UNFOLDED = TORCHSCRIPT | {"do_constant_folding": False}
ANY_BATCH = {"dynamic_shapes": ({0: "batch"},)}
ANY_SIZE = TORCHSCRIPT | {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
CASES = {
    "lstm": lambda: (Tagger(nn.LSTM(8, 6, 2, batch_first=True), "sequence"), [], TORCHSCRIPT),
    "lstm with states": lambda: (Tagger(nn.LSTM(8, 6, 3, bidirectional=True)), states(2, 6, 5, 6), TORCHSCRIPT),
    "lstm unfolded": lambda: (Tagger(nn.LSTM(8, 6, 2, bidirectional=True)), [], UNFOLDED),
    "gru's last state": lambda: (Tagger(nn.GRU(8, 6, 2, batch_first=True), "state"), [], TORCHSCRIPT),
    "lstm, any size": lambda: (Tagger(nn.LSTM(8, 6, batch_first=True), "sequence"), [], ANY_SIZE),
    "unbiased gru": lambda: (Tagger(nn.GRU(8, 6, bias=False, bidirectional=True)), states(1, 2, 5, 6), TORCHSCRIPT),
    "rnn": lambda: (Tagger(nn.RNN(8, 6, 2, nonlinearity="relu", batch_first=True)), [], TORCHSCRIPT),
    # Its matrices are too big for the exporter to fold, and its biases are not.
    "dynamo lstm": lambda: (Tagger(nn.LSTM(8, 48, 2, batch_first=True, bidirectional=True)), [], DYNAMO),
    "dynamo, any batch": lambda: (Tagger(nn.LSTM(8, 6, 2, batch_first=True)), [], DYNAMO | ANY_BATCH),
    "dynamo gru": lambda: (Tagger(nn.GRU(8, 6, 2)), states(1, 2, 5, 6), DYNAMO),
}  # fmt: skip


def export_case(name, folder):
    torch.manual_seed(0)
    original, given, options = CASES[name]()
    inputs, path = (torch.randn(2, 5, 8), *given), folder / "model.onnx"
    torch.onnx.export(original.eval(), inputs, path, **options)
    return copy.deepcopy(original), path, inputs


@pytest.fixture(scope="module", params=CASES)
def exported(request, tmp_path_factory):
    return export_case(request.param, tmp_path_factory.mktemp("recurrent"))


def assert_same_results(ours, theirs):
    ours = ours if isinstance(ours, tuple | list) else [ours]
    torch.testing.assert_close([torch.as_tensor(x).cpu() for x in ours], list(theirs), rtol=1e-4, atol=1e-5)


def assert_saves(module, original, inputs, path, **options):
    onnx_mps.save_onnx(module, path, **options)
    feeds = {name: x.numpy() for name, x in zip(module.input_names, inputs)}
    assert_same_results(run_onnxruntime(path, feeds), original(*inputs))


@pytest.mark.sweep(every=3)
def test_the_layer_is_the_originals(exported, device):
    original, path, inputs = exported
    module = pickle.loads(pickle.dumps(onnx_mps.load(path))).to(device)
    assert type(module.rnn) is type(original.rnn) and repr(module.rnn) == repr(original.rnn)
    torch.testing.assert_close(dict(module.state_dict()), dict(original.state_dict()), check_device=False)

    results, expected = module(*inputs), original(*inputs)
    assert_same_results(results, expected)
    (results[0] if isinstance(results, tuple) else results).square().sum().backward()
    gradients = torch.autograd.grad(expected[0].square().sum(), list(original.rnn.parameters()))
    assert_same_results([weight.grad for weight in module.rnn.parameters()], gradients)


def test_new_weights_are_saved(exported, path):
    original, module, inputs = copy.deepcopy(exported[0]), onnx_mps.load(exported[1]), exported[2]
    original.rnn.reset_parameters()
    module.load_state_dict(original.state_dict())
    assert_saves(module, original, inputs, path)
    assert onnx_mps.check_parity(module, inputs).ok


def assert_can_be_replaced(exported, path):
    original, module, inputs = copy.deepcopy(exported[0]), onnx_mps.load(exported[1]), exported[2]
    old = original.rnn
    settings = {"batch_first": old.batch_first, "bidirectional": old.bidirectional, "bias": not old.bias}
    depth = old.num_layers + (original.returns != "all")
    module.rnn = original.rnn = (nn.LSTM if type(old) is nn.LSTM else nn.GRU)(8, old.hidden_size, depth, **settings)
    assert_same_results(module(*inputs), original(*inputs))
    assert_saves(module, original, inputs, path, example_inputs=inputs)


@pytest.mark.sweep(every=5)
@pytest.mark.long
def test_it_can_be_replaced_and_saved(exported, path):
    assert_can_be_replaced(exported, path)


@pytest.mark.long
@pytest.mark.parametrize("first", ["lstm", "dynamo, any batch"])
def test_an_open_length_is_saved_after_a_fixed_one(first, tmp_path_factory):
    """torch's exporter remembers how it has traced such a layer."""
    for name in (first, "lstm, any size"):
        folder = tmp_path_factory.mktemp("recurrent")
        assert_can_be_replaced(export_case(name, folder), folder / "tuned.onnx")


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GRU(8, 8), nn.GRU(8, 8)

    def forward(self, x):
        return (self.second(self.second(self.first(x)[0])[0])[0],)


@pytest.mark.parametrize("options", [TORCHSCRIPT, DYNAMO])
def test_modules_and_calls_that_follow_each_other_stay_apart(options, path):
    original, x = Twice().eval(), torch.randn(5, 2, 8)
    torch.onnx.export(original, (x,), path, **options)
    module = onnx_mps.load(path)
    torch.testing.assert_close(dict(module.state_dict()), dict(original.state_dict()))
    assert_same_results(module(x), original(x))


def test_an_lstm_on_mps_runs_one_contiguous_layer_at_a_time(path, monkeypatch):
    if ACCELERATOR != "mps":
        pytest.skip("needs mps")
    original, x, calls = Tagger(nn.LSTM(8, 6, 2, batch_first=True)).eval(), torch.randn(2, 5, 8), []
    torch.onnx.export(original, (x,), path, dynamo=False)
    module, lstm = onnx_mps.load(path).to("mps"), torch.lstm

    def noting(x, *arguments, **settings):
        calls.append((x.is_contiguous(), settings["num_layers"]))
        return lstm(x, *arguments, **settings)

    monkeypatch.setattr(torch, "lstm", noting)
    assert_same_results(module(x), original(x))
    assert calls == [(True, 1)] * 2
