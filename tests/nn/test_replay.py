"""A repeated call is replayed, gives what the plain call gives, and never outlives a change to the module."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only

import onnx_mps
from onnx_mps.nn.replay import recorder, replayer, segments, spares
from tests.support import originals, quantized
from tests.support.formulas import model_of, random
from tests.support.node_cases import CASES, as_arrays

pytestmark = pytest.mark.usefixtures("counts")

TYPES = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
CHAIN = "y = Softmax(MatMul(Softmax(MatMul(Softmax(a), w)), Transpose(b)))"


def replays(module):
    return sum(history.replays for history in vars(module).get(replayer.HISTORIES, {}).values())


def warm(module, *inputs):
    with torch.no_grad():
        for _ in range(replayer.FIRST_REPLAYED_CALL):
            module(*inputs)
    return module


def assert_as_plain(module, *inputs):
    """A copy has no recordings."""
    with torch.no_grad():
        plain = copy.deepcopy(module)
        torch.manual_seed(0)
        found = module(*inputs)
        torch.manual_seed(0)
        assert_identical(found, plain(*inputs))


def assert_identical(found, expected):
    found, expected = (tree_map_only(torch.Tensor, lambda x: x.cpu(), each) for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def chain(text=CHAIN):
    feeds = {"a": random(4, 4), "b": random(4, 4, seed=1)}
    module = onnx_mps.load(model_of(text, feeds, {"w": random(4, 4, seed=2)})).to("mps")
    return module, [torch.tensor(x).to("mps") for x in feeds.values()]


@pytest.fixture
def resnet():
    module, (x,) = originals.pair("resnet", device="mps")[0], originals.arguments("resnet", "mps")
    assert replays(warm(module, x)) == 1
    return module, x


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("name", ["resnet", "convnext", "vit", "unet", "bert", "llama", "gpt2"])
def test_a_replay_is_the_plain_call(name, trainable, counts):
    module, inputs = originals.pair(name, device="mps", trainable=trainable)[0], originals.arguments(name, "mps")
    others = [x.cpu().flip(0).to("mps") for x in inputs]

    def run():
        counts.clear()
        with torch.no_grad():
            return module(*others), dict(counts.launches)

    _, (expected, plain_launches) = run(), run()
    warm(module, *inputs)
    before, (found, launches) = replays(module), run()
    assert replays(module) == before + 1 and launches == plain_launches and not counts.waits and not counts.uploads
    assert_identical(found, expected)


@pytest.mark.parametrize("way", ["dynamic", "qdq", "4-bit with tables"])
def test_quantised_files_are_replayed(way):
    module = onnx_mps.load(quantized.quantized("text", way), trainable=False).to("mps")
    first, second = (torch.tensor(quantized.feeds("text", seed)["x"]).to("mps") for seed in (0, 1))
    assert_as_plain(warm(module, first), second)
    assert replays(module) == 2


def test_no_operator_is_replayed_with_the_values_of_its_recording(monkeypatch):
    """ONNX's node cases, recorded on zeros or on their values in reverse, and then given their own."""
    monkeypatch.setattr(replayer, "CALLS_BEFORE_RECORDING", 1)
    monkeypatch.setattr(segments, "_FEWEST_CALLS", 1)
    replayed = 0
    for number, (name, case) in enumerate(CASES.items()):
        arrays = as_arrays(case.data_sets[0][0])
        if "_expanded" in name or not all(isinstance(x, np.ndarray) and x.dtype.name in TYPES for x in arrays):
            continue
        try:
            module = onnx_mps.load(case.model).to("mps")
            decoys = [np.flip(x).copy() if number % 2 or x.dtype.kind != "f" else np.zeros_like(x) for x in arrays]
            with torch.no_grad():
                for _ in range(2):
                    module(*[torch.tensor(x).to("mps") for x in decoys])
            torch.mps.synchronize()
        except (onnx_mps.OnnxMpsError, torch.AcceleratorError):  # refused, or the decoys are no valid inputs
            continue
        if any(any(history.recordings.values()) for history in vars(module).get(replayer.HISTORIES, {}).values()):
            assert_as_plain(module, *[torch.tensor(x).to("mps") for x in arrays])
            replayed += replays(module) > 0
    assert replayed > 500


class Negate(nn.ReLU):
    def forward(self, x):
        return -x


def swap_hooks(module):
    layer = module.layer1[0].conv1
    layer._forward_hooks = type(layer._forward_hooks)()
    with torch.no_grad():
        module(*originals.arguments("resnet", "mps"))
    layer.register_forward_hook(lambda _, __, y: -y)


def edit_graph(module):
    block = module.layer1[0]
    result = block.graph.output_node()
    with block.graph.inserting_before(result):
        result.args = (block.graph.call_function(torch.neg, result.args),)
    block.recompile()


CHANGES = {
    "hook": lambda m: m.layer1[0].conv1.register_forward_hook(lambda _, __, y: -y),
    "pre-hook on a block": lambda m: m.layer2.register_forward_pre_hook(lambda _, x: (-x[0],)),
    "hook in a new table": swap_hooks,
    "layer": lambda m: setattr(m.layer1[0], "relu", nn.GELU()),
    "child of the root": lambda m: setattr(m, "fc", nn.Linear(32, 2).to("mps")),
    "class": lambda m: setattr(m.layer1[0].relu, "__class__", Negate),
    "forward": lambda m: setattr(m.layer1[0].relu, "forward", torch.neg),
    "deleted block": lambda m: m.layer2.__delitem__(1),
    "appended block": lambda m: m.layer4.append(nn.Tanh()),
    "setting": lambda m: setattr(m.conv1, "stride", (1, 1)),
    "setting from NumPy": lambda m: setattr(m.conv1, "dilation", (np.int64(2), np.int64(2))),
    "parameter": lambda m: setattr(m.fc, "bias", nn.Parameter(m.fc.bias + 1)),
    "no bias": lambda m: setattr(m.fc, "bias", None),
    "values": lambda m: m.conv1.weight.data.neg_(),
    "data": lambda m: setattr(m.conv1.weight, "data", -m.conv1.weight.data),
    "data, transposed in place": lambda m: setattr(m.conv1.weight, "data", m.conv1.weight.data.mT),
    "data, cut in place": lambda m: setattr(m.conv1.weight, "data", m.conv1.weight.data[:, :, :5, :5]),
    "state_dict": lambda m: m.load_state_dict({k: x * 2 for k, x in m.state_dict().items()}, assign=True),
    "training": lambda m: m.train(),
    "half": lambda m: m.half(),
    "parametrisation": lambda m: parametrizations.spectral_norm(m.fc).eval(),
    "graph": edit_graph,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(resnet, change):
    module, x = resnet
    with torch.no_grad():
        before = module(x).cpu()
        CHANGES[change](module)
        after = module(x).cpu()
    assert before.shape != after.shape or not torch.equal(before, after.float())
    replayer.forget_recordings(module)
    with torch.no_grad():
        assert_identical(after, module(x))


def test_a_setting_that_is_edited_in_place_takes_effect():
    module, (x,) = originals.pair("resnet", device="mps")[0], originals.arguments("resnet", "mps")
    module.conv1.stride = [2, 2]
    assert replays(warm(module, x))
    module.conv1.stride[0] = 1
    assert_as_plain(module, x)


def test_a_global_hook_and_pruning_take_effect(resnet):
    (module, x), seen = resnet, []
    with torch.no_grad():
        before = module(x)
        with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
            module(x)
        prune.l1_unstructured(module.fc, "weight", 0.5)
        assert module.fc in seen and not torch.equal(module(x), before)


def test_a_users_module_runs_at_every_call(resnet):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x

    module, x = resnet
    module.layer1[1] = Counting()
    for _ in range(60):
        with torch.no_grad():
            module(x)
    assert Counting.calls == 60


@pytest.mark.parametrize("path", ["relu", "layer1.0.relu"])
def test_a_function_in_a_layers_place_runs_at_every_call(resnet, path):
    (module, x), calls = resnet, []
    parent = module.get_submodule(path.rpartition(".")[0])
    del parent.relu
    parent.relu = lambda x: calls.append(1) or x
    for _ in range(40):
        calls.clear()
        with torch.no_grad():
            module(x)
        assert calls


def test_batch_norm_keeps_learning(resnet):
    module, x = resnet
    plain = copy.deepcopy(module.train())
    with torch.no_grad():
        for step in range(30):
            module(x + step)
            plain(x + step)
            replayer.forget_recordings(plain)
    assert replays(module)
    assert_identical(module.state_dict(), plain.state_dict())


def training_steps(module, inputs, replaying, steps=12):
    """The weights afterwards, and the bytes that the last step saved for backward."""
    optimizer = torch.optim.SGD(module.train().parameters(), 0.01)
    torch.manual_seed(0)
    for _ in range(steps):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.nbytes) or x, lambda x: x):
            loss = module(*inputs).sin().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not replaying:
            replayer.forget_recordings(module)
    return module.state_dict(), sum(saved)


@pytest.mark.parametrize("name", ["resnet", "bert", "checkpointed bert"])
def test_training_is_the_same(name):
    family, is_checkpointed = name.split()[-1], " " in name
    module, inputs = originals.pair(family, device="mps")[0], originals.arguments(family, "mps")
    if is_checkpointed:
        module.gradient_checkpointing_enable()
    expected = training_steps(copy.deepcopy(module), inputs, replaying=False)
    assert_identical(training_steps(module, inputs, replaying=True), expected)
    assert replays(module) == (0 if is_checkpointed else 3)


@pytest.mark.parametrize("way", ["dynamic", "4-bit"])
def test_quantised_layers_keep_their_own_backward(way):
    module = onnx_mps.load(quantized.quantized("text", way)).to("mps")
    inputs = [torch.tensor(quantized.feeds("text")["x"]).to("mps")]
    expected = training_steps(copy.deepcopy(module), inputs, replaying=False)
    assert_identical(training_steps(module, inputs, replaying=True), expected)


def test_a_backward_hook_takes_effect(resnet):
    (module, x), seen = resnet, []
    training_steps(module, [x], replaying=True, steps=30)
    assert replays(module)
    module.layer2.register_full_backward_hook(lambda *_: seen.append(1))
    module(x).sum().backward()
    assert seen == [1]


def test_gradients_flow_again_after_replays_without_them(resnet):
    module, x = resnet
    module.requires_grad_(False)
    for _ in range(30):
        module(x)
    assert replays(module)
    module.conv1.requires_grad_()
    module(x).sum().backward()
    module.requires_grad_(False)(x.requires_grad_()).sum().backward()
    assert module.conv1.weight.grad.abs().sum() > 0 and x.grad.abs().sum() > 0


def test_autocast_and_other_layouts_are_not_given_the_recording(resnet):
    module, x = resnet
    with torch.autocast("mps"):
        assert_as_plain(module, x)
    for other in (x[:2], x.mT, torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)):
        assert_as_plain(module, other)
    assert replays(module) == 1


def test_another_attention_kernel_is_not_given_the_recording():
    module, inputs = originals.pair("bert", device="mps")[0], originals.arguments("bert", "mps")
    warm(module, *inputs)
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_plain(module, *inputs)
    assert replays(module) == 1


def test_a_call_that_keeps_the_device_busy_is_not_replayed(monkeypatch):
    monkeypatch.setattr(recorder, "_BUSY_ELEMENTS", 20)
    module, (a, b) = chain()
    assert replays(warm(module, torch.cat([a, a]), b)) == 0
    for _ in range(2):  # a recording that came to nothing doubles the wait for the next
        warm(module, a, b)
    assert replays(module) > 0


def test_a_replay_takes_half_of_the_views_and_allocations_or_fewer(monkeypatch):
    def calls():
        module = warm(originals.pair("bert", device="mps", trainable=False)[0], *inputs)
        with torch.no_grad(), profile(activities=[ProfilerActivity.CPU]) as recorded:
            module(*inputs)
        outermost = [event.name.removeprefix("aten::") for event in recorded.events() if event.cpu_parent is None]
        return sum(name in idle for name in outermost)

    idle = ("as_strided", "flatten", "permute", "reshape", "transpose", "view", "new_empty", "empty_like")
    inputs = originals.arguments("bert", "mps")
    shortened = calls()
    monkeypatch.setattr(spares, "_MOST_BYTES", 0)
    monkeypatch.setattr(recorder, "shorten_views", lambda graph: None)
    assert 0 < 2 * shortened <= calls()


@pytest.mark.parametrize(
    "view",
    [
        "Transpose(Reshape(Slice(p, [1], [3], [0]), [4, 2]))",
        "Reshape(Transpose(Reshape(p, [2, 2, 4])), [4, 4])",
        "Expand(Unsqueeze(Slice(p, [2], [3], [1]), [0]), [3, 4, 4])",
        "Reshape(p, [2, 8])",
    ],
)
def test_views_of_a_shaders_result_and_of_an_input_keep_their_place(view):
    text = f"p = Exp(Sin(Softmax(Softmax(a)))); q = {view}; y = Softmax(Cos(Tanh(Mul(q, {view.replace('p,', 'b,')}))))"
    module, (a, b) = chain(text)
    shifted = torch.cat([a, a, b])[8:]
    assert_as_plain(warm(module, a, b), b, shifted)
    assert replays(module) == 2


def test_one_tensor_given_twice_is_not_taken_for_both_inputs():
    module, (a, b) = chain()
    assert_as_plain(warm(module, a, a), a, b)
    assert_as_plain(warm(warm(module, a, b), a, b), b, b)
    assert replays(module)


def test_a_tensor_is_not_filled_again_while_a_view_of_it_is_still_to_be_read():
    steps = "p = Transpose(Exp(Sin(a))); q = Softmax(Exp(Sin(Softmax(Cos(Exp(Softmax(b)))))))"
    module, (a, b) = chain(f"{steps}; y = Cos(Add(MatMul(p, q), b))")
    assert_as_plain(warm(module, a, b), b, a)
    assert replays(module) == 2


def test_results_are_the_callers():
    module, (a, b) = chain()
    with torch.no_grad():
        first = warm(module, a, b)(a, b)
        kept = first.clone()
        module(b, a).zero_()
    assert_identical(first, kept)


def test_a_size_that_depends_on_values_ends_a_segment():
    module, (a, b) = chain(CHAIN.replace("y =", "p =") + "; y = NonZero(Greater(p, 0.25))")
    assert_as_plain(warm(module, a, b), a * 0, b)
    assert replays(module) == 2


def test_an_error_in_a_segment_names_its_node():
    module, (a, b) = chain()
    with pytest.raises(onnx_mps.ExecutionError, match=r"gives 't4'.*failed on inputs \(.*float32\[3, 4\]\)"):
        warm(module, a, b)(a, b[:, :3])


def test_a_module_that_keeps_changing_is_recorded_ever_less(monkeypatch):
    made = []
    monkeypatch.setattr(replayer, "Recorder", lambda *arguments: made.append(1) or recorder.Recorder(*arguments))
    module, inputs = chain()
    for _ in range(130):
        module.load_state_dict({key: x.clone() for key, x in module.state_dict().items()}, assign=True)
        with torch.no_grad():
            module(*inputs)
    assert len(made) == 4  # after 8, 16, 32 and 64 calls


@pytest.mark.parametrize("event", ["dropped", "moved", "replaced"])
def test_recordings_keep_no_weight_alive(event):
    module, (x,) = originals.pair("resnet", device="mps")[0], originals.arguments("resnet", "mps")
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(warm(module, x).fc.weight.untyped_storage())
        if event == "dropped":
            del module
        elif event == "moved":
            module.cpu()
        else:
            module.fc = nn.Identity()
            module(x)
        assert weight() is None
    finally:
        gc.enable()


def test_a_pickle_holds_no_recording(resnet):
    module, x = resnet
    torch.save(module, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert b"replay" not in file.getvalue() and not again.onnx_graph_edited
    with torch.no_grad():
        assert_identical(again(x), module(x))
