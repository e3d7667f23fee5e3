"""The dotted paths of layers and weights, from what exporters leave. They are `state_dict` keys: keep them stable."""

from __future__ import annotations

import re

from onnx_mps.graph import Node, Value
from onnx_mps.reading.exporters import dotted_path, is_generated
from onnx_mps.translate.recipes import Recipe

_SUFFIX = re.compile(r"(?i)(.+?)_(weights?|w|kernel|scale|gamma|bias|b|beta|offset)(_\d+)?")
# What exporters call a node that has no name of its own: Conv_12, node_conv2d_1, Conv@3, p2o.Conv.7, n5.
_GENERATED_NODE = re.compile(r"[A-Z][A-Za-z]*([_@]+\d+)?|node.*|p2o\..*|n?_?\d*|.*/.*")


def layer_path(node: Node, recipe: Recipe, shared: bool) -> str | None:
    """`shared` says that another kind of layer has the same weight, whose name then fits only one of them."""
    names = [_weight_path(value) for _, value in recipe.weights]
    owners = [name.rpartition(".")[0] for name in names]
    if "ReadVariableOp" in "".join(value.name for _, value in recipe.weights):
        owners = [re.sub(r"\.batchnorm$", "", owner) for owner in owners]
    stems = [match[1] for name in names if (match := _SUFFIX.fullmatch(name))]
    own_name = "" if _GENERATED_NODE.fullmatch(node.origins[0].name) else node.origins[0].name
    return next(filter(None, [node.scope if shared else "", *owners, node.scope, *stems, own_name]), None)


def default_stem(kind: str) -> str:
    """`BatchNorm2d` is `batch_norm`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", re.sub(r"\dd$", "", kind)).lower()


def loose_weight_path(value: Value, reader: Node) -> str:
    """For a weight that no stock layer holds."""
    if name := _weight_path(value):
        return name
    operator = reader.operator
    parameter = operator and operator.signature.input_at(reader.inputs.index(value))
    if operator and parameter and len(operator.weights) > 2:
        slot = parameter.name
    else:
        slot = "bias" if reader.op in ("Add", "Sub") or reader.input(2) is value else "weight"
    return f"{reader.scope or default_stem(reader.op)}.{slot}"


def _weight_path(value: Value) -> str:
    name = value.data.name if value.data else ""
    return "" if is_generated(name) else dotted_path(re.sub(r":\d+$", "", name))
