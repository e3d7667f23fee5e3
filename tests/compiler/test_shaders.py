"""Chains of elementwise operators run as one generated shader, alone or with a layer, and keep their meaning."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import prune

import onnx_mps
from onnx_mps.ir.operators import operators
from onnx_mps.mps.kernels.generated import checking
from onnx_mps.testing import check_address_spaces, find_clang, lint_shader
from tests.support.devices import presenting_if_virtual
from tests.support.formulas import assert_equivalent, assert_same_gradients, model_of, random
from tests.support.graphs import assert_same, run_onnxruntime

GATE = "y = Add(Mul(Tanh(Add(x, b)), 1.5), r)"
SPECIAL = np.array([0, -0.0, 1e-6, -1e-6, 0.2, -0.2, 3, -3, 30, -30, 100, -100, np.inf, -np.inf, np.nan], np.float32)
UNARY = """Abs Celu<alpha=2.0> Cos Elu Erf Exp Gelu Gelu<approximate="tanh"> HardSigmoid HardSwish LeakyRelu Log Mish
    Neg Reciprocal Relu Selu Sigmoid Sin Softplus Softsign Sqrt Tanh ThresholdedRelu com.microsoft.Gelu
    com.microsoft.QuickGelu ScaledTanh<alpha=2.0,beta=0.5> ParametricSoftplus<alpha=2.0,beta=0.5>
    Affine<alpha=2.0,beta=0.5> Scale<scale=3.0>"""


def gate(x=(2, 5, 9), b=(9,), r=(2, 1, 9)):
    feeds = {"x": random(*x), "b": random(*b, seed=1), "r": random(*r, seed=2)}
    return model_of(GATE, feeds), feeds


def tensors(feeds, device="cpu"):
    return [torch.tensor(x).to(device) for x in feeds.values()]


@pytest.fixture
def sources(monkeypatch, mps_device):
    """The sources that reach the compiler, in a process that seems to have compiled none."""
    seen, compile_shader = [], torch.mps.compile_shader
    monkeypatch.setattr(checking, "_FUNCTIONS", {})
    monkeypatch.setattr(torch.mps, "compile_shader", lambda source: seen.append(source) or compile_shader(source))
    return seen


def test_every_function_is_its_twin_at_the_extremes(counts):
    """One chain adds up several functions, each of its own input, so that few shaders are compiled."""
    calls = [f"{name}(X)" for name in UNARY.split()]
    calls += ["Clip(X, -1.0, 2.0)", "Clip(X, 0.5)", "Max(X, 0.5)", "Min(X, 0.5)", "Div(3.0, X)", "Sub(1.0, X)"]
    calls += [f"Pow(X, {exponent})" for exponent in ("2.0", "3.0", "0.5", "-1.5", "5.0", "-2.0")]
    for start in range(0, len(calls), 7):
        group = [call.replace("X", f"x{i}") for i, call in enumerate(calls[start : start + 7])]
        formula = group[0]
        for call in group[1:]:
            formula = f"Add({formula}, {call})"
        feeds = {f"x{i}": np.ones((len(group), len(SPECIAL)), np.float32) for i in range(len(group))}
        for i, x in enumerate(feeds.values()):
            x[i] = SPECIAL
        module = onnx_mps.load(model_of(f"y = {formula}", feeds, opset=22))
        expected = module.run_numpy(feeds)
        counts.clear()
        found = module.to("mps").run_numpy(feeds)
        if counts:
            assert counts.launches == {"strided_pointwise": 1}, formula
        # torch's own GELU of infinity is NaN or infinity, by the device and the position.
        compared = ~np.isinf(np.broadcast_to(SPECIAL, expected[0].shape)) | np.array([["Gelu" not in c] for c in group])
        np.testing.assert_allclose(found[0][compared], expected[0][compared], rtol=2e-6, atol=2e-6, err_msg=formula)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("start", range(0, 42, 7))
def test_every_derivative_is_torchs_also_at_its_kinks(start, accelerator):
    calls = [f"{name}(X)" for name in UNARY.split()]
    # On a bound that is a number, torch's own gradient differs between its versions.
    calls += ["Clip(X, -1.5, 2.0)", "Clip(X, 0.1)", "Max(X, 0.1)", "Min(0.1, X)", "Max(X, Neg(X))", "Div(3.0, X)"]
    calls += [
        "Pow(X, 2.0)",
        "Pow(X, 0.5)",
        "Pow(X, 0.0)",
        "Where(Greater(X, 0.0), Sqrt(Abs(X)), X)",
        "Mul(X, X)",
        "Sub(X, X)",
    ]
    group = [call.replace("X", f"x{i}") for i, call in enumerate(calls[start : start + 7])]
    feeds = {
        f"x{i}": np.array([0, 1e-3, -1e-3, 0.2, -0.2, 1, -1, 3, -2.5, 9, -9], np.float32) for i in range(len(group))
    }
    outputs = [f"y{i}" for i in range(len(group))]
    model = model_of("; ".join(f"{y} = {call}" for y, call in zip(outputs, group)), feeds, outputs=outputs, opset=22)

    def gradients(device):
        inputs = [x.requires_grad_() for x in tensors(feeds, device)]
        results = onnx_mps.load(model).to(device)(*inputs)
        return [x.cpu() for x in torch.autograd.grad(results, inputs, [torch.full_like(y, 2) for y in results])]

    for call, found, expected in zip(group, gradients(accelerator), gradients("cpu")):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, equal_nan=True, msg=call)


def test_expressions_name_only_their_parameters():
    for operator in operators():
        if isinstance(operator.expression, str) and not operator.signature.variadic:
            assert operator.signature.inputs[0].name in operator.expression, operator.name


def test_any_strides_take_one_launch_and_one_source_serves_all_sizes_and_numbers(sources, counts):
    model, _ = gate()
    module = onnx_mps.load(model).to("mps")
    base = torch.from_numpy(random(7, 6, 40))
    for x, b, r in [
        (base, base[0, 0], base[:, :1]),
        (base.permute(2, 0, 1), base[:, 0, 0][1:], base[:1, :1, :1]),
        (base[1::2, :, 3::5], base[0, 0, :1], base[2, 3, :8].expand(3, 6, 8)),
        (base[:, :, :1], base[0, 0], base[:1, :1, :1]),
    ]:
        placed = [base.to("mps").as_strided(t.shape, t.stride(), t.storage_offset()) for t in (x, b, r)]
        counts.clear()
        y = module(*placed)
        if counts:
            assert counts.launches == {"strided_pointwise": 1} and not counts.waits and not counts.uploads
        torch.testing.assert_close(y.cpu(), torch.tanh(x + b) * 1.5 + r)
    sources.clear()
    checking._FUNCTIONS.clear()
    assert_equivalent(*gate((3, 4, 5), (5,), (3, 1, 5)), "mps")
    feeds = {"secret_x": random(6, 2, 7), "b": random(7), "r": random(6, 1, 7)}
    other = model_of(GATE.replace("1.5", "7.25").replace("x,", "secret_x,"), feeds)
    assert_equivalent(other, feeds, "mps")
    (source,) = sources
    assert "secret" not in source and "1.5f" not in source and not lint_shader(source)


@pytest.mark.parametrize(
    "shapes", [((2, 3, 1, 4, 1, 2, 3, 2, 2), (3, 2, 1, 2, 1, 3, 1, 2), ()), ((0, 4), (4,), (1, 4))]
)
def test_many_axes_and_no_elements(shapes, device):
    assert_equivalent(*gate(*shapes), device)


def test_a_shape_that_does_not_fit_names_the_node(device):
    model, feeds = gate()
    with pytest.raises(onnx_mps.ExecutionError, match="Add"):
        onnx_mps.load(model).to(device).run_numpy(feeds | {"b": random(4)})


def test_masks_and_integers(counts):
    ids = np.array([[2**40, 2**40 + 1, 0, 7]])
    feeds = {"x": random(3, 4), "ids": ids, "other": np.full((3, 1), 2**40), "keep": random(3, 4) > -1}
    model = model_of("y = Where(And(Not(Equal(ids, other)), keep), Mul(x, Cast<to=1>(ids)), -7.0)", feeds)
    module = assert_equivalent(model, feeds, "mps")
    counts.clear()
    module.run_numpy(feeds)
    assert counts.launches == {"strided_pointwise": 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once(dtype, counts):
    model, feeds = gate()
    x, b, r = (t.to(dtype) for t in tensors(feeds))
    y = onnx_mps.load(model).to("mps", dtype)(*(t.to("mps") for t in (x, b, r)))
    expected = (torch.tanh(x.float() + b.float()) * 1.5 + r.float()).to(dtype)
    assert y.dtype == dtype and (y.cpu() != expected).float().mean() < 0.02


def test_a_cast_in_a_chain_rounds(device):
    feeds = {"x": random(40)}
    model = model_of("y = Sub(Cast<to=1>(Cast<to=10>(x)), x)", feeds)
    (found,) = onnx_mps.load(model).to(device).run_numpy(feeds)
    np.testing.assert_array_equal(found, feeds["x"].astype(np.float16).astype(np.float32) - feeds["x"])


def test_an_ill_conditioned_chain_passes_its_probe(counts):
    feeds = {"x": random(40), "z": random(40, seed=1)}
    onnx_mps.load(model_of("y = Sin(Add(Mul(Exp(x), 30000.0), z))", feeds)).to("mps").run_numpy(feeds)
    assert counts.launches["strided_pointwise"] == 1


def test_the_twin_replaces_a_wrong_shader_with_one_warning(sources, monkeypatch):
    compile_shader = torch.mps.compile_shader
    monkeypatch.setattr(
        torch.mps, "compile_shader", lambda source: compile_shader(source.replace(" * term", " - term"))
    )
    model, feeds = gate()
    with pytest.warns(onnx_mps.ShaderFallbackWarning, match="pointwise") as caught:
        assert_equivalent(model, feeds, "mps")
    assert len(caught) == 1


def test_a_value_with_other_readers_is_kept(device):
    feeds = {"x": random(4, 3)}
    model = model_of(
        "h = Relu(Add(x, 1.0)); y = Mul(Exp(h), Transpose(Transpose(Softmax(h))))", feeds, outputs=["y", "h"]
    )
    assert_equivalent(model, feeds, device)


def test_second_derivatives_and_transforms_take_the_plain_path(device):
    model, feeds = gate()
    assert_same_gradients(model, feeds, device)
    module, (x, b, r) = onnx_mps.load(model).to(device), tensors(feeds, device)

    def second(function):
        (first,) = torch.autograd.grad(
            function(leaf := x.clone().requires_grad_(), b, r).sum(), leaf, create_graph=True
        )
        return torch.autograd.grad(first.sum(), leaf)[0].cpu()

    def plain(x, b, r):
        return torch.tanh(x + b) * 1.5 + r

    torch.testing.assert_close(second(module), second(plain))
    batched = torch.vmap(module, (0, None, None))(torch.stack([x, -x]), b, r)
    torch.testing.assert_close(batched[1].cpu(), plain(-x, b, r).cpu())
    exported = torch.export.export(module, (x, b, r))
    assert "onnx_mps" not in str(exported.graph)
    for traced in exported.module(), torch.compile(module, fullgraph=True, backend="eager"):
        torch.testing.assert_close(traced(x, b, r).cpu(), plain(x, b, r).cpu())


def test_forward_mode_gradients_are_not_lost(device):
    feeds = {"x": random(5)}
    module, (x,) = onnx_mps.load(model_of("y = Exp(Sin(x))", feeds)).to(device), tensors(feeds, device)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(module(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    torch.testing.assert_close(tangent.cpu(), (x.sin().exp() * x.cos()).cpu())


def with_norm(kind, width, outputs=("y",)):
    feeds = {"x": random(2, 3, width) + 5, "r": random(3, width, seed=1)}
    stored = {"norm_weight": random(width, seed=2), "norm_bias": random(width, seed=3)}
    weights = "norm_weight, norm_bias" if kind == "Layer" else "norm_weight"
    return model_of(f"h = Add(x, r); y = {kind}Normalization(h, {weights})", feeds, stored, outputs, opset=23), feeds


@pytest.mark.parametrize("kind", ["Layer", "RMS"])
@pytest.mark.parametrize(("width", "launches"), [(7, 1), (384, 1), (4100, 1), (8200, 2)])
def test_a_sum_and_its_norm_are_one_launch(kind, width, launches, counts):
    for outputs in ("y",), ("y", "h"):
        model, feeds = with_norm(kind, width, outputs)
        module = assert_equivalent(model, feeds, "mps", trainable=False)
        counts.clear()
        module.run_numpy(feeds)
        assert counts.launches.total() == launches


def with_convolution(x, weight, attributes=""):
    feeds = {"x": random(*x), "r": random(weight[0], *[1] * (len(x) - 2), seed=1)}
    stored = {"conv_weight": random(*weight, seed=2) / 4, "conv_bias": random(weight[0], seed=3)}
    return model_of(f"y = Relu(Add(Conv{attributes}(x, conv_weight, conv_bias), r))", feeds, stored), feeds


@pytest.mark.parametrize(
    ("x", "weight", "attributes", "launches"),
    [
        ((2, 6, 9, 8), (6, 1, 3, 3), "<group=6, pads=[1,1,1,1], strides=[2,2]>", 1),
        ((3, 4, 7, 9), (6, 2, 2, 3), "<group=2, pads=[0,2,0,2], dilations=[2,1], strides=[1,3]>", 1),
        ((2, 20, 1, 1), (5, 20, 1, 1), "", 1),
        ((2, 3, 30), (4, 3, 5), "<pads=[2,2], strides=[2]>", 1),
        ((1, 32, 34, 34), (32, 32, 3, 3), "", 2),
    ],
)
def test_a_convolution_takes_its_chain_along(x, weight, attributes, launches, counts):
    model, feeds = with_convolution(x, weight, attributes)
    module = assert_equivalent(model, feeds, "mps", atol=1e-4, trainable=False)
    counts.clear()
    module.run_numpy(feeds)
    assert counts.launches.total() == launches


def with_linear():
    feeds = {"x": random(2, 3, 8)}
    shapes = {"fc_weight": (8, 8), "fc_bias": (8,), "norm_weight": (8,), "norm_bias": (8,)}
    stored = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    text = "y = LayerNormalization(Sub(x, Tanh(Add(MatMul(x, fc_weight), fc_bias))), norm_weight, norm_bias)"
    return model_of(text, feeds, stored), feeds


def test_the_graph_keeps_its_layers(counts):
    model, feeds = with_linear()
    module = assert_equivalent(model, feeds, "mps")
    assert [node.target for node in module.graph.find_nodes(op="call_module")] == ["fc", "norm"]
    assert_same_gradients(model, feeds, "mps")
    counts.clear()
    module.run_numpy(feeds)
    assert counts.launches == {"mm": 1, "strided_rows": 1}


class Doubled(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) * 2


EDITS = {
    "hook": lambda module, name, layer: layer.register_forward_hook(lambda _, __, y: y * 2),
    "pre-hook": lambda module, name, layer: layer.register_forward_pre_hook(lambda _, x: (x[0].flip(-1),)),
    "wrapper": lambda module, name, layer: setattr(module, name, Doubled(layer)),
    "forward": lambda module, name, layer: setattr(layer, "forward", lambda x: type(layer).forward(layer, x) * 2),
    "pruning": lambda module, name, layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weights": lambda module, name, layer: layer.weight.mul_(3),
    "no bias": lambda module, name, layer: setattr(layer, "bias", None),
    "settings": lambda module, name, layer: vars(layer).update(eps=9.0, stride=(2, 1)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["norm", "conv", "fc"])
def test_what_is_done_to_a_fused_layer_counts(name, edit, accelerator):
    model, feeds = with_linear() if name != "conv" else with_convolution((2, 3, 6, 6), (4, 3, 3, 3))
    fused, plain = (onnx_mps.load(model, trainable=False, optimize=each).to(accelerator) for each in (True, False))
    before = fused.run_numpy(feeds)
    for module in fused, plain:
        EDITS[edit](module, name, module.get_submodule(name))
    after = fused.run_numpy(feeds)
    assert_same(after, plain.run_numpy(feeds))
    assert (
        (name, edit) == ("fc", "settings") or before[0].shape != after[0].shape or not np.allclose(before[0], after[0])
    )


def test_fused_layers_give_gradients_autocast_and_copies(device):
    model, feeds = with_convolution((2, 3, 6, 6), (4, 3, 3, 3))
    module, (x, r) = onnx_mps.load(model, trainable=False).to(device), tensors(feeds, device)
    assert_same(copy.deepcopy(module).run_numpy(feeds), run_onnxruntime(model, feeds))
    module(x.requires_grad_(), r).sum().backward()
    (expected,) = torch.autograd.grad(F.relu(module.conv(x) + r).sum(), x)
    torch.testing.assert_close(x.grad.cpu(), expected.cpu())
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(module(x, r).cpu(), F.relu(module.conv(x) + r).cpu(), rtol=2**-7, atol=2**-6)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, r).cpu(), module(x, r).cpu())


def test_no_access_is_out_of_bounds(virtual_device, monkeypatch):
    cases = [
        gate(),
        with_norm("Layer", 150, ("y", "h")),
        with_convolution((2, 3, 6, 5), (4, 3, 3, 3), "<pads=[2,1,2,1]>"),
    ]
    modules = [assert_equivalent(model, feeds, "mps", trainable=False) for model, feeds in cases]
    monkeypatch.setenv("ONNX_MPS_SANITIZE", "1")
    for module, (model, feeds) in zip(modules, cases):
        assert_same(module.run_numpy(feeds), run_onnxruntime(model, feeds))


def test_the_shaders_compile_for_cuda_and_pass_the_lint(sources):
    pytest.importorskip("cuda.bindings.nvrtc")
    from benchmarks.kernels.cuda_library import compile_cubin

    for model, feeds in gate(), with_norm("RMS", 8), with_convolution((2, 3, 6), (4, 3, 3)):
        onnx_mps.load(model, trainable=False).to("mps").run_numpy(feeds)
    assert len(sources) == 3
    for source in sources:
        assert not lint_shader(source) and b"strided_" in compile_cubin(source, "sm_90")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("compared", ["x", "Max(x, 0.1)"])
def test_halves_are_compared_with_a_number_as_halves(compared, dtype, counts):
    x = np.array([0.1, 0.2, 0.1], np.float32)
    module = onnx_mps.load(model_of(f"y = Where(Equal({compared}, 0.1), 2.0, Mul(x, 0.0))", {"x": x})).to("mps", dtype)
    assert module(x).tolist() == [2, 0, 2]
    assert counts.launches["strided_pointwise"]


@pytest.mark.skipif(find_clang() is None, reason="needs clang")
def test_the_shaders_keep_address_spaces_apart(sources):
    for model, feeds in gate(), with_norm("Layer", 8), with_convolution((2, 3, 6), (4, 3, 3)):
        onnx_mps.load(model, trainable=False).to("mps").run_numpy(feeds)
    assert [check_address_spaces(source) for source in sources] == [[], [], []]


@pytest.mark.parametrize("macos", ["14.0", "15.7"])
@pytest.mark.parametrize(("name", "setting"), [("stride", 2), ("stride", [2, 1]), ("padding", 1), ("dilation", [2, 2])])
def test_a_convolution_takes_any_setting_that_torch_does(name, setting, macos, mps_device):
    feeds = {"x": random(1, 2, 9, 9)}
    module = onnx_mps.load(model_of("y = Relu(Conv(x, w))", feeds, {"w": random(3, 2, 3, 3)}), trainable=False)
    (layer,) = (each for each in module.modules() if isinstance(each, nn.Conv2d))
    setattr(layer, name, setting)
    expected = layer(*tensors(feeds)).relu().numpy()
    with presenting_if_virtual(torch="2.14", macos=macos):
        assert_same(module.to("mps").run_numpy(feeds), [expected])


def test_a_shader_that_is_compiled_with_fast_math_falls_back(monkeypatch, virtual_device):
    compile_shader, feeds = torch.mps.compile_shader, {"x": SPECIAL}
    monkeypatch.setattr(checking, "_FUNCTIONS", {})
    monkeypatch.setattr(torch.mps, "compile_shader", lambda source: compile_shader(source.replace("a != a", "false")))
    module = onnx_mps.load(model_of("y = Mul(Max(x, 0.5), 3.0)", feeds))
    expected = module.run_numpy(feeds)
    with pytest.warns(onnx_mps.ShaderFallbackWarning):
        assert_same(module.to("mps").run_numpy(feeds), expected)
