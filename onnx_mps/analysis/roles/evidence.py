"""Corrects a tensor's conventional role where its use and its values speak against it."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.kinds import FLOATS, HALVES
from onnx_mps.analysis.roles import convention, uses, values
from onnx_mps.analysis.roles.uses import ARITHMETIC, PRODUCTS, Read
from onnx_mps.ir import Data, Node, Role, Value
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.names import is_folded_result

_MEAN = re.compile(r"(?i)(?<![a-z])(means?|avg)$")
_DEVIATION = re.compile(r"(?i)(?<!log_)(?<![a-z])(stds?|stddev|var|variance)$")
_INVERSE_DEVIATION = re.compile(r"(?i)(?<![a-z])(i|r|inv_?|inverse_)(stds?|stddev|var|sigma)$|std_inv$")
_NEVER_FRESH = re.compile(r"(?i)(?<![a-z])(mask|eps|epsilon|buffer|window|grid|inv_freq)$")
_PREPROCESSING = {"Cast", "Transpose", "Identity", "Flatten", "Reshape", "Resize", "Slice", "Gather", *ARITHMETIC}
_SMALLEST_TRANSFORM, _LARGEST_POSITION_TABLE = 256, 1 << 22


class Evidence:
    """What the graph shows about one stored tensor. The tensors that are read before it must have their roles."""

    def __init__(self, value: Value, data: Data, reads: list[Read]) -> None:
        self.value, self.data = value, data
        self.reads = [read for read in reads if read.has_gradient]
        self.word = convention.last_word(data)
        # PyTorch's exporters give a name to nothing but parameters and buffers.
        self.is_attribute = data.provenance is Provenance.MODULE_STATE and bool(self.word)

    @cached_property
    def array(self) -> np.ndarray:
        return self.data.array.astype(np.float32)

    def corrected(self, role: Role) -> Role:
        """The tensor's final role, given the one that it has by convention."""
        data = self.data
        if data.onnx_type == TensorProto.INT64 and self.word == "relative_position_index":
            return Role.FROZEN if any(read.node.kind == "Gather" for read in self.reads) else role
        if role is Role.FROZEN or data.onnx_type not in FLOATS or not self.reads:
            return role
        if any(read.is_quantized for read in self.reads):
            return Role.FROZEN if data.size > 1 else role
        if data.provenance is Provenance.NO_PARAMETER:
            return role
        if data.provenance is Provenance.PARAMETER:
            return Role.LEARNED
        if role is Role.CONSTANT and (not self._may_be_learned() or self._is_fixed()):
            return role
        # A buffer and not a constant, so that it stays in the state_dict.
        is_buffer = (role is Role.LEARNED and self._is_posing_as_weight()) or self._describes_data()
        return Role.FROZEN if is_buffer else Role.LEARNED

    def _describes_data(self) -> bool:
        """Whether the tensor holds prior boxes, or statistics by which the input is scaled and shifted."""
        if convention.is_named_as_weight(self.data) or any(read.is_weight for read in self.reads):
            return False
        is_statistic = all(self._is_inverse_deviation(read) or self._is_negated_mean(read) for read in self.reads)
        return is_statistic or values.is_grid(self.array)

    def _is_posing_as_weight(self) -> bool:
        """Whether the tensor stands where a weight would, and yet is fixed in the original."""
        if self._is_logits_offset():
            return True
        if self.reads[0].node.kind == "Gather" and self.word != "weight" and len(self.data.shape) == 2:
            return self.data.size <= _LARGEST_POSITION_TABLE and values.is_transform(self.array)
        if convention.is_named_as_weight(self.data) and not self.word.endswith("kernel"):
            return False
        read = next((read for read in self.reads if read.is_weight), None)
        if read is None:
            return self._is_fixed() and (bool(self.word) or not convention.is_position_embedding(self.data, self.reads))
        if read.node.op not in PRODUCTS or read.position > 1:
            return False
        if not convention.is_dense_weight(self.data, read):
            return values.is_formula(self.array)
        # Only the first matrices are looked at, so that loading does not read every weight twice.
        is_early = self.data.size >= _SMALLEST_TRANSFORM and all(map(uses.precedes_layers, read.others))
        return is_early and values.is_transform(self.array)

    def _is_logits_offset(self) -> bool:
        """Whether the tensor is BART's `final_logits_bias`, a buffer that is added outside the output layer."""
        if self.word == "final_logits_bias":
            return True
        node, others = self.reads[0].node, self.reads[0].others
        if not self.data.name.startswith("onnx::Add") or node.kind != "Add" or self.data.shape != (1, self.data.size):
            return False
        layer = others[0].producer
        return bool(layer and layer.kind == "MatMul" and layer.scope != node.scope and not self.array.any())

    def _may_be_learned(self) -> bool:
        """Whether a tensor that convention takes for a constant has the use and the values of a weight."""
        data = self.data
        if self.is_attribute:
            return True
        if data.provenance is Provenance.LITERAL and not is_folded_result(data.name):
            return False
        if data.size == 1 and any(self._is_lone_bias(read) for read in self.reads):
            return bool(data.shape) or not values.is_typed(self.array)
        ends = [read for read in uses.final_reads(self.value) if read.is_weight or read.node.kind in ARITHMETIC]
        if not ends or values.is_typed(self.array) or values.is_progression(self.array):
            return False
        if data.size > 4:
            return not values.is_uniform(self.array) and not values.is_repetitive(self.array)
        # A few odd numbers may also be a constant worked out in the model's code, or one rounded to half precision.
        if data.onnx_type in HALVES or not (self.word or data.name.startswith("onnx::")):
            return False
        # Before the first layer, they scale the input or its positions.
        return not all(uses.precedes_layers(value) for read in ends for value in read.others)

    def _is_lone_bias(self, read: Read) -> bool:
        """Whether the tensor is added to a product that has one output feature."""
        layer = read.others[0].producer if read.node.kind == "Add" else None
        weight = layer.input(1) if layer and layer.kind in ("MatMul", "Gemm", "Conv") else None
        if layer is None or weight is None or not weight.is_learned or not weight.shape:
            return False
        is_rows = layer.kind == "Conv" or layer.attributes.get("transB")
        return len(weight.shape) == 1 or weight.shape[0 if is_rows else -1] == 1

    def _is_fixed(self) -> bool:
        """Whether the values come from a formula, or are statistics of the data."""
        array, reads = self.array, self.reads
        if values.is_formula(array) or all(self._standardises(read) for read in reads):
            return True
        if all(convention.normalises_image(self.data, read) for read in reads) or self.word.startswith("running_"):
            return True
        if values.is_progression(array) and (uses.enters_sine(reads) or all(map(_reads_by_position, reads))):
            return True
        if not convention.is_named_as_buffer(self.data):
            return False
        # The name settles what the values leave open.
        if values.is_uniform(array):
            return bool(_NEVER_FRESH.search(self.word))
        return values.is_progression(array) or values.is_repetitive(array) or values.is_typed(array)

    def _standardises(self, read: Read) -> bool:
        """Whether the tensor is a mean or a deviation of the data, on the way in or on the way out."""
        kind, is_second = read.node.kind, read.position == 1
        if _DEVIATION.search(self.word) and (self.array > 0).all():
            return (kind == "Div" and is_second) or kind == "Sqrt" or _is_beside(read, _MEAN)
        if _MEAN.search(self.word):
            return (kind == "Sub" and is_second) or _is_beside(read, _DEVIATION) or _meets_input(read)
        if kind not in ARITHMETIC or not _meets_input(read) or self.data.size == 1 or not self.array.any():
            return False
        if kind == "Add":
            return abs(float(self.array.mean())) > 10  # a mean of pixels, negated
        return is_second and (kind == "Sub" or (kind == "Div" and bool((self.array > 0).all())))

    def _is_inverse_deviation(self, read: Read) -> bool:
        """Whether the tensor is the `s` of `(x - mean) * s` or `x * s - mean`, before any layer."""
        if read.node.kind != "Mul" or not _is_spread(self.data) or not all(map(uses.precedes_layers, read.others)):
            return False
        before, after = read.others[0].producer, read.node.output.only_user
        is_centred = before and before.kind in ("Add", "Sub") and _stored_vector(before)
        is_centred_next = after and after.kind == "Sub" and _stored_vector(after)
        return bool(_INVERSE_DEVIATION.search(self.word) or is_centred or (is_centred_next and _meets_input(read)))

    def _is_negated_mean(self, read: Read) -> bool:
        """Whether the tensor is the negated mean `m` of `(x + m) * s` or `x * s + m`, before any layer."""
        if read.node.kind != "Add" or values.is_uniform(self.array) or not _meets_input(read):
            return False
        scalings = [node for node in (read.others[0].producer, read.node.output.only_user) if node]
        scales = [_stored_vector(node) for node in scalings if node.kind in ("Mul", "Div")]
        return any(scale and _is_spread(scale) and not convention.is_named_as_weight(scale) for scale in scales)


def _stored_vector(node: Node) -> Data | None:
    """The node's stored operand of several elements, also where it is reshaped on its way."""
    sources = (value.behind(("Reshape", "Unsqueeze", "Cast")).data for value in node.present_inputs)
    return next((data for data in sources if data and data.size > 1), None)


def _is_spread(data: Data) -> bool:
    """Whether the values could be deviations or their inverses: all positive, and not all equal."""
    return bool((data.array > 0).all()) and not values.is_uniform(data.array)


def _meets_input(read: Read) -> bool:
    return any(uses.input_behind(value, _PREPROCESSING, 4) and uses.precedes_layers(value) for value in read.others)


def _reads_by_position(read: Read) -> bool:
    """Whether the tensor meets only positions, as a schedule meets timesteps and ALiBi's slopes meet distances."""
    return read.node.kind.startswith("Gather") or all(
        uses.precedes_layers(value) and not uses.is_stored(value) for value in read.others or [read.node.output]
    )


def _is_beside(read: Read, partner: re.Pattern[str]) -> bool:
    """Whether the arithmetic just before or after reads a tensor of such a name, as in `y * std + mean`."""
    neighbours = [*(value.producer for value in read.others), read.node.output.only_user]
    stored = [value.data for node in neighbours if node and node.kind in ARITHMETIC for value in node.present_inputs]
    names = [convention.last_word(data) for data in stored if data]
    return read.node.kind in ARITHMETIC and any(map(partner.search, names))
