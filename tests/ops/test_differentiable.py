"""Every differentiable tensor operator, as a loaded model: the CPU's gradients, and no traffic with the host."""

import numpy as np
import onnx
import pytest
import torch

import onnx_mps
from tests.support.graphs import node_model
from tests.support.layer_checks import assert_stays_on_device, assert_trains_like_cpu
from tests.support.samples import int64

RNG = np.random.default_rng(0)
X, Y, Z = RNG.uniform(0.1, 0.9, (3, 2, 4, 4)).astype(np.float32)
CENTRED = X - 0.5
INDICES = RNG.integers(-4, 4, X.shape)


def newest(name):
    """An operator that this onnx lacks came with opset 29."""
    return onnx.defs.onnx_opset_version() if onnx.defs.has(name) else 29


def case(name, *inputs, **attributes):
    """Floats and `INDICES` are fed; the other inputs are stored."""
    stored = [i for i, x in enumerate(inputs) if x.dtype != np.float32 and x is not INDICES]
    return pytest.param(name, inputs, {"stored": stored, "opset": newest(name)} | attributes, id=name)


ON_POSITIVES = "Acos Asin Atanh Log Log1p Reciprocal Sqrt Det"
ON_ANY = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu
Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Swish Tan Tanh Softmax LogSoftmax LogCumSumExp Flatten
Transpose Trilu"""
ON_PAIRS = "Add Sub Mul Div Pow Mod Max Min Sum Mean MatMul GeGLU SwiGLU"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
CASES = [
    *(case(name, X) for name in ON_POSITIVES.split()),
    *(case(name, CENTRED) for name in ON_ANY.split()),
    *(case(name, X, Y) for name in ON_PAIRS.split()),
    *(case(f"Reduce{kind}", X.reshape(2, 1, 2, 2, 4)[:, :, :, :, :3], int64([0, -1])) for kind in REDUCTIONS.split()),
    *(case("ScatterElements", X, INDICES, Y, axis=1, reduction=kind) for kind in ("add", "max", "min", "mean")),
    case("Acosh", X + 1),
    case("Cast", X, to=1),
    case("CenterCropPad", X, int64([3, 2, 6])),
    case("Clip", X, np.float32(0.3), np.float32(0.7)),
    case("Concat", X, Y, axis=1),
    case("CumSum", X, int64(1), exclusive=1, reverse=1),
    case("CumProd", X, int64(-1)),
    case("DepthToSpace", X[..., None], blocksize=2),
    case("Einsum", X, Y, equation="bij,bkj->ik"),
    case("Expand", X[:, :1], int64([3, 1, 4, 1])),
    case("Gather", X, INDICES, axis=1),
    case("GatherElements", X, INDICES, axis=2),
    case("GatherND", X, int64([[1, -1], [0, 2], [1, 3]])),
    case("Gemm", X[0], Y[0], Z[0, 0], transB=1),
    case("GroupedMatMul", X[0], Y, int64([[0], [1], [1], [1]]), Z[:, 0]),
    case("PRelu", CENTRED, Y[0, :, :1]),
    case("PRelu", CENTRED, Y[0, 0]),
    case("Reshape", X, int64([0, -1])),
    case("ReverseSequence", X, int64([1, 2, 2, 0])),
    case("ScatterND", X, int64([[1, -1], [0, 2]]), Y[0, :2]),
    case("ScatterND", X, int64([[1, -1], [0, 2]]), Y[0, :2], reduction="mul"),
    case("Shrink", CENTRED, lambd=0.2, bias=0.1),
    case("Slice", X, int64([-1, 1]), int64([0, 9]), int64([1, 2]), int64([-2, 2])),
    case("SpaceToDepth", X[None], blocksize=2),
    case("Split", X, int64([1, 3]), axis=1, outputs=2),
    case("Squeeze", X[:1], int64([0])),
    case("TensorScatter", X, Y[:, :2], int64([3, 0]), mode="circular"),
    case("ThresholdedRelu", X, alpha=0.5),
    case("Tile", X, int64([1, 2, 3])),
    case("TopK", X, int64([2]), outputs=2),
    case("Unsqueeze", X, int64([0, -1])),
    case("Where", X > 0.5, Y, Z),
]


def as_function(name, inputs, details, device):
    model, feeds = node_model(name, inputs, **details)
    module = onnx_mps.load(model).to(device)

    def first_output(*tensors):
        result = module(*tensors)
        return result[0] if isinstance(result, tuple) else result

    return first_output, [torch.from_numpy(array.copy()) for array in feeds.values()]


@pytest.mark.parametrize(("name", "inputs", "details"), CASES)
def test_gradients_equal_the_cpu(name, inputs, details, accelerator):
    function, tensors = as_function(name, inputs, details, accelerator)
    assert_trains_like_cpu(function, tensors, accelerator, on_cpu=as_function(name, inputs, details, "cpu")[0])


@pytest.mark.parametrize("name", [*ON_ANY.split(), *ON_PAIRS.split(), "Clip"])
def test_an_empty_batch_goes_forward_and_backward(name, accelerator):
    inputs = [X[:0]] * (2 if name in ON_PAIRS.split() else 1)
    function, tensors = as_function(name, inputs, {"opset": newest(name)}, accelerator)
    leaves = [x.to(accelerator).requires_grad_() for x in tensors]
    function(*leaves).sum().backward()
    assert leaves[0].grad.shape == inputs[0].shape


@pytest.mark.parametrize(("name", "inputs", "details"), CASES)
def test_no_wait_and_no_upload(name, inputs, details, counts):
    assert_stays_on_device(*as_function(name, inputs, details, "mps"), counts)


@pytest.mark.parametrize(("name", "inputs", "details"), CASES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_about_once(name, inputs, details, dtype, accelerator):
    model, feeds = node_model(name, inputs, **details)
    module = onnx_mps.load(model, outputs="y0").to(accelerator)
    tensors = [torch.from_numpy(array.copy()) for array in feeds.values()]
    rounded = [x.to(dtype) if x.is_floating_point() else x for x in tensors]
    expected = module(*(x.float() if x.is_floating_point() else x for x in rounded)).cpu()
    result, step = module.to(dtype)(*rounded).cpu(), torch.finfo(dtype).eps
    torch.testing.assert_close(result, expected.to(dtype), rtol=2 * step, atol=2 * step)


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(("name", "inputs", "details"), CASES)
def test_compiles_as_one_graph(name, inputs, details):
    function, tensors = as_function(name, inputs, details, "cpu")
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="eager")(*tensors), function(*tensors))
