"""The role that a tensor has by convention: from what its exporter recorded, what it is called and where it is read.

`evidence` then corrects this first answer.
"""

from __future__ import annotations

import math
import re

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.analysis.roles.uses import (
    ARITHMETIC,
    PRODUCTS,
    REARRANGING,
    Read,
    enters_sine,
    input_behind,
    producer_behind,
)
from onnx_mps.analysis.roles.values import HUGE, is_uniform
from onnx_mps.ir import Data, Role, produced_by
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.dtypes import SUB_BYTE_BITS
from onnx_mps.ir.names import dotted_path, is_generated
from onnx_mps.ir.sizes import SMALL

_BYTES = (TensorProto.INT8, TensorProto.UINT8, *SUB_BYTE_BITS)
_WEIGHT_WORD = re.compile(
    r"(?i)(?<![a-z])(weights?|bias(es)?|gamma|beta|kernel|token|embed(dings?)?|[wb]_\d+)(_\w{1,8})?$"
)
_BUFFER_WORD = re.compile(
    r"(?i)(?<![a-z])(mask|masked|inv_freq|freqs?|cos|sin|rope|rotary|basis|window|mean|std|var|variance|eps|epsilon"
    r"|anchors?|grid|pe|buffer|filterbank|mel_filters)(?![a-z])"
)
_LEFT_TO_EVIDENCE = ("MatMulBnb4", "QEmbedLayerNormalization")
_LARGEST_TABLE = 1 << 22  # a bigger tensor is not read just to look at its values


def conventional_role(data: Data, reads: list[Read]) -> Role:
    """The first answer for a stored tensor, which mostly needs no look at its values."""
    reads = [read for read in reads if not read.is_setting]
    if not reads or data.onnx_type == TensorProto.INT64:
        return Role.CONSTANT
    quantized = any(read.is_quantized and read.node.op not in _LEFT_TO_EVIDENCE for read in reads)
    if (quantized and data.size > 1) or (data.onnx_type in _BYTES and data.size > SMALL):
        return Role.FROZEN
    if quantized or data.onnx_type not in FLOATS:
        return Role.CONSTANT
    if any((read.node.kind == "BatchNormalization" and read.position > 2) or _is_bins(data, read) for read in reads):
        return Role.FROZEN
    return Role.LEARNED if _is_learned(data, reads) else Role.CONSTANT


def last_word(data: Data) -> str:
    """The attribute that held the tensor, or nothing if the exporter made its name up."""
    return "" if is_generated(data.name) else dotted_path(data.name.partition(":")[0]).rpartition(".")[2]


def is_named_as_weight(data: Data) -> bool:
    return bool(_WEIGHT_WORD.search(last_word(data))) or "ReadVariableOp" in data.name


def is_named_as_buffer(data: Data) -> bool:
    return not is_named_as_weight(data) and bool(_BUFFER_WORD.search(last_word(data)))


def is_dense_weight(data: Data, read: Read) -> bool:
    return len(data.shape) > 1 and min(data.shape[:2]) > 1 and read.node.op in PRODUCTS


def _is_learned(data: Data, reads: list[Read]) -> bool:
    if data.provenance in (Provenance.PARAMETER, Provenance.NO_PARAMETER):
        return data.provenance is Provenance.PARAMETER
    if is_named_as_buffer(data):
        return False
    generated, named_as_weight = is_generated(data.name), is_named_as_weight(data)
    named = named_as_weight or (data.provenance is Provenance.MODULE_STATE and not generated)
    as_weight = [read for read in reads if read.is_weight and (read.node.op != "Gather" or len(data.shape) > 1)]
    if as_weight and data.provenance is not Provenance.LITERAL:
        if named_as_weight or is_dense_weight(data, as_weight[0]):
            return True
        return not (_is_placeholder(data, as_weight) or _is_frequencies(data, reads) or _is_table(data))
    if data.provenance is Provenance.LITERAL:
        return (
            bool(as_weight) and data.size > SMALL and len(np.unique(data.array)) > data.size / 2 and not _is_table(data)
        )
    if _is_table(data):
        return generated and is_position_embedding(data, reads)
    if not named_as_weight and all(normalises_image(data, read) for read in reads):
        return False
    return named or (not _is_frequencies(data, reads) and any(_is_affine(data, read) for read in reads))


def _is_placeholder(data: Data, reads: list[Read]) -> bool:
    """Whether the tensor is ones or zeros that only fill an input, as in GroupNorm through InstanceNormalization."""
    grouped = reads[0].node.op == "InstanceNormalization" and produced_by(reads[0].node.inputs[0], "Reshape")
    if not grouped and any(read.direct for read in reads):
        return False
    return data.size <= _LARGEST_TABLE and is_uniform(data.array)


def _is_frequencies(data: Data, reads: list[Read]) -> bool:
    return data.size == max(data.shape, default=1) and enters_sine(reads)


def _is_table(data: Data) -> bool:
    """Whether the tensor is a mask, a grid of coordinates, or sines of positions."""
    if data.size > _LARGEST_TABLE:
        return False
    array = data.array.astype(np.float32).squeeze()
    if not np.abs(array).max() < HUGE:
        return True
    if array.ndim < 2 or is_uniform(array):
        return False
    rows = array.reshape(-1, array.shape[-1])
    first_steps = [(0, math.sin(1)), (1, math.cos(1))]
    return bool((array % 0.5 == 0).all() or any(np.allclose(rows[:2, 0], steps, atol=1e-3) for steps in first_steps))


def is_position_embedding(data: Data, reads: list[Read]) -> bool:
    """Whether the tensor is the table of sines and then cosines that Whisper and Marian hold in an `nn.Embedding`."""
    if data.provenance is not Provenance.MODULE_STATE or len(data.shape) < 2 or reads[0].node.op != "Add":
        return False
    first, second = np.array_split(data.array.reshape(-1, data.shape[-1])[0], 2)
    return bool((first == 0).all() and (second == 1).all() and np.isclose(data.array, math.sin(1), atol=1e-3).any())


def _is_bins(data: Data, read: Read) -> bool:
    """Whether the kernel is the 0, 1, 2 ... with which a detector takes the mean of a distribution."""
    if read.node.op != "Conv" or data.shape[:2] != (1, data.size):
        return False
    source = producer_behind(read.node.present_inputs[0], "Transpose")
    return bool(source and source.op == "Softmax" and (data.array.ravel() == np.arange(data.size)).all())


def normalises_image(data: Data, read: Read) -> bool:
    if not 1 < data.size <= 4 or read.node.kind not in ARITHMETIC:
        return False
    sources = [input_behind(value, REARRANGING | ARITHMETIC, 3) for value in read.others]
    return any(source and source.rank == 4 for source in sources)


def _is_affine(data: Data, read: Read) -> bool:
    """Whether a tensor without a telling name is a scale, a bias or a position embedding."""
    if read.node.kind not in ARITHMETIC:
        return False
    follows_product = any(value.producer and value.producer.op in PRODUCTS for value in read.others)
    if read.node.op == "Add" and data.shape and follows_product:
        return data.size > 1 or any(value.shape and value.shape[-1] == 1 for value in read.others)
    if data.size == 1 or not (read.direct or not is_uniform(data.array)):
        return False
    # A few values that are subtracted or divided by are a normalisation.
    if data.size <= 4 and read.node.op in ("Sub", "Div"):
        return False
    return is_uniform(data.array) or bool((data.array.astype(np.float32) % 0.5).any())
