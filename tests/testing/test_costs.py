"""Memory, bytes, arithmetic and MPSGraph shapes, against figures worked out by hand."""

import pytest
import torch
import torch.nn.functional as F

from onnx_mps.testing import presenting


def ones(*shape, **options):
    return torch.ones(*shape, device="mps", **options)


def test_the_peak_holds_a_temporary_that_is_gone(counts):
    x = ones(1000)
    counts.clear()
    before = counts.peak_memory
    (x.view(10, 100) + 1).exp_().sin().sum()
    assert counts.peak_memory - before == 2 * 4000
    counts.clear()
    assert counts.peak_memory == before


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x, row, ids: x + row, 800 + 40 + 800),
        (lambda x, row, ids: x * row.expand(20, 10), 800 + 40 + 800),
        (lambda x, row, ids: x.mul_(2), 800 + 800),
        (lambda x, row, ids: x.fill_(2), 800),
        (lambda x, row, ids: torch.neg(row, out=x[0]), 40 + 40),
        (lambda x, row, ids: F.embedding(ids, x), 24 + 120 + 120),
        (lambda x, row, ids: x.t()[2:], 0),
    ],
)
def test_bytes_moved(counts, work, expected):
    operands = ones(20, 10), ones(10), ones(3, dtype=torch.int64)
    counts.clear()
    work(*operands)
    assert counts.bytes_moved.total() == expected


def test_a_shader_moves_its_buffers(counts):
    source = (
        "kernel void twice(device float* y, constant float* x, uint i [[thread_position_in_grid]]) { y[i] = x[i]; }"
    )
    x, y = ones(8), ones(8)
    counts.clear()
    torch.mps.compile_shader(source).twice(y, x)
    assert counts.bytes_moved == {"twice": 64}


@pytest.mark.parametrize(
    ("work", "shapes", "forward"),
    [
        (F.linear, [(2, 3, 5), (7, 5), (7,)], 2 * 6 * 5 * 7),
        (torch.matmul, [(2, 3, 5), (2, 5, 7)], 2 * 6 * 5 * 7),
        (lambda x, w: F.conv2d(x, w, groups=2), [(1, 4, 5, 5), (6, 2, 3, 3)], 2 * (6 * 3 * 3) * (2 * 3 * 3)),
        (F.conv_transpose2d, [(1, 4, 5, 5), (4, 2, 3, 3)], 2 * (4 * 5 * 5) * (2 * 3 * 3)),
    ],
)
def test_a_backward_pass_has_twice_the_flops(counts, work, shapes, forward):
    operands = [ones(shape, requires_grad=True) for shape in shapes]
    counts.clear()
    result = work(*operands)
    assert counts.flops.total() == forward
    result.sum().backward()
    assert counts.flops.total() == 3 * forward


def test_a_contiguous_linear_needs_no_graph_but_its_gradient_does(counts):
    weight = ones(7, 5)
    for rows in (2, 3, 3):
        F.linear(ones(rows, 5), weight)
    assert not counts.graphs
    for rows in (2, 3, 3):
        F.linear(ones(rows, 5, requires_grad=True), weight).sum().backward()
    assert sorted(counts.graphs.values()) == [1, 2]
    F.linear(ones(5, 4).t(), weight)
    assert len(counts.graphs) == 3


@pytest.mark.skipif(torch.__version__ < "2.16", reason="attention with gradients is not fused before")
def test_attention_holds_its_scores_only_in_the_backward_pass(counts):
    q, k, v = (ones(1, 2, 256, 4, requires_grad=True) for _ in range(3))
    scores, product = 2 * 256 * 256 * 4, 2 * (2 * 256 * 256) * 4
    counts.clear()
    before = counts.peak_memory
    with presenting(torch="2.16"):
        result = F.scaled_dot_product_attention(q, k, v)
        assert counts.peak_memory - before < scores / 10
        assert (counts.flops.total(), len(counts.graphs)) == (2 * product, 0)
        result.sum().backward()
    assert counts.peak_memory - before > 3 * scores
    assert counts.flops.total() == 7 * product
    assert counts.graphs
