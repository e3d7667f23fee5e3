"""Small graphs that each stand for a kind of fault that converters have had, against onnxruntime."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import parser

import onnx_mps
from tests.support.graphs import assert_same, make_model, run_onnxruntime

RANDOM = np.random.default_rng(0)
FIRST, LAST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
SIGNS = {"a": [7, -7, 7, -7, -1, 6], "b": [2, 2, -2, -2, 5, -3]}


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def sizes(*shapes):
    """One feed of `x` for each shape."""
    return [{"x": normal(*shape)} for shape in shapes]


class Case(NamedTuple):
    """`nodes` are in ONNX's text format, and `outputs` are separated by spaces."""

    nodes: str
    feeds: list
    weights: dict | None = None
    outputs: str = "y"
    opset: int = 13
    functions: str = ""
    tolerance: float = 1e-4

    def build(self):
        header = f'<ir_version: 10, opset_import: ["": {self.opset}, "local": 1]>'
        parsed = parser.parse_model(f"{header} g() => () {{ {self.nodes} }} {self.functions}")
        feeds = [{name: np.asarray(value) for name, value in feed.items()} for feed in self.feeds]
        model = make_model(parsed.graph.node, feeds[0], self.outputs.split(), self.weights, self.opset)
        model.functions.extend(parsed.functions)
        return model, feeds


# fmt: off
CASES = {
    "SAME padding depends on the size at run time": Case(
        'y = Conv<auto_pad = "SAME_UPPER", strides = [2,2]>(x, w, b)',
        sizes((1, 2, 8, 8), (2, 2, 7, 10)), {"w": normal(3, 2, 3, 3), "b": normal(3)}),
    "ONNX and torch order four pads differently": Case(
        "y = Conv<pads = [0,1,2,3], group = 2>(x, w)", sizes((1, 4, 5, 6)), {"w": normal(4, 2, 3, 3)}),
    "a weight in a Constant node": Case(
        "w = Constant<value = float[2,1,2,2] {1,-2,3,0.5,-1,0.25,2,1}>()  y = Conv(x, w)", sizes((1, 1, 4, 4))),
    "pads follow from output_shape": Case(
        "y = ConvTranspose<strides = [2], output_shape = [8]>(x, w)", sizes((1, 1, 4)), {"w": normal(1, 1, 3)}),
    "one-sided padding stays out of the divisor": Case(
        "y = AveragePool<kernel_shape = [3,3], strides = [2,2], pads = [0,0,1,1]>(x)",
        sizes((1, 2, 6, 6), (2, 2, 8, 4))),
    "a window that starts in the padding is dropped": Case(
        "y = MaxPool<kernel_shape = [2,2], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1>(x)",
        sizes((1, 1, 5, 5), (1, 1, 4, 7)), opset=22),
    "a pool's indices span the whole tensor": Case(
        "y, at = MaxPool<kernel_shape = [2,2], strides = [2,2]>(x)", sizes((2, 2, 4, 4)), outputs="y at"),
    "reflection on an axis that F.pad does not take": Case(
        'y = Pad<mode = "reflect">(x, pads)', sizes((3, 4), (4, 3)), {"pads": [1, 0, 2, 1]}),
    "asymmetric coordinates, which F.interpolate lacks": Case(
        'y = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, "", scales)',
        sizes((1, 2, 3, 4), (2, 2, 5, 3)), {"scales": np.float32([1, 1, 2, 2])}),
    "TensorFlow's cubic resize": Case(
        'y = Resize<mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1>(x, "", scales)',
        sizes((1, 1, 4, 5)), {"scales": np.float32([1, 1, 2, 2])}),
    "slices that run backwards": Case(
        "y = Slice(x, starts, ends, axes, steps)", sizes((2, 6, 7), (1, 5, 4)),
        {"starts": [-1, 5], "ends": [FIRST, 0], "axes": [1, -1], "steps": [-1, -2]}),
    "negative indices at run time": Case(
        "y = Gather<axis = 1>(x, k)  z = Gather<axis = -1>(x, last)",
        [{"x": normal(2, 5, 3), "k": [[-1, 0], [2, -5]]}, {"x": normal(1, 3, 4), "k": [[-2, -3]]}],
        {"last": -1}, "y z"),
    "repeated indices accumulate": Case(
        'y = ScatterND<reduction = "add">(x, k, u)',
        [{"x": normal(4, 3), "k": [[1], [1], [-1], [1]], "u": normal(4, 3)}], opset=16),
    "equal values come lowest index first": Case(
        "y, at = TopK(x, k)", [{"x": normal(2, 40).round()}], {"k": [6]}, "y at"),
    "0 in a shape copies the input's size": Case(
        "y = Reshape(x, shape)", sizes((2, 3, 4), (5, 1, 6)), {"shape": [0, 0, 2, -1]}),
    "Squeeze without axes": Case("y = Squeeze(x)", sizes((1, 3, 1, 2), (4, 1, 1, 5))),
    "Unsqueeze's axes come in any order": Case("y = Unsqueeze(x, axes)", sizes((2, 3)), {"axes": [-1, 2, 0]}),
    "an empty cache, as in a decoder's first step": Case(
        "y = Concat<axis = 1>(past, x)  total = ReduceSum<keepdims = 0>(past, one)  none = Slice(y, one, one, one)",
        [{"past": normal(2, 0, 4), "x": normal(2, 3, 4)}, {"past": normal(1, 3, 4), "x": normal(1, 1, 4)}],
        {"one": [1]}, "y total none"),
    "integer Div truncates toward zero": Case("y = Div(a, b)", [SIGNS]),
    "fmod chooses the remainder's sign": Case("y = Mod(a, b)  z = Mod<fmod = 1>(a, b)", [SIGNS], outputs="y z"),
    "an empty name is a missing bound": Case(
        'y = Clip(x, low, "")  z = Clip(x, "", high)', sizes((3, 4)),
        {"low": np.float32(-0.25), "high": np.float32(0.5)}, "y z"),
    "before opset 13 Softmax spans several axes": Case("y = Softmax(x)", sizes((2, 3, 4), (1, 2, 5)), opset=11),
    "a slope broadcasts from the right": Case(
        "y = PRelu(x, slope)", sizes((2, 3, 3)), {"slope": np.float32([0.1, 0.5, 2])}),
    "BatchNorm between transposes uses the stored statistics": Case(
        """t = Transpose<perm = [0,3,1,2]>(x)
           n = BatchNormalization<epsilon = 0.01>(t, scale, shift, mean, variance)
           y = Transpose<perm = [0,2,3,1]>(n)""",
        sizes((1, 3, 3, 3), (2, 4, 2, 3)),
        {"scale": normal(3), "shift": normal(3), "mean": normal(3), "variance": abs(normal(3))}, opset=15),
    "empty axes reduce all axes, or none": Case(
        "y = ReduceSum<noop_with_empty_axes = 1>(x, axes)  z = ReduceSum(x, axes)", sizes((2, 3)),
        {"axes": np.zeros(0, np.int64)}, "y z"),
    "sums of int32 stay int32": Case(
        "y = ReduceSum(x, axes)  z = CumSum<exclusive = 1, reverse = 1>(x, axis)",
        [{"x": np.int32([[4, 8, -9, -6], [-1, 5, -4, -9]])}], {"axes": [1], "axis": 1}, "y z"),
    "an unchanged operator in a newer opset": Case("y = Transpose<perm = [1,0]>(x)", sizes((2, 3)), opset=21),
    # onnxruntime computes it in float32, which the specification does not demand.
    "a layer norm whose squares overflow float16": Case(
        """mean = ReduceMean<axes = [-1]>(x)  d = Sub(x, mean)  squares = Pow(d, two)
           variance = ReduceMean<axes = [-1]>(squares)  safe = Add(variance, epsilon)  s = Sqrt(safe)  y = Div(d, s)""",
        [{"x": np.float16(400 * normal(2, 16))}], {"two": np.float16(2), "epsilon": np.float16(1e-3)}, tolerance=1e-2),
    "float64 inside a float32 model": Case(
        "d = Cast<to = 11>(x)  p = Mul(d, w)  s = Sin(p)  y = Cast<to = 1>(s)", sizes((2, 4), (3, 4)),
        {"w": [1, 0.1, 0.01, np.pi]}),
    "a convolution over more than 65536 samples": Case(
        "y = Conv(x, w)", sizes((1, 1, 70_000), (1, 1, 17_000)), {"w": normal(2, 1, 3)}),
    "padding at rank 5 with planes of 65536": Case(
        "y = Pad(x, pads)", sizes((1, 1, 2, 256, 256)), {"pads": [0, 0, 1, 0, 0] * 2}),
    "the reverse pass starts at each row's own length": Case(
        'y, h, c = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, b, lengths)',
        [{"x": normal(5, 3, 2), "lengths": np.int32([2, 5, 3])}, {"x": normal(3, 2, 2), "lengths": np.int32([3, 1])}],
        {"w": normal(2, 12, 2), "r": normal(2, 12, 3), "b": normal(2, 24)}, "y h c", 14),
    "the GRU formula that torch lacks": Case(
        'y, h = GRU<hidden_size = 3, linear_before_reset = 0>(x, w, r, b, "", start)',
        [{"x": normal(4, 2, 2), "start": normal(1, 2, 3)}, {"x": normal(2, 1, 2), "start": normal(1, 1, 3)}],
        {"w": normal(1, 9, 2), "r": normal(1, 9, 3), "b": normal(1, 18)}, "y h", 14),
    "nested branches read values two scopes up": Case(
        """h = Tanh(x)
           y = If(p) <else_branch = e() => (b) { b = Add(x, w) }, then_branch = t() => (a) {
               a = If(q) <then_branch = tt() => (u) { u = Mul(h, w) }, else_branch = te() => (v) { v = Sub(h, x) }>
           }>""",
        [{"x": normal(n, 3), "p": p, "q": q} for n, p, q in ((2, True, True), (4, True, False), (1, False, False))],
        {"w": normal(3)}, opset=16),
    "a loop with outer values, an early exit and a scan output": Case(
        """h = Abs(x)
           y, trace = Loop(n, go, x) <body = b(int64 k, bool c, float[?] s) => (again, next, step) {
               next = Add(s, h)  step = Mul(next, w)  again = Less(k, stop)
           }>""",
        [{"x": normal(3), "n": 9}, {"x": normal(5), "n": 2}], {"go": True, "w": np.float32(0.5), "stop": 3}, "y trace"),
    "a value is used again after an activation": Case(
        "h = Flatten(x)  a = Elu(h)  b = Relu(h)  c = Add(h, a)  d = Add(c, b)  y = Mul(d, h)", sizes((2, 2, 3)),
        outputs="y h"),
    "one weight is the embedding and the output layer": Case(
        "e = Gather(w, ids)  y = Gemm<transB = 1>(e, w)", [{"ids": [0, 4, 2]}, {"ids": [1]}], {"w": normal(5, 3)}),
    "distinct names that clean up alike": Case(
        'm = Mul(x, "fc.w")  n = Add(m, fc_w)  y = Sub(n, "fc/w")', sizes((2, 3)),
        {name: normal(3) for name in ("fc.w", "fc_w", "fc/w")}),
    "names that are keywords or attributes, or hold quotes": Case(
        r'''class = Mul(self, training)  "0" = Add(class, forward)  o = Sub("0", torch)
            "out:0" = Mul(o, "it's \"w\" 1")''',
        [{"self": normal(2, 3), "torch": normal(2, 3)}],
        {name: normal(3) for name in ("training", "forward", "it's \"w\" 1")}, "out:0"),
    "nodes out of order": Case("y = Add(a, b)  b = Tanh(a)  a = Relu(x)", sizes((2, 3))),
    "an output is listed twice, is an input, or is a weight": Case(
        "y = Add(x, w)", sizes((2, 3)), {"w": normal(3)}, "y x w y"),
    "nested functions with attributes and constants of one name": Case(
        "a = local.Outer<slope = 0.3>(x)  y = local.Inner<slope = 2.0>(a)", sizes((2, 3), (1, 5)), opset=16,
        functions="""
        <domain: "local", opset_import: ["": 16]> Inner<slope>(p) => (q) {
            k = Constant<value = float {1.5}>()  t = Sub(p, k)  q = LeakyRelu<alpha: float = @slope>(t) }
        <domain: "local", opset_import: ["": 16, "local": 1]> Outer<slope>(p) => (q) {
            k = Constant<value = float {-4}>()  t = local.Inner<slope: float = @slope>(p)  q = Mul(t, k) }"""),
}
# fmt: on


def check(source, feeds, device, tolerance=1e-4):
    module = onnx_mps.load(source).to(device)
    for feed in feeds:
        assert_same(module.run_numpy(feed), run_onnxruntime(source, feed), tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    check(*CASES[name].build(), device, CASES[name].tolerance)


def test_weights_that_an_old_file_lists_as_inputs_are_no_arguments(device):
    model, feeds = Case(
        "m = Mul(x, w)  y = Add(m, b)", sizes((2, 3)), {"w": normal(3), "b": normal(3)}, opset=8
    ).build()
    model.ir_version = 3
    model.graph.input.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3]) for name in "wb")
    assert onnx_mps.load(model).input_names == ["x"]
    check(model, feeds, device)


def test_weights_at_offsets_in_a_side_file(device, path):
    weights = {"w": normal(8, 6), "v": normal(6, 4)}
    model, feeds = Case("m = MatMul(x, w)  y = MatMul(m, v)", sizes((2, 8), (5, 8)), weights).build()
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    check(path, feeds, device)
