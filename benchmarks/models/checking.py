"""onnxruntime's results, with which ours are compared before anything is timed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnx_mps.tools.parity.exact import make_products_exact

FLOAT_LIMIT = 1e-3


def reference_session(path: Path) -> Any:
    """A session that runs the graph as written, with exact quantised products."""
    model = onnx.load(path)
    make_products_exact(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 4, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def first_output(session: Any, arrays: list[np.ndarray]) -> np.ndarray:
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays)})[0]


def checked_error(found: np.ndarray, expected: np.ndarray, limit: float) -> float:
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not error <= limit:
        raise ValueError(f"differs from onnxruntime by {error:.1e}")
    return error
