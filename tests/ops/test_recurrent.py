from functools import partial

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import onnx_mps
from onnx_mps.errors import UnsupportedError
from onnx_mps.ops.standard.recurrent import gru, lstm, rnn
from tests.support import shader_checks
from tests.support.graphs import assert_same, node_model, run_onnxruntime
from tests.support.layer_checks import normal, pick
from tests.support.shader_checks import work_of

pytestmark = shader_checks.STRICT_SHADERS

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATION_COUNTS = {"RNN": 1, "GRU": 2, "LSTM": 3}
# How many of alpha and beta each takes.
ACTIVATIONS = {
    **dict.fromkeys(["Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}
STEPS = 5


def layer_inputs(rng, name, directions, steps=STEPS, batch=3, features=4, width=6):
    """Every input of the operator, the optional ones too."""
    rows = GATES[name] * width
    weights = [0.3 * normal(rng, directions, *shape) for shape in ((rows, features), (rows, width), (2 * rows,))]
    lengths = rng.integers(0, steps + 1, batch).astype(np.int32)
    inputs = [normal(rng, steps, batch, features), *weights, lengths, normal(rng, directions, batch, width)]
    if name == "LSTM":
        inputs += [normal(rng, directions, batch, width), 0.3 * normal(rng, directions, 3 * width)]
    return inputs


def random_attributes(rng, name, directions):
    attributes = {"direction": "bidirectional" if directions == 2 else pick(rng, "forward", "reverse")}
    if name == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1)
    if rng.random() < 0.5:
        return attributes
    if name == "LSTM":
        attributes["input_forget"] = pick(rng, 0, 1)
    if rng.random() < 0.5:
        attributes["clip"] = 0.8
    attributes["activations"] = [pick(rng, *ACTIVATIONS) for _ in range(ACTIVATION_COUNTS[name] * directions)]
    for position, key in enumerate(("activation_alpha", "activation_beta")):
        # onnxruntime's RNN reads one value per direction, where the specification uses them up in order.
        takers = [a for a in attributes["activations"] if ACTIVATIONS[a] > position or name == "RNN"]
        if takers:
            values = rng.uniform(0.2, 0.7, len(takers))
            attributes[key] = [float(values[0])] * len(takers) if name == "RNN" else values.tolist()
    return attributes


def batch_first(arrays, positions):
    return [a.swapaxes(0, 1) if i in positions and a is not None else a for i, a in enumerate(arrays)]


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", GATES)
def test_matches_onnxruntime(name, device):
    rng = np.random.default_rng(GATES[name])
    for _ in range(60):
        directions, opset = pick(rng, 1, 2), pick(rng, 7, 14, 22)
        steps, batch, features, width = (int(n) for n in rng.integers(1, 6, 4))
        inputs = layer_inputs(rng, name, directions, steps, batch, features, width)
        inputs[3:] = [array if rng.random() < 0.5 else None for array in inputs[3:]]
        attributes = random_attributes(rng, name, directions) | {"hidden_size": width}
        build = partial(node_model, name, stored=(1, 2, 3, 7), outputs=pick(rng, 2, 2 + (name == "LSTM")), opset=opset)
        model, feeds = build(inputs, **attributes)
        expected = run_onnxruntime(model, feeds)
        # onnxruntime has no batch-first kernel.
        if opset >= 14 and rng.random() < 0.4:
            model, feeds = build(batch_first(inputs, (0, 5, 6)), layout=1, **attributes)
            expected = [expected[0].transpose(2, 0, 1, 3), *batch_first(expected[1:], (0, 1))]
        assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), expected)


@pytest.mark.parametrize("name", GATES)
def test_float64_is_exact(name, device):
    inputs = layer_inputs(np.random.default_rng(0), name, 2)
    inputs = [None if array.dtype == np.int32 else array.astype(np.float64) for array in inputs]
    model, feeds = node_model(name, inputs, outputs=2, hidden_size=6, direction="bidirectional")
    ours = onnx_mps.load(model).to(device).run_numpy(feeds)
    assert_same(ours, ReferenceEvaluator(model).run(None, feeds), rtol=0, atol=1e-13)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
@pytest.mark.parametrize("name", GATES)
def test_empty_inputs(name, steps, batch, device):
    model, feeds = node_model(name, layer_inputs(np.random.default_rng(0), name, 1, steps, batch), outputs=2)
    expected = [np.zeros((steps, 1, batch, 6), np.float32), np.zeros((1, batch, 6), np.float32)]
    assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), expected)


def variant(function, name, absent=(), **attributes):
    inputs = layer_inputs(np.random.default_rng(5), name, 2)
    inputs[4] = np.array([STEPS, 2, 0], np.int32)
    return partial(function, direction="bidirectional", **attributes), [
        None if i in absent else array for i, array in enumerate(inputs)
    ]


VARIANTS = {
    "rnn": variant(rnn, "RNN"),
    "gru": variant(gru, "GRU"),
    "linear-gru": variant(gru, "GRU", linear_before_reset=1),
    "plain-lstm": variant(lstm, "LSTM", absent=(4, 7)),
    "padded-lstm": variant(lstm, "LSTM", absent=(7,), wanted=(True, True)),
    "peephole-lstm": variant(lstm, "LSTM", clip=1.0),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_gradients_halves_and_strides(name, accelerator):
    shader_checks.assert_gradients_match_cpu(*VARIANTS[name], accelerator)
    shader_checks.assert_half_follows_float(*VARIANTS[name], accelerator)
    shader_checks.assert_ignores_strides(*VARIANTS[name], accelerator)


@pytest.mark.parametrize("name", ["gru", "padded-lstm", "peephole-lstm"])
def test_padding_never_reaches_a_result(name, device):
    function, inputs = VARIANTS[name]
    tensors = [None if array is None else torch.tensor(array).to(device) for array in inputs]
    expected = [y.cpu() for y in function(*tensors)]
    tensors[0][2:, 1:] = torch.nan
    torch.testing.assert_close([y.cpu() for y in function(*tensors)], expected)


@pytest.mark.parametrize(
    ("name", "shaders"),
    [
        ("gru", {"gru_reset": STEPS, "gru_gates": STEPS}),
        ("linear-gru", {"gru_gates": STEPS}),
        ("peephole-lstm", {"lstm_gates": STEPS}),
        ("plain-lstm", {}),
        ("padded-lstm", {}),
    ],
)
def test_both_directions_share_each_launch_and_nothing_waits(name, shaders, counts):
    work = work_of(*VARIANTS[name], counts)
    assert {key: n for key, n in work.launches.items() if key.startswith(("gru_", "lstm_gates"))} == shaders
    assert not work.waits and not work.uploads


def test_weights_become_parameters():
    inputs = layer_inputs(np.random.default_rng(0), "LSTM", 1)
    model, _ = node_model("LSTM", inputs, stored=(1, 2, 3, 7), hidden_size=6)
    assert len(list(onnx_mps.load(model).parameters())) == 4


def test_an_unknown_activation_is_refused():
    model, _ = node_model("RNN", layer_inputs(np.random.default_rng(0), "RNN", 1), activations=["Swish"])
    with pytest.raises(UnsupportedError, match="'Swish' is not an activation"):
        onnx_mps.load(model)


def test_a_state_of_the_wrong_batch_is_named():
    function, inputs = VARIANTS["gru"]
    tensors = [torch.tensor(array) for array in inputs]
    with pytest.raises(ValueError, match=r"initial state must have shape \[2, 3, 6\]"):
        function(*tensors[:5], tensors[5][:, :1])
