"""Operators with no tensor meaning (strings, image decoding). They run on the host, most by `onnx.reference`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.ops.helpers.shapes import always, like
from onnx_mps.ops.registry import op


@lru_cache(maxsize=16)
def evaluator(node: bytes, version: int) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    proto = NodeProto.FromString(node)
    return ReferenceEvaluator(proto, opsets={"": version, proto.domain: version})


@op("Reference", domain="onnx_mps", outputs=None)
def reference(
    *inputs: Any, node: bytes, version: int, output_types: Sequence[int | None], input_types: Sequence[int | None]
) -> list[Any]:
    feeds = {f"x{index}": to_numpy(*pair) for index, pair in enumerate(zip(inputs, input_types))}
    results = evaluator(node, version).run(None, feeds)
    return [from_numpy(_as_declared(*pair)) for pair in zip(results, output_types)]


def _as_declared(result: Any, onnx_type: int | None) -> Any:
    if onnx_type in (None, TensorProto.STRING) or not isinstance(result, np.ndarray):
        return result
    return result.astype(helper.tensor_dtype_to_np_dtype(onnx_type))


@op("NumbersAsText", domain="onnx_mps", types=always(TensorProto.STRING), ranks=like(0), axes="broadcast")
def numbers_as_text(x: Tensor, *, input_types: Sequence[int | None]) -> np.ndarray:
    """Cast to string, spelt as onnxruntime spells it, since the text usually goes on to be looked up."""
    array = to_numpy(x, input_types[0])

    def spelt(number: Any) -> str:
        if "float" not in array.dtype.name:
            return str(int(number))
        return f"{float(number):.8g}".replace("inf", "INF").replace("nan", "NaN")

    return np.array([spelt(number) for number in array.flat], object).reshape(array.shape)
