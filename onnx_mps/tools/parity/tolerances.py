"""The limits within which a difference counts as rounding, for a whole model and for one node."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from onnx import ModelProto, TensorProto

from onnx_mps.analysis.kinds import ROUNDING
from onnx_mps.importer.protos import all_nodes, origin_of, stored_tensors
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.lowering.program import ANCHORS
from onnx_mps.tools.parity.comparison import NOISE, Difference, Measure

BY_DTYPE = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
FLOAT32 = BY_DTYPE[torch.float32]
# One rounding step of a quantised activation flips, and spreads.
QUANTIZED = 5e-2
# Around zero, onnxruntime's approximations of these are only noise.
_NOISY_AT_ZERO = re.compile(
    "Sigmoid|Tanh|Softmax|Softplus|Erf|Gelu|Elu|Selu|Celu|Mish|Sin|Cos|Reduce|Pool|Normalization"
)

# Operators whose result jumps where their input crosses a boundary.
_ROUNDS_FLOATS = frozenset({"Round", "Floor", "Ceil"})
_JUMPS = _ROUNDS_FLOATS | ROUNDING | {"Cast", "Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# These divide the very floats that the reference does, so they give the same codes.
_ONLY_QUANTIZING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear", "Relu", "Clip", "Cast"})
_PRODUCT = re.compile(r"Conv|MatMul|Gemm")
# A sum's rounding follows its terms, not its result: this many last bits of the largest element are forgiven.
_LAST_BITS = 64
# From equal inputs a quantised product rounds alike but for rare ties, so it is held closer than its model is.
_QUANTIZED_PRODUCT, _RARE = 5e-3, 0.02
# One step of a quantised value, as a share of the largest, where only a few of the 256 codes are in use.
_ONE_CODE = 1 / 16


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return max((dtype for dtype in dtypes if dtype in BY_DTYPE), key=BY_DTYPE.__getitem__, default=torch.float32)


def float_type(model: ModelProto, module: torch.nn.Module) -> torch.dtype:
    """The coarsest float type in the file, or in the module after `.half()` or under autocast."""
    codes = {tensor.data_type for tensor in stored_tensors(model)}
    codes |= {port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)}
    codes |= {attribute.i for node in all_nodes(model) for attribute in node.attribute if attribute.name == "to"}
    dtypes = [TORCH_TYPES.get(code) for code in codes]
    if TensorProto.FLOAT in codes:
        anchor = module.get_buffer(ANCHORS[TensorProto.FLOAT])
        dtypes.append(anchor.dtype)
        if torch.is_autocast_enabled(anchor.device.type):
            dtypes.append(torch.get_autocast_dtype(anchor.device.type))
    return coarsest(dtypes)


def rounds_activations(model: ModelProto) -> bool:
    return any(origin_of(node).op in ROUNDING for node in all_nodes(model))


class Standard(NamedTuple):
    """What a node is held to when it is fed the reference's inputs.

    flips: the share of its whole numbers that may be one step off.
    jumps: whether it rounds or compares, so that the least change of an input can move its result by a step.
    """

    measure: Measure
    tolerance: float
    flips: float
    jumps: bool
    noisy_at_zero: bool

    @classmethod
    def of(cls, ops: Sequence[str], dtypes: Iterable[torch.dtype], tolerance: float | None) -> Standard:
        """The standard for a node that computes in these dtypes.

        ops: the file's operators that the node stands for. tolerance: the user's, if any.
        """
        dtype, text = coarsest(dtypes), " ".join(ops)
        limit = BY_DTYPE[dtype]
        is_half, is_fused, jumps = limit > FLOAT32, len(ops) > 1, not _JUMPS.isdisjoint(ops)
        # Half precision has already moved its input, and a fused node computes the float that it then rounds.
        rounds_other_floats = is_half or is_fused
        is_quantized = not ROUNDING.isdisjoint(ops)
        channels = None if is_half or not _PRODUCT.search(text) else 1 if "Conv" in text else -1
        if is_quantized and channels is not None:
            measure = Measure(lenient=True, floor=_ONE_CODE, channels=channels)
            limit, flips = _QUANTIZED_PRODUCT, _RARE
        elif is_quantized and _ONLY_QUANTIZING.issuperset(ops) and not is_half:
            measure, flips = Measure(lenient=True, floor=_ONE_CODE), _RARE
        elif is_quantized or (rounds_other_floats and not _ROUNDS_FLOATS.isdisjoint(ops)):
            measure = Measure(lenient=True, floor=_ONE_CODE, codes=is_half)
            limit, flips = QUANTIZED, 1.0
        else:
            floor = min(_LAST_BITS * torch.finfo(dtype).eps, _ONE_CODE)
            measure = Measure(lenient=True, floor=floor, channels=channels)
            flips = 0.0 if not (jumps and rounds_other_floats) else 1.0 if is_half else _RARE
        return cls(measure, tolerance or limit, flips, jumps, bool(_NOISY_AT_ZERO.search(text)))

    def accepts(self, difference: Difference) -> bool:
        return (
            difference.within(self.tolerance)
            or (difference.is_one_step and difference.flipped <= self.flips)
            or (self.noisy_at_zero and difference.largest <= NOISE)
        )


class NodeComparison(NamedTuple):
    """How one value of the file compares with the reference's, and the node or fused nodes that give it.

    own: its difference when the node is fed the reference's inputs. inherited: in a free run.
    """

    value: str
    nodes: tuple[str, ...]
    text: str
    own: Difference
    inherited: Difference
    standard: Standard

    @property
    def at_fault(self) -> bool:
        return not self.standard.accepts(self.own)
