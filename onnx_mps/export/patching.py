"""Puts a module's weights into the skeleton of its file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from onnx import ModelProto, numpy_helper
from torch import Tensor

from onnx_mps.export.draft import Draft, Payload
from onnx_mps.export.heads import HeadEditor, takes_bias
from onnx_mps.export.refusal import refusal, refuse_any
from onnx_mps.export.shapes import declare_new_shapes
from onnx_mps.export.snapshot import Snapshot
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.ir import Binding
from onnx_mps.ir.arrays import to_array
from onnx_mps.ir.dtypes import SUB_BYTE_BITS, TORCH_TYPES, type_name


def patch(snapshot: Snapshot) -> Draft:
    source = snapshot.source
    model = ModelProto.FromString(source.skeleton)
    tensors = stored_tensors(model)  # held, so that their ids stay theirs
    weights = _removed_biases(snapshot) | snapshot.weights
    refuse_any(_unusable(weights, snapshot))
    editor = HeadEditor(model, snapshot)
    payloads: dict[int, Payload] = {id(tensors[site]): kept.view for site, kept in source.kept.items()}

    readers: dict[int, list[tuple[str, Binding]]] = defaultdict(list)
    for path, binding in source.bindings:
        readers[binding.site].append((path, binding))
    for site, ((path, binding), *others) in readers.items():
        tensor, weight = tensors[site], weights[path]
        for other, _ in others:
            if not _is_equal(weight, weights[other]):
                raise refusal(f"{path!r} and {other!r} are one tensor in the file, but now differ")
        if weight.shape != source.shapes[path]:
            binding = editor.resize(tensor, path, binding, tuple(weight.shape))
        payloads[id(tensor)] = partial(_encode, path, weight, binding, tensor.data_type)

    for path, layer in source.layers.items():
        bias = f"{path}.bias"
        if bias in weights and bias not in source.shapes and takes_bias(layer):
            onnx_type = next(
                tensors[binding.site].data_type for name, binding in source.bindings if name == f"{path}.weight"
            )
            for tensor in editor.add_bias(path, onnx_type, len(weights[bias])):
                tensor.raw_data = _encode(bias, weights[bias], Binding(0, tuple(tensor.dims)), onnx_type).tobytes()
        if layer.training and path in snapshot.modules and not snapshot.modules[path].training:
            editor.stop_training(path)
    if editor.resized:
        declare_new_shapes(model, editor.resized, ModelProto.FromString(source.skeleton))
    # New tensors have shifted the sites.
    return Draft(model, {site: payloads[id(t)] for site, t in enumerate(stored_tensors(model)) if id(t) in payloads})


def _removed_biases(snapshot: Snapshot) -> dict[str, Tensor]:
    """A layer without a bias computes what one with a bias of zero does."""
    zeros = {}
    for path, loaded in snapshot.source.layers.items():
        layer, weight = snapshot.modules.get(path), snapshot.weights.get(f"{path}.weight")
        if weight is not None and f"{path}.bias" in snapshot.source.shapes and f"{path}.bias" not in snapshot.weights:
            if loaded.kind.startswith("ConvTranspose"):
                zeros[f"{path}.bias"] = torch.zeros(weight.shape[1] * getattr(layer, "groups", 1))
            else:
                zeros[f"{path}.bias"] = torch.zeros(weight.shape[:1] if takes_bias(loaded) else weight.shape)
    return zeros


def _unusable(weights: dict[str, Tensor], snapshot: Snapshot) -> Iterator[str]:
    for path in snapshot.source.shapes:
        if path not in weights:
            yield f"the weight {path!r} was removed"
        elif torch.nn.parameter.is_lazy(weights[path]) or weights[path].is_meta:
            yield f"the weight {path!r} has no values"
        elif weights[path].layout != torch.strided or weights[path].is_quantized:
            yield f"the weight {path!r} is sparse or quantised, unlike the file's"


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if a.device == b.device and a.data_ptr() == b.data_ptr() and a.stride() == b.stride():
        return True
    dtype = torch.promote_types(a.dtype, b.dtype)
    return torch.equal(a.cpu().to(dtype), b.cpu().to(dtype))


def _encode(path: str, weight: Tensor, binding: Binding, onnx_type: int) -> np.ndarray:
    packed = SUB_BYTE_BITS.get(onnx_type) in (2, 4)
    part = weight.detach() if binding.rows is None else weight.detach()[binding.rows[0] : binding.rows[1]]
    part = _converted(path, part.cpu(), torch.uint8 if packed else TORCH_TYPES[onnx_type], onnx_type)
    if onnx_type in SUB_BYTE_BITS and not packed:
        return np.frombuffer(numpy_helper.from_array(to_array(part, onnx_type)).raw_data, np.uint8)
    if binding.transposed:
        part = part.reshape(binding.shape[::-1]).T
    return to_array(part).ravel().view(np.uint8)


def _converted(path: str, weight: Tensor, dtype: torch.dtype, onnx_type: int) -> Tensor:
    if weight.dtype == dtype:
        return weight
    if not (weight.is_floating_point() and dtype.is_floating_point):
        raise refusal(f"the weight {path!r} is {weight.dtype}, but the file has {type_name(onnx_type)}")
    result = weight.to(dtype)
    if torch.finfo(dtype).max < torch.finfo(weight.dtype).max and (result.isinf() & weight.isfinite()).any():
        raise refusal(f"the weight {path!r} has values that overflow the file's {type_name(onnx_type)}")
    return result
