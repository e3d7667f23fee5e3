import numpy as np
import pytest
import torch

from onnx_mps.mps.workarounds import matmul as workaround
from onnx_mps.mps.workarounds.einsum import einsum
from tests.support.graphs import assert_same
from tests.support.layer_checks import assert_trains_like_cpu, check, normal, ours, random_tensors, reference
from tests.support.samples import int64, random_array

LONG = workaround.LONG_SUM + 1
PRODUCTS = [
    ([LONG], [LONG]),
    ([2, 1, LONG], [LONG]),
    ([LONG], [2, LONG, 2]),
    ([2, 2, LONG], [2, LONG, 2]),
    ([2, LONG, 2], [2, 2, 3]),
    ([2, 3, 2], [1, 2, LONG]),
    ([LONG, 2], [2, 3]),
    ([2, LONG // 2, 2], [2, 3]),
    ([2, 0], [0, 3]),
    ([0, 2, 3], [3, 4]),
    ([2, 3], [2, 3, 0]),
    ([0], [0]),
]
EQUATIONS = [
    ("bij,bjk->bik", [[2, 3, 4], [2, 4, 5]]),
    ("...ij,...jk", [[2, 1, 3, 4], [3, 4, 2]]),
    ("iij, jK, Kl -> li", [[3, 3, 2], [2, 4], [4, 5]]),
    ("ab,cb", [[2, 1], [3, 4]]),
    ("i,j", [[3], [2]]),
    ("...i,->...", [[2, 3], []]),
    ("ij,jk", [[2, 0], [0, 3]]),
    ("Ba", [[2, 3]]),
]


@pytest.mark.parametrize("shapes", PRODUCTS, ids=str)
def test_long_and_empty_products(shapes, accelerator):
    assert_trains_like_cpu(workaround.matmul, random_tensors(*shapes), accelerator, on_cpu=torch.matmul)


@pytest.mark.parametrize(("x", "features"), [([2, 3, 4], 5), ([4], 5), ([2, 2, LONG], 3), ([2, 0, 4], 3), ([2, 0], 3)])
def test_linear(x, features, accelerator):
    tensors = random_tensors(x, [features, x[-1]], [features])
    assert_trains_like_cpu(workaround.linear, tensors, accelerator, on_cpu=torch.nn.functional.linear)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integer_products_are_exact(dtype, device):
    rng = np.random.default_rng(0)
    a, b, c = (random_array(rng, shape, dtype) for shape in ([3, 7], [7, 2], [2]))
    assert_same(ours(device, "MatMul", [a, b], stored=[1]), [a @ b])
    assert_same(ours(device, "Gemm", [a, b, c], alpha=2.0, beta=3.0), [a @ b * dtype(2) + c * dtype(3)])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_product_through_float64_limbs(dtype):
    """The route that cuda takes, tried where no GPU is needed."""
    rng = np.random.default_rng(0)
    a, b = random_array(rng, [2, 3, 50], dtype), random_array(rng, [50, 4], dtype)
    assert_same([workaround._integer_product(torch.from_numpy(a), torch.from_numpy(b)).numpy()], [a @ b])


@pytest.mark.parametrize(("equation", "shapes"), EQUATIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_einsum(equation, shapes, dtype, device):
    rng = np.random.default_rng(0)
    operands = [random_array(rng, shape, dtype) for shape in shapes]
    assert_same(ours(device, "Einsum", operands, equation=equation), [np.asarray(np.einsum(equation, *operands))])


def test_einsum_over_several_axes_that_are_long_together(accelerator):
    tensors = random_tensors([2, 2, 200, 200], [2, 3, 200, 200])
    assert_trains_like_cpu(lambda *operands: einsum("bchw,bdhw->bcd", *operands), tensors, accelerator)


@pytest.mark.parametrize("bias", [None, [], [1], [4], [2, 1], [2, 4]])
@pytest.mark.parametrize("stored", [[], [1, 2]])
def test_gemm(bias, stored, device):
    rng = np.random.default_rng(0)
    c = None if bias is None else random_array(rng, bias)
    check(device, "Gemm", [normal(rng, 2, 3), normal(rng, 4, 3), c], stored=stored, transB=1)
    check(device, "Gemm", [normal(rng, 3, 2), normal(rng, 3, 4), c], stored=stored, transA=1, alpha=0.5, beta=2.0)


@pytest.mark.parametrize(("rows", "groups"), [(1, 8), (9, 4), (50, 3), (0, 2)])
@pytest.mark.parametrize("skewed", [False, True])
def test_grouped_mat_mul(rows, groups, skewed, device):
    rng = np.random.default_rng(0)
    indices = int64(rng.integers(groups - 1 if skewed else 0, groups, (rows, 2)))
    inputs = [normal(rng, rows, 3), normal(rng, groups, 3, 5), indices, normal(rng, groups, 5)]
    check(device, "GroupedMatMul", inputs, reference, opset=29, stored=[1, 3])


@pytest.mark.parametrize("shape", [[3, 3], [2, 1, 2, 1, 2, 2], [0, 2, 2], [2, 0, 0]])
def test_det(shape, device):
    x = normal(np.random.default_rng(0), *shape)
    assert_same(ours(device, "Det", [x]), [np.asarray(np.linalg.det(x))])
