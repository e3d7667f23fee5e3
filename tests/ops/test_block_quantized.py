import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import onnx_mps
from onnx_mps.errors import ExecutionError, UnsupportedError
from onnx_mps.ops.contrib.block_quantized import matmul_n_bits
from onnx_mps.ops.helpers.quantized_products import FEW_ROWS
from tests.support.graphs import assert_matches_onnxruntime, assert_same, node_model, run_onnxruntime


def random_bytes(random, *shape):
    return random.integers(256, size=shape, dtype=np.uint8)


def product_inputs(random, rows, K, N, block_size, bits, zeros="packed", bias=True, real=np.float32):
    blocks = -(-K // block_size)
    zero_points = {
        "none": None,
        "packed": random_bytes(random, N, (blocks * bits + 7) // 8),
        "float": random.uniform(0, 2**bits, (N, blocks)).astype(real),
    }
    return [
        random.standard_normal((*rows, K)).astype(real),
        random_bytes(random, N, blocks, block_size * bits // 8),
        (random.uniform(0.5, 1.5, (N, blocks)) / 2**bits / K**0.5).astype(real),
        zero_points[zeros],
        None,
        random.standard_normal(N).astype(real) if bias else None,
    ]


def product_model(inputs, **attributes):
    return node_model("MatMulNBits", inputs, stored=range(1, 6), domain="com.microsoft", **attributes)


def small_product(rows, **options):
    sizes = {"K": 48, "N": 6, "block_size": 16, "bits": 4}
    return product_inputs(np.random.default_rng(0), rows, **sizes, **options), sizes


@pytest.mark.parametrize(
    ("bits", "zeros"), [*itertools.product([2, 4, 8], ["none", "packed"]), (4, "float"), (2, "float")]
)
@pytest.mark.parametrize("rows", [(1,), (2, 3), (3, 7)])
def test_product_matches_onnxruntime(bits, zeros, rows, device):
    random = np.random.default_rng([bits, len(zeros), *rows])
    for K in int(random.integers(1, 200)), 640:
        sizes = {"K": K, "N": int(random.integers(1, 20)), "block_size": 16 << int(random.integers(4)), "bits": bits}
        inputs = product_inputs(random, rows, **sizes, zeros=zeros, bias=K % 2)
        assert_matches_onnxruntime(*product_model(inputs, **sizes), device)


@pytest.mark.parametrize("rows", [(), (0,), (2,), (20,)])
def test_product_in_float16_and_of_any_rank(rows, device):
    inputs, sizes = small_product(rows, real=np.float16)
    assert_matches_onnxruntime(*product_model(inputs, **sizes), device, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [2, 20])
def test_product_follows_conversion_and_autocast(dtype, rows, device):
    inputs, sizes = small_product((rows,), zeros="float")
    model, feeds = product_model(inputs, **sizes)
    expected, x = torch.from_numpy(run_onnxruntime(model, feeds)[0]), torch.from_numpy(inputs[0]).to(device, dtype)
    module = onnx_mps.load(model).to(device)
    with torch.autocast(device, dtype):
        mixed = module(x.float())
    converted = module.to(dtype)(x)
    assert converted.dtype == dtype
    for y in mixed, converted:
        torch.testing.assert_close(y.float().cpu(), expected, rtol=3e-2, atol=3e-2)


def test_parameters_stored_flat(device):
    inputs, sizes = small_product((3,))
    inputs[2:4] = inputs[2].ravel(), inputs[3].ravel()
    assert_matches_onnxruntime(*product_model(inputs, **sizes), device)


def test_scattered_blocks(device):
    """With g_idx, onnxruntime ignores packed zero points. The specification wins: it gets the same ones as floats."""
    inputs, sizes = small_product((3,))
    inputs[4] = np.random.default_rng(1).permutation(48).astype(np.int32) // 16
    model, feeds = product_model(inputs, **sizes)
    inputs[3] = np.stack([inputs[3] & 15, inputs[3] >> 4], -1).reshape(6, -1)[:, :3].astype(np.float32)
    assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), run_onnxruntime(*product_model(inputs, **sizes)))


def test_a_projection_that_is_left_out_gives_its_bias(device):
    inputs, sizes = small_product((3,), zeros="none")
    inputs[1:3] = inputs[1][:0], inputs[2][:0]
    model, feeds = product_model(inputs, **sizes)
    assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), [np.tile(inputs[5], (3, 1))])


@pytest.mark.parametrize("rows", [2, 20])
def test_gradients_need_no_dequantised_copy(rows, device):
    inputs, sizes = small_product((rows,))
    model, _ = product_model(inputs, **sizes)
    weight = torch.from_numpy(run_onnxruntime(model, {"x0": np.eye(48, dtype=np.float32)})[0] - inputs[5])
    module, x = onnx_mps.load(model).to(device), torch.from_numpy(inputs[0]).to(device).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = module(x)
    upstream = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0))
    y.backward(upstream.to(device))
    (bias,) = module.parameters()
    torch.testing.assert_close(x.grad.cpu(), upstream @ weight.T)
    torch.testing.assert_close(bias.grad.cpu(), upstream.sum(0))
    assert sum(tensor.nbytes for tensor in saved) < weight.nbytes / 4


def test_gradients_reach_scales_and_float_zero_points(device):
    inputs, sizes = small_product((2,), zeros="float")
    x, codes, scales, zeros = (torch.from_numpy(array).to(device) for array in inputs[:4])
    matmul_n_bits(x, codes, scales.requires_grad_(), zeros.requires_grad_(), **sizes).sum().backward()
    steps = np.stack([inputs[1] & 15, inputs[1] >> 4], -1).reshape(6, 3, 16) - inputs[3][..., None]
    column_sums = inputs[0].sum(0).reshape(3, 16)
    expected = [(steps * column_sums).sum(-1), -inputs[2] * column_sums.sum(-1)]
    assert_same([scales.grad.cpu().numpy(), zeros.grad.cpu().numpy()], expected)


@pytest.mark.parametrize("rows", [2, 20])
def test_a_product_compiles_whole_with_its_gradient(rows, device):
    inputs, sizes = small_product((rows,))
    module = onnx_mps.load(product_model(inputs, **sizes)[0]).to(device)
    x = torch.from_numpy(inputs[0]).to(device).requires_grad_()
    ours, eager = (f(x) for f in (torch.compile(module, backend="aot_eager", fullgraph=True), module))
    torch.testing.assert_close(ours.cpu(), eager.cpu())
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x)[0].cpu() for y in (ours, eager)))


@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (FEW_ROWS, 1), (FEW_ROWS + 1, 2)])
def test_launches_of_a_product(rows, launches, counts):
    inputs, sizes = small_product((1, rows))
    module, x = onnx_mps.load(product_model(inputs, **sizes)[0]).to("mps"), torch.from_numpy(inputs[0]).to("mps")
    with torch.no_grad():
        module(x)
        counts.clear()
        module(x)
    assert (counts.launches.total(), counts.waits.total(), counts.uploads.total()) == (launches, 0, 0)


def test_an_exported_product_takes_any_number_of_rows(device):
    inputs, sizes = small_product((4,))
    module, x = onnx_mps.load(product_model(inputs, **sizes)[0]).to(device), torch.randn(30, 48).to(device)
    with torch.no_grad():
        program = torch.export.export(module, (x[:4].clone(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        torch.testing.assert_close(program.module()(x).cpu(), module(x).cpu())


@pytest.mark.parametrize(("position", "cause"), [(0, "last axis of 48"), (1, "B has"), (2, "scales"), (3, "zero_")])
def test_a_tensor_of_the_wrong_size_never_reaches_a_shader(position, cause, device):
    inputs, sizes = small_product((1,))
    inputs[position] = inputs[position][..., :-1]
    model, feeds = product_model(inputs, **sizes)
    with pytest.raises(ExecutionError, match=cause):
        onnx_mps.load(model).to(device).run_numpy(feeds)


@pytest.mark.parametrize("attribute", [{"block_size": 24}, {"bits": 3}, {"weight_prepacked": 1}])
def test_layouts_that_cannot_be_read_are_refused(attribute):
    inputs, sizes = small_product((1,))
    with pytest.raises(UnsupportedError, match=next(iter(attribute))):
        onnx_mps.load(product_model(inputs, **sizes | attribute)[0])


def gather_model(data, indices, scales, zeros, **attributes):
    inputs = [data, indices, scales, zeros]
    return node_model("GatherBlockQuantized", inputs, stored=[0, 2, 3], domain="com.microsoft", **attributes)


def block_scales(random, shape, axis):
    blocks = [-(-size // 16) if i == axis else size for i, size in enumerate(shape)]
    return random.uniform(0.5, 1.5, blocks).astype(np.float32)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("shape", [(7, 48), (5, 3, 20)])
def test_gather_from_bytes_matches_onnxruntime(bits, shape, device):
    random = np.random.default_rng(bits)
    data, scales = random_bytes(random, *shape[:-1], shape[-1] * bits // 8), block_scales(random, shape, len(shape) - 1)
    zeros = random_bytes(random, *shape[:-1], (scales.shape[-1] * bits + 7) // 8)
    for zero_points, indices in (zeros, np.int64([[0, -1], [4, 4]])), (None, np.int32(2)), (None, np.int64([])):
        model = gather_model(data, indices, scales, zero_points, bits=bits, block_size=16, quantize_axis=-1)
        assert_matches_onnxruntime(*model, device)


@pytest.mark.parametrize("held", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("shape", "gather_axis", "quantize_axis"),
    [((6, 32), 0, 1), ((6, 40), 0, 1), ((6, 33), 0, 1), ((20, 5), 0, 0), ((20, 6), 1, 0), ((3, 18, 6), 2, 1)],
)
def test_gather_from_four_bit_types_matches_onnxruntime(held, shape, gather_axis, quantize_axis, device):
    random = np.random.default_rng(shape)
    scales, lowest = block_scales(random, shape, quantize_axis), ml_dtypes.iinfo(held).min
    data, zeros = (random.integers(lowest, lowest + 16, size).astype(held) for size in (shape, scales.shape))
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    for zero_points in zeros, None:
        model = gather_model(data, np.int64([[3, -1], [0, 5]]), scales, zero_points, block_size=16, **axes)
        assert_matches_onnxruntime(*model, device)


@pytest.mark.parametrize(("held", "block_size"), [(ml_dtypes.float8_e4m3fn, 0), (ml_dtypes.int4, 16)])
def test_an_index_out_of_range_gathers_zeros(held, block_size, device):
    data = np.arange(-8, 8).repeat(3).reshape(3, 16)
    scales = np.full((3 if block_size else 1, 1), 0.5, np.float32)
    model, feeds = gather_model(data.astype(held), np.int64([1, 3, -4, 2**40]), scales, None, block_size=block_size)
    expected = np.concatenate([data[1:2] * 0.5, np.zeros((3, 16))]).astype(np.float32)
    assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), [expected])
