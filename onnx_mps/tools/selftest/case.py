"""A one-node ONNX model with seeded inputs, described in a line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

Draw = Callable[[np.random.Generator], np.ndarray]


def normal(*shape: int, size: float = 1.0) -> Draw:
    return lambda random: np.asarray(size * random.standard_normal(shape), np.float32)


def uniform(*shape: int, low: float = 0.5, high: float = 1.5) -> Draw:
    return lambda random: np.asarray(random.uniform(low, high, shape), np.float32)


def integers(*shape: int, low: int = 0, high: int = 256, dtype: type = np.int64) -> Draw:
    return lambda random: np.asarray(random.integers(low, high, shape), dtype)


def channels_last(*shape: int) -> Draw:
    return lambda random: np.moveaxis(normal(shape[0], *shape[2:], shape[1])(random), -1, 1)


class Case:
    """A model of one node, for the sweep of operators.

    The first `fed` operands are the model's inputs and the rest its weights.

    An operand is a `Draw`, None, a NumPy value, or a list of ints or of floats. `note` tells the case from others of
    its operator. It runs in float16 too if `half`, and with the first input's gradient if `gradient`.
    """

    def __init__(
        self,
        op_type: str,
        *operands: Any,
        note: str = "",
        fed: int = 1,
        outputs: int = 1,
        half: bool = True,
        gradient: bool = True,
        domain: str = "",
        **attributes: Any,
    ) -> None:
        self.name = f"{op_type}, {note}" if note else op_type
        self.dtypes = (torch.float32, torch.float16) if half else (torch.float32,)
        self.gradient = gradient
        self._operands, self._fed = operands, fed
        inputs = ["" if operand is None else f"x{i}" for i, operand in enumerate(operands)]
        self._node = helper.make_node(op_type, inputs, [f"y{i}" for i in range(outputs)], domain=domain, **attributes)

    def build(self) -> tuple[onnx.ModelProto, list[Tensor]]:
        random = np.random.default_rng(0)
        arrays = [(name, _array(operand, random)) for name, operand in zip(self._node.input, self._operands) if name]
        fed, stored = arrays[: self._fed], arrays[self._fed :]
        graph = helper.make_graph(
            [self._node],
            "selftest",
            [helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in fed],
            [onnx.ValueInfoProto(name=name) for name in self._node.output],
            [numpy_helper.from_array(x, name) for name, x in stored],
        )
        versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=versions, ir_version=11), [torch.from_numpy(x) for _, x in fed]


def _array(operand: Any, random: np.random.Generator) -> np.ndarray:
    array = operand(random) if callable(operand) else np.asarray(operand)
    return array.astype(np.float32) if array.dtype == np.float64 else array
