"""Control flow, functions, host arithmetic and the types that Metal lacks, on graphs in ONNX's text format."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import onnx_mps
from tests.support.graphs import assert_matches_onnxruntime, make_model, node_model

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
SHAPES = [X, np.tile(X, (2, 1, 2))[:3, :, :6]]


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]> {text}')


SHAPE_WORK = {
    "reshape": """g (float[?,?,?] x) => (float[?,?] y) <int64 i = {0}, int64[1] z = {0}, int64[1] m = {-1}> {
        s = Shape(x)  n = Gather(s, i)  u = Unsqueeze(n, z)  t = Concat<axis=0>(u, m)  y = Reshape(x, t) }""",
    "division truncates": """g (float[?,?,?] x) => (float[?,?,?] y, int64[3] q, int64[3] r)
        <int64[3] d = {-2, 2, -5}> { s = Shape(x)  n = Neg(s)  q = Div(n, d)  r = Mod(s, d)  y = Relu(x) }""",
    "float scale": """g (float[?,?,?] x) => (float[?,?,?] y) { s = Shape<start=-1>(x)  f = Cast<to=1>(s)
        r = Sqrt(f)  y = Div(x, r) }""",
    "size vector in arithmetic": """g (float[?,?,?] x) => (float[?,?,3] y) <int64[1] a = {0}, int64[1] b = {3},
        int64[1] c = {2}> { s = Shape(x)  f = Cast<to=1>(s)  p = Slice(x, a, b, c)  y = Mul(p, f) }""",
    "range": """g (float[?,?,?] x) => (float[?,?,?] y) <int64 a = {0}, int64 b = {1}, int64 c = {2}> {
        s = Shape(x)  n = Gather(s, c)  r = Range(a, n, b)  f = Cast<to=1>(r)  y = Add(x, f) }""",
    "range as old exporters spell it": """g (float[?,?,?] x) => (float[?,?,?] y) { s = Shape<start=-1>(x)
        o = ConstantOfShape<value = int64[1] {1}>(s)  r = NonZero(o)  f = Cast<to=1>(r)  y = Add(x, f) }""",
    "range wanted on the host": """g (float[?,?,?] x) => (float[?,?] y) <int64 a = {0}, int64 b = {1},
        int64[1] m = {-1}> { s = Shape(x)  n = Size(s)  k = Sub(n, b)  j = Sub(k, b)  r = Range(a, j, b)
        h = Gather(s, r)  t = Concat<axis=0>(h, m)  y = Reshape(x, t) }""",
    "pads as torch spells them": """g (float[?,?,?] x) => (float[?,?,?] y) <int64[2] p = {-1, 2}, int64[1] m = {-1},
        int64[3] z = {0, 1, 0}> { s = Shape(x)  c = Concat<axis=0>(s, z)  r = Reshape(c, p)  t = Transpose(r)
        f = Reshape(t, m)  y = Pad(x, f) }""",
    "branch on a size": """g (float[?,?,?] x) => (float[?,?,?] y) <int64 i = {0}, int64 two = {2}> {
        s = Shape(x)  n = Gather(s, i)  c = Equal(n, two)
        t = If(c) <then_branch = a () => (int64[3] o) { o = Identity(s) },
                   else_branch = b () => (int64[3] o) { o = Constant<value_ints=[1, -1, 1]>() }>
        y = Reshape(x, t) }""",
    "loop with a counter": """g (float[?,?,?] x) => (float[?,?] y, float[?,?,?] all) <int64 zero = {0},
        int64 one = {1}, bool go = {1}> { s = Shape(x)  n = Gather(s, zero)  first = Gather(x, zero)
        k, y, all = Loop(n, go, zero, first) <body = b (int64 i, bool c, int64 at, float[?,?] sum) =>
            (bool d, int64 next, float[?,?] total, float[?,?] row) {
            row = Gather(x, at)  total = Add(sum, row)  next = Add(at, one)  d = Less(next, n) }> }""",
    "loop that changes a rank": """g (float[?,?,?] x) => (float[?,?,?,?,?,?] y, int64[?] ranks)
        <int64 n = {3}, bool go = {1}, int64[1] z = {0}> {
        y, ranks = Loop(n, go, x) <body = b (int64 i, bool c, float[] v) =>
            (bool d, float[] w, int64 r) { w = Unsqueeze(v, z)  s = Shape(v)  r = Size(s)  d = Identity(c) }> }""",
    "unknown rank": """g (float[?,?,?] x) => (float[?,?] y, float[] z) <int64[1] last = {-1}> { q = Squeeze(x)
        s = Shape(q)  n = Gather(s, last)  t = Concat<axis=0>(last, n)  y = Reshape(q, t)  z = Reshape(y, s) }""",
    "scan": """g (float[?,?,?] x) => (float[?,?] y, float[?,?,?] z) <int64 zero = {0}> { h = Gather<axis=1>(x, zero)
        y, z = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
            scan_output_directions=[1], body = b (float[?,?] s, float[?,?] e) => (float[?,?] t, float[?,?] o) {
            t = Add(s, e)  o = Mul(t, h) }> }""",
    "sequence": """g (float[?,?,?] x) => (float[?,?,?] y) <int64 one = {1}> { q = SplitToSequence(x)
        n = SequenceLength(q)  k = Sub(n, one)  y = SequenceAt(q, k) }""",
}


@pytest.mark.parametrize("name", SHAPE_WORK)
def test_shape_work_is_right_at_any_shape(name, device):
    for x in SHAPES:
        assert_matches_onnxruntime(parse(SHAPE_WORK[name]), {"x": x}, device)


@pytest.mark.parametrize("name", SHAPE_WORK)
def test_shape_work_neither_waits_nor_uploads(name, counts):
    module, x = onnx_mps.load(parse(SHAPE_WORK[name])).to("mps"), torch.from_numpy(X).to("mps")
    counts.clear()
    module(x)
    assert not counts.waits
    assert not counts.uploads


def test_a_setting_passed_from_the_host_costs_no_wait(counts):
    module = onnx_mps.load(
        parse("""g (float[?,?,?] x, int64 rate) => (float[?,?,?] y) <int64 k = {8}> { c = Equal(rate, k)
        y = If(c) <then_branch = a () => (float[] o) { o = Neg(x) },
                   else_branch = b () => (float[] o) { o = Abs(x) }> }""")
    ).to("mps")
    x = torch.from_numpy(X).to("mps")
    counts.clear()
    results = module(x, 8), module(x, 16)
    if counts:
        assert not counts.waits + counts.uploads
    assert [result.tolist() for result in results] == [(-X).tolist(), abs(X).tolist()]


WHILE = """g (float[?] x, int64 most) => (float[?] y, float[?,2] steps) <float limit = {20}, bool go = {1}> {
    y, steps = Loop(most, go, x) <body = b (int64 i, bool c, float[?] v) => (bool d, float[?] w, float[2] o) {
        w = Add(v, v)  s = ReduceSum<keepdims=0>(w)  d = Less(s, limit)  o = Identity(w) }> }"""


@pytest.mark.parametrize("most", [0, 2, 100])
def test_a_loop_stops_on_data_or_on_its_count(most, device):
    assert_matches_onnxruntime(parse(WHILE), {"x": np.ones(2, np.float32), "most": np.array(most)}, device)


def test_a_weight_inside_a_subgraph_is_a_layer_that_trains(device):
    module = onnx_mps.load(
        parse("""g (float[?,2] x, bool c) => (float[?,2] y) { y = If(c) <
        then_branch = a () => (float[] o) { w = Constant<value = float[2,2] {1.5, 2.1, 3.2, 4.3}>()  o = MatMul(x, w) },
        else_branch = b () => (float[] o) { o = Neg(x) }> }""")
    ).to(device)
    (layer,) = module.children()
    module(np.ones((1, 2), np.float32), True).sum().backward()
    assert type(layer) is torch.nn.Linear
    assert layer.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_a_failure_inside_a_subgraph_names_the_inner_node():
    module = onnx_mps.load(
        parse("""g (float[?,?] x, bool c) => (float[?,?] y) { y = If(c) <
        then_branch = a () => (float[] o) { [inner] o = MatMul(x, x) },
        else_branch = b () => (float[] o) { o = Neg(x) }> }""")
    )
    with pytest.raises(onnx_mps.ExecutionError, match=r"'inner' \(MatMul\).*\[3, 4\]"):
        module(X[0], True)


def test_a_constant_condition_leaves_only_its_branch(device):
    model = parse("""g (float[?,?,?] x) => (float[?,?,?] y) <bool c = {0}, int64[1] bad = {7}, float[2] k = {1, 2}> {
        y = If(c) <then_branch = a () => (float[] o) { o = Gather(k, bad) },
                   else_branch = b () => (float[] o) { n = Neg(x)  o = Relu(n) }> }""")
    module = onnx_mps.load(model).to(device)
    assert "run_if" not in module.code
    assert module(X).tolist() == np.maximum(-X, 0).tolist()


def test_a_function_runs_under_its_own_opset_with_its_defaults(device):
    model = parse("""g (float[?,?,?] x) => (float[?,?,?] y) { a = local.Soft(x)  y = local.Soft<along=2>(a) }
        <domain: "local", opset_import: ["" : 11]>
        Soft <along: int = 1> (v) => (w) { w = Softmax<axis: int = @along>(v) }""")
    expected = torch.from_numpy(X).flatten(1).softmax(1).reshape(X.shape).softmax(2)
    torch.testing.assert_close(onnx_mps.load(model).to(device)(X).cpu(), expected)


def test_sparse_initializers(device):
    model = make_model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": X}, ["y"])
    values, places = (
        numpy_helper.from_array(np.float32([5, 7]), "w"),
        numpy_helper.from_array(np.array([[0, 1], [2, 3]])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 4]))
    assert_matches_onnxruntime(model, {"x": X}, device)


def test_float64_stays_exact_and_trains(device):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 3)), rng.standard_normal((3, 5))
    model, feeds = node_model("MatMul", [x, weight], stored=[1])
    assert_matches_onnxruntime(model, feeds, device, rtol=1e-14, atol=1e-15)
    module = onnx_mps.load(model).to(device)
    module(x).sum().backward()
    assert [parameter.grad.dtype for parameter in module.parameters()] == [torch.float64]
    narrow = onnx_mps.load(model, float64="narrow").to(device)(x)
    assert (narrow.dtype, narrow.device.type) == (torch.float32, device)
    np.testing.assert_allclose(narrow.detach().cpu(), x @ weight, atol=1e-5)


def test_strings_pass_through_ordinary_operators(device):
    model = parse(
        """g (string[?] words, float[?] scores) => (string[1] best, float[?] kept, int64[1] n) <string no = {"no"}> {
        i = ArgMax(scores)  best = Gather(words, i)  e = Equal(words, no)  z = Neg(scores)  kept = Where(e, z, scores)
        n = Shape(words) }""",
        opset=19,
    )
    assert_matches_onnxruntime(model, {"words": np.array(["no", "yes"], object), "scores": np.float32([1, 2])}, device)


def test_a_scikit_learn_classifier(device):
    labels = {"domain": "ai.onnx.ml", "classlabels_strings": ["a", "b"]}
    weights = {"coefficients": [1.0, 0.0, 0.0, -1.0], "intercepts": [0.0, 0.5], "post_transform": "SOFTMAX"}
    nodes = [
        helper.make_node("LinearClassifier", ["x"], ["label", "p"], **labels, **weights),
        helper.make_node("ZipMap", ["p"], ["scores"], **labels),
    ]
    x = np.float32([[2, 0], [0, -3]])
    label, scores = onnx_mps.load(make_model(nodes, {"x": x}, ["label", "scores"])).to(device)(x)
    assert label.tolist() == ["a", "b"]
    assert scores[0] == pytest.approx({"a": 0.81757, "b": 0.18243}, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_leaves_quantisation_scales_exact(dtype, device):
    model = parse("""g (float[?] x) => (float[?] y) <int32[2] b = {1000000000, -500000000}, float[2] s = {1e-9, 1e-9},
        float step = {0.01001}> { bias = DequantizeLinear<axis=0>(b, s)  q = QuantizeLinear(x, step)
        back = DequantizeLinear(q, step)  y = Add(back, bias) }""")
    y = onnx_mps.load(model).to(device, dtype)(np.float32([1, 2]))
    assert y.dtype == dtype
    assert y.tolist() == pytest.approx([2, 1.5], abs=0.01)


@pytest.mark.parametrize("name", ["reshape", "float scale", "range", "pads as torch spells them", "unknown rank"])
def test_shape_work_survives_export(name):
    module, (example, other) = onnx_mps.load(parse(SHAPE_WORK[name])), map(torch.from_numpy, SHAPES)
    axes = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(module, (example.contiguous(),), dynamic_shapes=axes).module()
    torch.testing.assert_close(exported(other.contiguous()), module(other))


def test_old_comparisons_keep_their_rank():
    model = parse("g (float[?,?,?] x) => (int64[3] s) { c = GreaterOrEqual(x, x)  s = Shape(c) }", opset=13)
    assert "runtime_sizes" not in onnx_mps.load(model).code
