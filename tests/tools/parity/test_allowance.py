import numpy as np
import onnxruntime
import pytest

import onnx_mps
from onnx_mps.tools.parity import allowance
from tests.support.parity_models import graph, normal, scaled
from tests.support.tool_models import X

PIXELS = """g(float[1,3,64,64] x) => (y) {
    a = Resize<mode="linear">(x, , s)  b = Sigmoid(a)  c = Mul(b, t)  y = Cast<to=2>(c) }"""
VARIANCE = """g(float[?,?] x) => (y) {
    m = ReduceMean<axes=[0]>(x)  s = Mul(x, x)  q = ReduceMean<axes=[0]>(s)  p = Mul(m, m)  y = Sub(q, p) }"""
FAR_FROM_ZERO = np.random.default_rng(0).normal(200, 1, (4000, 8))


def test_rounding_that_the_model_amplifies_has_its_own_status():
    report = onnx_mps.check_parity(graph(VARIANCE, 13), FAR_FROM_ZERO, device="cpu")
    assert (report.ok, report.status) == (True, "rounding")
    assert f"'y' differs by {report.outputs[0].error:.1e}, and onnxruntime from itself by" in report.headline
    assert onnx_mps.check_parity(graph(VARIANCE, 13), FAR_FROM_ZERO, tolerance=1e-3).status == "disagrees"


@pytest.mark.parametrize("factor", [3.0, -7.0, 1.02])
def test_another_constant_is_not_rounding(factor):
    assert onnx_mps.check_parity(scaled(1.0), reference=scaled(factor)).status == "disagrees"


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (scaled(2.0), None),
        (graph(VARIANCE, 13), FAR_FROM_ZERO),
        (graph("g(float[N,4] x) => (y) { r = RandomNormalLike(x)  y = Add(x, r) }"), None),
    ],
)
def test_a_hook_is_not_rounding(model, inputs):
    module = onnx_mps.load(model)
    module.register_forward_hook(lambda module, inputs, output: output * 1.01)
    report = onnx_mps.check_parity(module, inputs)
    assert report.status == "disagrees"
    assert "hook" in report.notes[0]


def test_a_pixel_may_round_the_other_way_but_not_be_moved():
    module = onnx_mps.load(graph(PIXELS, s=np.float32([1, 1, 7.3, 7.3]), t=np.float32(255)))
    report = onnx_mps.check_parity(module)
    assert (report.ok, report.status) == (True, "rounding")
    assert "one step off" in report.headline
    module.register_forward_hook(lambda module, inputs, output: output + (output == 127))
    assert onnx_mps.check_parity(module).status == "disagrees"


def test_an_integer_that_is_one_off_for_another_reason_is_an_alarm():
    def model(step):
        return graph("g(float[N,64] x) => (y) { c = Cast<to=7>(x)  y = Add(c, k) }", k=np.eye(1, 64, dtype=int) * step)

    assert onnx_mps.check_parity(model(1), 4 * X.reshape(1, 64), reference=model(2)).status == "disagrees"


@pytest.mark.parametrize("spoilt", [(0.0204, 0.01), (0.02, 0.0102)])
def test_a_quantised_models_wide_tolerance_hides_no_fault(spoilt, device):
    def model(inputs=0.02, weights=0.01):
        text = """g(float[N,16] x) => (y) {
            q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)  w = DequantizeLinear(codes, t)  y = MatMul(d, w) }"""
        return graph(text, s=np.float32(inputs), t=np.float32(weights), codes=(normal(16, 8) * 30).astype(np.int8))

    assert onnx_mps.check_parity(model(), X, device=device).status == "agrees"
    report = onnx_mps.check_parity(model(*spoilt), X, device=device, reference=model())
    assert report.outputs[0].error < report.tolerance
    assert report.status == "disagrees"


def test_the_reference_is_onnxruntime_even_when_its_class_is_replaced(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *arguments, **options: pytest.fail("it was used"))
    assert onnx_mps.check_parity(scaled(2.0)).ok


def test_moving_the_last_bits_leaves_the_scales_of_sizes_alone():
    scales, rng = np.float32([1, 1, 1 / 300]), np.random.default_rng(0)
    assert all(np.array_equal(allowance._nudged(scales, 1e-6, rng), scales) for _ in range(5))
