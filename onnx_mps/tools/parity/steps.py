"""One node's result beside the reference's, and how close it has to be."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from onnx_mps.analysis.kinds import ROUNDING
from onnx_mps.tools.parity import tolerances
from onnx_mps.tools.parity.comparison import Difference, Measure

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
        dtype, text = tolerances.coarsest(dtypes), " ".join(ops)
        limit = tolerances.BY_DTYPE[dtype]
        is_half, is_fused, jumps = limit > tolerances.FLOAT32, len(ops) > 1, not _JUMPS.isdisjoint(ops)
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
            limit, flips = tolerances.QUANTIZED, 1.0
        else:
            floor = min(_LAST_BITS * torch.finfo(dtype).eps, _ONE_CODE)
            measure = Measure(lenient=True, floor=floor, channels=channels)
            flips = 0.0 if not (jumps and rounds_other_floats) else 1.0 if is_half else _RARE
        return cls(measure, tolerance or limit, flips, jumps, bool(tolerances.NOISY_AT_ZERO.search(text)))

    def accepts(self, difference: Difference) -> bool:
        return (
            difference.within(self.tolerance)
            or (difference.is_one_step and difference.flipped <= self.flips)
            or (self.noisy_at_zero and difference.largest <= tolerances.NOISE)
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
