import io
import re
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.graphs import run_onnxruntime
from tests.support.parity_models import graph, normal
from tests.support.tool_models import X


def merged_decoder(factor=2.0):
    text = """g(float[N,sequence_length,8] x, float[N,past_sequence_length,8] past, bool[1] use_cache_branch) => (y) {
        h = Tanh(x)
        y = If(use_cache_branch)<
            then_branch = a() => (u) { c = Concat<axis=1>(past, h)  m = Mul(c, k)  u = Sin(m) },
            else_branch = b() => (v) { v = Neg(h) }> }"""
    return graph(text, k=np.float32(factor))


def loop(factor=0.5):
    """It scales by k from its third iteration on, inside an If."""
    text = """g(float[N,8] x) => (y) {
        y = Loop(count, , x)<body = b(int64 i, bool go, float[N,8] h) => (bool more, float[N,8] next) {
            more = Identity(go)  p = MatMul(h, w)  t = Tanh(p)  late = Greater(i, one)
            next = If(late)<
                then_branch = c() => (u) { m = Mul(t, k)  u = Cos(m) },
                else_branch = d() => (v) { v = Neg(t) }>
        }> }"""
    return graph(text, count=np.array(4), one=np.array(1), w=normal(8, 8), k=np.float32(factor))


def test_both_branches_of_a_merged_decoder_are_tried(device):
    report = onnx_mps.check_parity(merged_decoder(), device=device)
    assert (report.status, report.never_ran) == ("agrees", [])
    assert [(trial["x"][1], trial["past"][1]) for trial in report.trials] == [(16, 0), (1, 5)]


def test_a_branch_that_never_ran_is_named():
    report = onnx_mps.check_parity(merged_decoder(3.0), {"use_cache_branch": False}, reference=merged_decoder())
    assert report.ok
    assert len(report.never_ran) == 1
    assert "the then_branch of" in report.never_ran[0]
    assert report.never_ran[0] in str(report)


def test_a_fault_is_found_inside_a_branch(device, tmp_path):
    report = onnx_mps.check_parity(merged_decoder(3.0), reference=merged_decoder(), device=device)
    assert report.first_divergence.value in ("m", "u")  # the two may be fused
    assert "in the then_branch of" in report.first_divergence.text
    assert sum(step.at_fault for step in report.steps) == 1

    folder = report.write_test_case(tmp_path / "case")
    case = onnx.load(folder / "model.onnx")
    given, wanted = (
        onnx.numpy_helper.to_array(onnx.load_tensor(next(folder.glob(f"*/{end}_0.pb")))) for end in ("input", "output")
    )
    np.testing.assert_array_equal(run_onnxruntime(case, {"c": given})[0], wanted)


def test_a_fault_is_found_in_a_later_iteration_of_a_loop(device):
    assert onnx_mps.check_parity(loop(), device=device).status == "agrees"
    report = onnx_mps.check_parity(loop(0.6), reference=loop(), device=device)
    assert report.first_divergence.value in ("m", "u")
    assert re.search(r"in the then_branch of .*, in the body of", report.first_divergence.text)
    assert sum(step.at_fault for step in report.steps) == 1


def test_a_fault_is_found_inside_a_scan():
    def model(factor):
        text = """g(float[8] h, float[T,8] x) => (last, y) {
            last, y = Scan<num_scan_inputs=1, body = b(float[8] a, float[8] b) => (float[8] s, float[8] m) {
                s = Add(a, b)  m = Mul(s, k) }>(h, x) }"""
        return graph(text, k=np.float32(factor))

    assert onnx_mps.check_parity(model(2), reference=model(3)).first_divergence.value == "m"


@pytest.fixture(scope="module")
def nested():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    model = nn.Sequential(OrderedDict(stem=nn.Linear(16, 16), block=block, act=nn.Sigmoid()))
    torch.onnx.export(model, (torch.from_numpy(X),), file := io.BytesIO(), dynamo=False)
    return file.getvalue()


def test_a_fault_is_found_inside_a_block_that_a_hook_watches(nested):
    module, seen = onnx_mps.load(nested), []
    module.block.register_forward_hook(lambda block, inputs, output: seen.append(output))
    module.block[2].weight.data *= 1.1
    assert "in layer block.2" in onnx_mps.check_parity(module, X, reference=nested).first_divergence.text
    assert seen
    assert "forward" not in vars(module.block)


def test_a_hook_that_changes_a_blocks_result_is_laid_to_the_block(nested):
    module = onnx_mps.load(nested)
    module.block.register_forward_hook(lambda block, inputs, output: -output)
    assert onnx_mps.check_parity(module, X).first_divergence.nodes == ("block",)
