"""Operators with no tensor meaning (strings, image decoding, ai.onnx.ml), run on the host by `onnx.reference`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from onnx_mps.ir.arrays import from_numpy, to_numpy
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


@op("ZipMap", domain="ai.onnx.ml")
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    """scikit-learn's classifiers end in this, and `onnx.reference` lacks it."""
    labels = classlabels_strings or classlabels_int64s
    return [dict(zip(labels, row)) for row in x.reshape(-1, len(labels)).tolist()]
