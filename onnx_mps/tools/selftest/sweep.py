"""The self-test's one-node models: each family of operators, each kernel in its operator, and known faults of mps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from onnx_mps.tools.selftest.models import Generated, GraphMaker

Draw = Callable[[np.random.Generator], np.ndarray]


def normal(*shape: int, size: float = 1.0) -> Draw:
    return lambda random: np.asarray(size * random.standard_normal(shape), np.float32)


def uniform(*shape: int, low: float = 0.5, high: float = 1.5) -> Draw:
    return lambda random: np.asarray(random.uniform(low, high, shape), np.float32)


def integers(*shape: int, low: int = 0, high: int = 256, dtype: type = np.int64) -> Draw:
    return lambda random: np.asarray(random.integers(low, high, shape), dtype)


def channels_last(*shape: int) -> Draw:
    return lambda random: np.moveaxis(normal(shape[0], *shape[2:], shape[1])(random), -1, 1)


class Case:
    """A model of one node, for the sweep of operators.

    The first `fed` operands are the model's inputs and the rest its weights.

    An operand is a `Draw`, None, a NumPy value, or a list of ints or of floats. `note` tells the case from others of
    its operator. It runs in float16 too if `half`, and with the first input's gradient if `gradient`.
    """

    def __init__(
        self,
        op_type: str,
        *operands: Any,
        note: str = "",
        fed: int = 1,
        outputs: int = 1,
        half: bool = True,
        gradient: bool = True,
        **attributes: Any,
    ) -> None:
        self.name = f"{op_type}, {note}" if note else op_type
        self.dtypes = (torch.float32, torch.float16) if half else (torch.float32,)
        self.gradient = gradient
        self._op_type, self._attributes = op_type, attributes
        self._operands, self._fed, self._outputs = operands, fed, outputs

    def build(self) -> Generated:
        maker, inputs = GraphMaker(opset=23), []
        for operand in self._operands:
            if operand is None:
                inputs.append("")
                continue
            array = operand(maker.random) if callable(operand) else np.asarray(operand)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            is_fed = len(maker.feeds) < self._fed
            inputs.append(maker.input(f"x{len(inputs)}", array) if is_fed else maker.stored(array, array.dtype))
        return maker.finish(*maker.nodes(self._op_type, *inputs, outputs=self._outputs, **self._attributes))


# For results that are integers, or that jump when an input is rounded.
_discrete = partial(Case, half=False, gradient=False)
_microsoft = partial(Case, domain="com.microsoft")
_bytes = partial(integers, dtype=np.uint8)

_IMAGE = normal(2, 4, 17, 19)
_TOKENS = normal(2, 9, 32)
_HEADS = normal(2, 4, 9, 64)
_FILTERS = normal(6, 4, 3, 3)
_STEPS = normal(6, 3, 8)
_FOUR_BIT = (_bytes(100, 18, 16), uniform(100, 18, low=0.01, high=0.02), _bytes(100, 9))

_FAMILIES = [
    *(Case(name, _IMAGE) for name in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "HardSwish", "Softplus", "Exp", "Sin")),
    *(Case(name, _IMAGE, uniform(4, 1, 19), fed=2) for name in ("Add", "Mul", "Div", "PRelu")),
    Case("Pow", uniform(5, 7), uniform(7), fed=2),
    Case("Where", integers(9, 1, high=2, dtype=np.bool_), _TOKENS, _TOKENS, fed=3, gradient=False),
    *(_discrete(name, integers(40, low=-99), integers(40, low=1, high=9), note="int64") for name in ("Div", "Mod")),
    _discrete("Add", integers(40, dtype=np.uint32), integers(40, dtype=np.uint32), note="uint32"),
    _discrete("Cast", normal(40, size=50), to=6),
    *(Case(name, _IMAGE, [1, 3]) for name in ("ReduceSum", "ReduceMean", "ReduceL2", "ReduceLogSumExp", "ReduceMax")),
    _discrete("ArgMax", _IMAGE, axis=2),
    Case("TopK", _TOKENS, [5], outputs=2, half=False),
    Case("CumSum", _TOKENS, np.int64(1), exclusive=1, reverse=1),
    Case("Softmax", _TOKENS),
    Case("LogSoftmax", _TOKENS, axis=1),
    Case("Transpose", _IMAGE, perm=[0, 3, 1, 2]),
    Case("Slice", _IMAGE, [-2, 1], [0, 99], [2, 3], [-3, 2]),
    Case("Concat", _IMAGE, _IMAGE, fed=2, axis=1),
    Case("Gather", _TOKENS, integers(3, 2, low=-9, high=9), fed=2, axis=1),
    Case("GatherND", _TOKENS, integers(5, 2, high=2), fed=2),
    Case("ScatterElements", _TOKENS, integers(2, 4, 32, high=9), normal(2, 4, 32), fed=3, axis=1, reduction="add"),
    Case("ScatterND", _TOKENS, [[0, -1], [1, 3]], normal(2, 32), fed=3),
    _discrete("NonZero", integers(6, 7, high=2)),
    _discrete("Unique", integers(40, high=9), outputs=4),
    Case("Trilu", _TOKENS),
    Case("MatMul", _TOKENS, normal(2, 32, 5), fed=2),
    Case("Gemm", normal(9, 32), normal(5, 32), normal(5), transB=1),
    Case("Einsum", _TOKENS, _TOKENS, fed=2, equation="bik,bjk->bij"),
    Case("Det", normal(3, 4, 4), half=False),
    Case("Conv", _IMAGE, _FILTERS, normal(6), auto_pad="SAME_UPPER", strides=[2, 2]),
    Case("Conv", normal(1, 2, 5, 6, 7), normal(3, 2, 2, 3, 3), note="3-D"),
    Case("ConvTranspose", _IMAGE, normal(4, 3, 3, 3), strides=[2, 2], pads=[1, 0, 0, 1]),
    Case("MaxPool", _IMAGE, outputs=2, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, half=False),
    Case("AveragePool", _IMAGE, kernel_shape=[3, 3], pads=[1, 0, 1, 2]),
    Case("GlobalAveragePool", normal(2, 3, 4, 5, 6)),
    Case("LayerNormalization", _TOKENS, uniform(32), normal(32)),
    Case("RMSNormalization", _TOKENS, uniform(32)),
    Case("GroupNormalization", _IMAGE, uniform(4), normal(4), num_groups=2),
    Case("InstanceNormalization", _IMAGE, uniform(4), normal(4)),
    Case("Attention", _HEADS, _HEADS, _HEADS, fed=3, is_causal=1, note="causal"),
    Case("GridSample", _IMAGE, uniform(2, 5, 6, 2, low=-1.2, high=1.2), fed=2, half=False),
    Case("Resize", _IMAGE, None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
    Case("DFT", normal(2, 30, 1), half=False),
    Case("LSTM", _STEPS, normal(1, 32, 8, size=0.3), normal(1, 32, 8, size=0.3), outputs=3, hidden_size=8),
    _discrete("MatMulInteger", _bytes(5, 700), _bytes(700, 6), np.uint8(3)),
    _discrete("ConvInteger", _bytes(1, 4, 9, 9), _bytes(6, 4, 3, 3), np.uint8(3)),
]

_KERNELS = [
    _discrete("QuantizeLinear", _IMAGE, uniform(4, low=0.01, high=0.02), _bytes(4)),
    _discrete("DynamicQuantizeLinear", normal(40, 576), outputs=3),
    Case("DequantizeLinear", _bytes(70, 96), uniform(70, 3), _bytes(70, 3), block_size=32, gradient=False),
    _microsoft("MatMulNBits", normal(1, 576), *_FOUR_BIT, K=576, N=100, block_size=32, note="one row"),
    _microsoft("MatMulNBits", normal(40, 576), *_FOUR_BIT, K=576, N=100, block_size=32, note="many rows"),
    _microsoft(
        "GatherBlockQuantized", _bytes(99, 32), integers(7, high=99), uniform(99, 2), block_size=32, gradient=False
    ),
    _discrete("NonMaxSuppression", uniform(2, 300, 4, high=99), uniform(2, 3, 300), [50], [0.4], [0.6], fed=2),
    Case("RoiAlign", _IMAGE, uniform(9, 4, high=16), integers(9, high=2), fed=3, output_width=3, half=False),
    Case("DeformConv", _IMAGE, _FILTERS, normal(2, 18, 15, 17), fed=3, half=False),
    Case("Resize", _IMAGE, None, None, [2, 4, 7, 40], mode="cubic", antialias=1, note="cubic with antialias"),
    Case("GRU", _STEPS, normal(1, 24, 8, size=0.3), normal(1, 24, 8, size=0.3), outputs=2, hidden_size=8),
    Case("LSTM", _STEPS, normal(1, 32, 8, size=0.3), normal(1, 32, 8, size=0.3), hidden_size=8, clip=2.0, note="clip"),
]

# What torch's own operators have got wrong on some Macs. The numbers are issues at github.com/pytorch/pytorch.
_FAULTS = [
    Case("Pad", normal(1, 1, 2, 256, 256), [0, 0, 1, 0, 0, 0, 0, 1, 0, 0], note="rank 5, large planes"),  # 194922
    Case("Pad", normal(1, 1, 3, 256, 256), [0, 0, 1, 1, 1] * 2, mode="reflect", note="rank 5, reflect"),  # 195147
    Case("MatMul", normal(2, 3, 33000), normal(2, 33000, 3), fed=2, note="sums of 33,000 terms"),  # 195163
    Case("MatMul", normal(70000, 1, 4), normal(4, 3), note="batch of 70,000"),  # 189495
    Case("MatMul", normal(3, 0), normal(0, 4), fed=2, gradient=False, note="empty"),  # 188808
    Case("Conv", normal(1, 1, 70000), normal(2, 1, 3), note="length 70,000"),  # 134416
    Case("Conv", normal(1, 2, 600), normal(3, 2, 300), note="kernel of 300"),  # 188335
    Case("Conv", normal(32, 4, 40, 40), normal(4, 1, 31, 31), group=4, pads=[15] * 4, note="large depthwise"),  # 188359
    Case("Conv", channels_last(2, 4, 9, 9), _FILTERS, note="channels last"),  # 180984
    Case("AveragePool", channels_last(2, 4, 9, 9), kernel_shape=[2, 2], note="channels last"),  # 175190
    Case("AveragePool", uniform(1, 1, 20000, high=1e4), kernel_shape=[4], note="long rows"),  # 179608
    Case("BatchNormalization", channels_last(2, 4, 9, 9), *[uniform(4)] * 4, note="channels last"),  # 175189
    Case("Attention", *[channels_last(2, 4, 9, 64)] * 3, fed=3, note="permuted"),  # 181133
    Case("Attention", normal(1, 2, 1, 64), *[normal(1, 2, 5000, 64)] * 2, fed=3, note="long keys"),  # 174861
    Case("Attention", *[normal(1, 2, 40, 48)] * 3, fed=3, is_causal=1, note="causal, odd head size"),  # 195910
    Case("Attention", _HEADS, _HEADS, _HEADS, np.tri(9, k=-1, dtype=np.bool_), fed=4, note="a row that sees no key"),
    Case("Attention", normal(1, 1, 2, 64), *[normal(1, 1, 33000, 64)] * 2, fed=3, note="33,000 keys"),  # 195163
    Case("Softmax", normal(2, 3, 2, 3, 2, 3), axis=0, note="rank 6"),  # 187105
    Case("Softmax", normal(0, 3), gradient=False, note="empty"),  # 188808
    _discrete("Abs", integers(40, low=-(2**30), high=-(2**24), dtype=np.int32), note="large integers"),  # 190052
    Case("Resize", _IMAGE, None, [1.0, 1.0, 0.5, 1.5], mode="nearest", note="nearest at ties"),  # 134430
    Case("ReduceProd", uniform(2, 3, 2, 3, 2, 3), [0], note="rank 6"),  # 187105
]

SWEEP = (*_FAMILIES, *_KERNELS, *_FAULTS)
