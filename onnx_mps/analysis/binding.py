"""Calls a node's operator: gives its function the inputs and attributes in the forms that it wants."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TypeProto
from torch import Tensor

from onnx_mps.ir.arrays import to_array
from onnx_mps.ir.data import Data
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.graph import Node
from onnx_mps.ir.operators import Form, Operator
from onnx_mps.ops import runtime

HOST_CONTEXT = {"device": torch.device("cpu"), "torch_types": TORCH_TYPES, "training": False}


def bind(
    node: Node, operator: Operator, inputs: Sequence[Any], context: Callable[[str], Any], tensor: Callable[[Data], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments, from inputs that are already in the forms that the function wants."""
    signature = operator.signature
    keywords: dict[str, Any] = {}
    for name, value in node.attributes.items():
        if isinstance(value, Data):
            as_number = name in signature.attributes and signature.attributes[name].form is Form.NUMBER
            keywords[name] = value.array.item() if as_number else tensor(value)
        elif not isinstance(value, TypeProto):
            keywords[name] = list(value) if isinstance(value, tuple) else value
    arguments = list(inputs)
    for index, parameter in enumerate(signature.inputs[: len(arguments)]):
        if node.inputs[index] is None:
            arguments[index] = keywords.pop(parameter.name, None if parameter.required else parameter.default)
    for name in signature.context:
        if name == "wanted":
            keywords[name] = tuple(bool(value.users) for value in node.outputs)
        elif name == "input_types":
            keywords[name] = tuple(node.input_types)
        else:
            keywords[name] = node.opset if name == "opset" else context(name)
    return arguments, keywords


def run_on_host(node: Node, inputs: Sequence[Tensor | None]) -> list[Any]:
    operator = node.operator
    if operator is None:
        raise NotImplementedError(node.kind)
    read = {Form.LIST: runtime.to_list, Form.NUMBER: runtime.to_number}
    formed = [read[form](x) if x is not None and form in read else x for x, form in zip(inputs, node.input_forms)]
    arguments, keywords = bind(node, operator, formed, HOST_CONTEXT.__getitem__, lambda data: data.read())
    results = operator.function(*arguments, **keywords)
    return [results] if operator.outputs == 1 else list(results)


def run_on_constants(node: Node) -> list[np.ndarray] | None:
    """The results of a node whose inputs are all constants.

    None if it fails: it may sit in a branch that never runs, and if it does run, it fails under its own name.
    """
    try:
        results = run_on_host(node, [value.data.read() if value and value.data else None for value in node.inputs])
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    return [to_array(result, value.dtype) for result, value in zip(results, node.outputs)]
