"""Reads a file's stored tensors, in all the ways that they can be stored."""

from __future__ import annotations

import math
from functools import partial
from typing import BinaryIO

import numpy as np
import torch
from onnx import AttributeProto, ModelProto, SparseTensorProto, TensorProto, helper, numpy_helper
from torch import Tensor

from onnx_mps.errors import ModelFileError
from onnx_mps.importer.files import DAMAGED, ByteRange, ModelFile
from onnx_mps.importer.protos import all_nodes, stored_tensors
from onnx_mps.importer.wire import BIG
from onnx_mps.ir import Data
from onnx_mps.ir.arrays import to_tensor
from onnx_mps.ir.dtypes import SUB_BYTE_BITS, TORCH_TYPES, type_name

MOST_SPARSE_ELEMENTS = 1 << 28
_CHUNK = 1 << 18  # bytes transposed at a time


def byte_count(tensor: TensorProto) -> int:
    bits = SUB_BYTE_BITS.get(tensor.data_type) or 8 * TORCH_TYPES[tensor.data_type].itemsize
    return (math.prod(tensor.dims) * bits + 7) // 8


def tensor_bytes(tensor: TensorProto, file: ModelFile) -> Tensor:
    """The bytes of a tensor, as `raw_data` would hold them."""
    if tensor.data_location == TensorProto.EXTERNAL:
        return _read(_region(tensor, file), torch.uint8, (byte_count(tensor),))
    raw = tensor.raw_data or numpy_helper.from_array(_decode(tensor)).raw_data
    return to_tensor(np.frombuffer(raw, np.uint8))


def embed_data(file: ModelFile) -> ModelProto:
    """Read every tensor into the file's proto, which then needs neither the file nor its folder."""
    for tensor in stored_tensors(file.proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = tensor_bytes(tensor, file).numpy().tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return file.proto


def tensor_data(tensor: TensorProto, file: ModelFile) -> Data:
    onnx_type, shape = tensor.data_type, tuple(tensor.dims)
    if (onnx_type not in TORCH_TYPES and onnx_type != TensorProto.STRING) or any(n < 0 for n in shape):
        raise ModelFileError(f"Tensor {tensor.name!r} has an unknown element type or a negative size. {DAMAGED}")
    if tensor.data_location != TensorProto.EXTERNAL or onnx_type == TensorProto.STRING:
        data = Data.of(_decode(tensor))
    elif onnx_type in SUB_BYTE_BITS or byte_count(tensor) < BIG:
        _region(tensor, file)
        data = Data(onnx_type, shape, lambda: to_tensor(_decode(_embedded(tensor, file))))
    else:
        region, dtype = _region(tensor, file), TORCH_TYPES[onnx_type]
        transposed = partial(_read_transposed, region, dtype, shape)
        data = Data(onnx_type, shape, partial(_read, region, dtype, shape), read_transposed=transposed)
    if SUB_BYTE_BITS.get(onnx_type) in (2, 4):
        data.read_packed = partial(tensor_bytes, tensor, file)
    return data


def narrowed(data: Data) -> Data:
    """The data of a float64 tensor as float32."""
    small = Data.of(data.array.astype(np.float32)) if data.known_array is not None else None
    return small or data.derived(lambda: data.read().float(), onnx_type=TensorProto.FLOAT)


def _embedded(tensor: TensorProto, file: ModelFile) -> TensorProto:
    raw = tensor_bytes(tensor, file).numpy().tobytes()
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=raw)


def _decode(tensor: TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise _wrong_size(tensor) from error


def _region(tensor: TensorProto, file: ModelFile) -> ByteRange:
    region = file.locate(tensor, byte_count(tensor))
    if region.length != byte_count(tensor):
        raise _wrong_size(tensor)
    return region


def _wrong_size(tensor: TensorProto) -> ModelFileError:
    declared = f"{type_name(tensor.data_type)} {list(tensor.dims)}"
    return ModelFileError(
        f"The data of tensor {tensor.name!r} does not have the size of its type, {declared}. {DAMAGED}"
    )


def _fill(stream: BinaryIO, tensor: Tensor) -> Tensor:
    target = tensor.reshape(-1).view(torch.uint8).numpy()
    if stream.readinto(target) != target.size:  # type: ignore[attr-defined]
        raise ModelFileError("The model's file became shorter while it was being read. Load it again.")
    return tensor


def _read(region: ByteRange, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with region.open() as stream:
        stream.seek(region.offset)
        return _fill(stream, torch.empty(shape, dtype=dtype, device="cpu"))


def _read_transposed(region: ByteRange, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Read a matrix transposed, in strips, so that it is never in memory twice."""
    rows, columns = shape
    result = torch.empty(columns, rows, dtype=dtype, device="cpu")
    # From NumPy: the holes that torch's aligned allocations leave between the weights are not reused.
    height = min(rows, max(16, _CHUNK // (columns * dtype.itemsize)))
    strip = torch.from_numpy(np.empty((height, columns * dtype.itemsize), np.uint8)).view(dtype)
    with region.open() as stream:
        stream.seek(region.offset)
        for target in result.split(len(strip), dim=1):
            target.copy_(_fill(stream, strip[: target.shape[1]]).T)
    return result


def store_densely(file: ModelFile) -> None:
    """Give every possible weight a TensorProto of its own, so that it can be written back."""
    budget = MOST_SPARSE_ELEMENTS

    def dense(sparse: SparseTensorProto) -> TensorProto:
        nonlocal budget
        name, size = sparse.values.name, math.prod(sparse.dims)
        budget -= abs(size)
        if budget < 0:
            raise ModelFileError(
                f"The sparse tensor {name!r} is too large to hold densely: it has {size:,} elements, and the limit "
                f"for a model is {MOST_SPARSE_ELEMENTS:,}."
            )
        values, indices = (tensor_data(part, file).array for part in (sparse.values, sparse.indices))
        try:
            array = np.zeros(tuple(sparse.dims), values.dtype)
            array.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape), values)
        except (IndexError, ValueError) as error:
            raise ModelFileError(
                f"The sparse tensor {name!r} has indices outside its shape. Export it again."
            ) from error
        return numpy_helper.from_array(array, name)

    graphs = [file.proto.graph]
    for node in all_nodes(file.proto):
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                graphs.append(attribute.g)
            elif node.op_type != "Constant" or attribute.ref_attr_name:
                continue
            elif attribute.name == "sparse_value":
                attribute.CopyFrom(helper.make_attribute("value", dense(attribute.sparse_tensor)))
            elif attribute.name == "value_floats":
                attribute.CopyFrom(
                    helper.make_attribute("value", numpy_helper.from_array(np.array(attribute.floats, np.float32)))
                )
    for graph in graphs:
        graph.initializer.extend(dense(sparse) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")
