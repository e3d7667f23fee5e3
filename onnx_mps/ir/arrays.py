"""NumPy arrays, as onnx uses them, to and from the torch tensors that hold them (see `dtypes`)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS, FLOAT8_VIEWS, SUB_BYTE_BITS, TORCH_TYPES


def onnx_type_of(array: np.ndarray) -> int:
    if array.dtype.kind in "OSU":
        return TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)


def to_tensor(array: np.ndarray) -> Tensor:
    """A tensor with a copy of the array's elements, which shares neither its memory nor its strides."""
    onnx_type = onnx_type_of(array)
    if onnx_type in CODED_FLOATS:
        array = array.view(np.uint8)
    elif onnx_type in SUB_BYTE_BITS:
        array = array.astype(np.int8 if TORCH_TYPES[onnx_type].is_signed else np.uint8)
    elif onnx_type == TensorProto.BFLOAT16:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def to_array(tensor: Tensor, onnx_type: int | None = None) -> np.ndarray:
    """The tensor as an array of its ONNX type.

    `onnx_type` tells what the bytes of a narrow type mean; other tensors keep their own dtype.
    """
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16))
    if onnx_type in CODED_FLOATS:
        codes = tensor.view(torch.uint8) if tensor.dtype in FLOAT8_VIEWS.values() else tensor
        return codes.numpy().view(helper.tensor_dtype_to_np_dtype(onnx_type))
    array = tensor.numpy(force=True)
    return array.astype(helper.tensor_dtype_to_np_dtype(onnx_type)) if onnx_type in SUB_BYTE_BITS else array


def to_numpy(value: Any, onnx_type: int | None = None) -> Any:
    """Any ONNX value in NumPy's form. Sequences stay lists; strings, maps and empty optionals pass as they are."""
    if isinstance(value, list):
        return [to_numpy(item, onnx_type) for item in value]
    if not isinstance(value, Tensor):
        return value
    # A trainable module computes a float16 file in float32.
    is_widened = onnx_type == TensorProto.FLOAT16 and value.dtype == torch.float32
    return to_array(value.half() if is_widened else value, onnx_type)


def from_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [from_numpy(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return array.astype(object) if array.dtype.kind in "OSU" else to_tensor(array)
    return value
