"""Moves a graph's nodes and weights to other module paths, so that a saved file loads under the module's names.

A file records modules as PyTorch's exporters do: in each node's name (`/layer1/layer1.0/conv1/Conv`), or in its
metadata. Weights carry their dotted paths as names.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

from onnx import NodeProto
from torch import nn

from onnx_mps.export.shapes import dimensions
from onnx_mps.export.unwrapping import unwrapped
from onnx_mps.importer.scopes import Stack, stack_of
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.names import is_generated
from onnx_mps.lowering.tree import is_under, join
from onnx_mps.nn.containers import Group

_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"


def node_name(stack: Stack, last: str) -> str:
    """The name that PyTorch's exporter gives a node in this call stack. It undoes `stack_of_name`."""
    steps: list[str] = []
    for outer, path in zip(("", *stack), stack):
        step = path.removeprefix(f"{outer}.") if outer else path
        repeats_container = steps and (step[0].isdigit() or step.startswith(f"{steps[-1]}."))
        steps.append(f"{steps[-1]}.{step}" if repeats_container else step)
    return "/".join(["", *steps, last])


def stack_to(module: nn.Module, path: str) -> Stack:
    """The paths of the modules that are running when `module` calls the one at `path`. Lists are never called."""
    stack, steps = [], path.split(".")
    for depth, step in enumerate(steps, 1):
        module = unwrapped(module, "")._modules.get(step) or module
        if depth == len(steps) or not isinstance(module, nn.ModuleList | nn.ModuleDict | Group):
            stack.append(".".join(steps[:depth]))
    return tuple(stack)


def adopt(graph: Graph, path: str) -> None:
    """Name the nodes of a fresh export after the modules under `path`, and drop the metadata, which has tracebacks."""
    for node in graph.walk():
        stack = _below(_stack(node), path) if node.source else ()
        _rename(node, node_name(stack or (), node.op))
        node.source = node.source and node.source._replace(proto=NodeProto(output=node.source.proto.output))
        for value in node.outputs:
            value.name = ""
    for leaf in graph.leaves():
        leaf.name = leaf.name.removeprefix(f"{path}.") if is_under(leaf.name, path) else ""
        leaf.source = None


def lift(graph: Graph, path: str) -> None:
    """Rename the graph's nodes and weights, so that the module at `path` is the root."""
    _restack(graph, lambda stack: _below(stack, path) or ())
    for leaf in graph.leaves():
        leaf.name = leaf.name.removeprefix(f"{path}.")


def lower_under(graph: Graph, stack: Stack) -> None:
    """Rename the graph's nodes and weights, so that the root is the module at the end of `stack`."""
    path = stack[-1]
    if not any(_stack(node) is not None for node in graph.walk()):
        for node in graph.walk():
            _rename(node, f"/{_name(node) or node.op}")
    _restack(graph, lambda own: (*stack, *(join(path, each) for each in own)))
    for leaf in graph.leaves():
        leaf.name = leaf.name if is_generated(leaf.name) else join(path, leaf.name)
    for value in (value for node in graph.walk() for value in node.outputs):
        _own_sizes(value, path)


def _own_sizes(value: Value, path: str) -> None:
    """Keep the sizes that a part declares for a value from being taken for those of the graph around it.

    The sizes that a part declares hold only among its own values, and only for its declared inputs.
    """
    value.declared = copy.deepcopy(value.declared)
    for size in dimensions(value.declared):
        size.ClearField("dim_value")
        if size.dim_param:
            size.dim_param = join(path, size.dim_param)


def _below(stack: Stack | None, path: str) -> Stack | None:
    return None if stack is None else tuple(each[len(path) + 1 :] for each in stack if is_under(each, path))


def _restack(graph: Graph, move: Callable[[Stack], Stack]) -> None:
    """Move every node to another call stack."""
    for node in graph.walk():
        moved = _moved(_placed(node), move)
        _rename(node, moved.name)
        node.source = node.source and node.source._replace(proto=moved)
    for leaf in graph.leaves():
        if leaf.source and leaf.source.constant:
            leaf.source = leaf.source._replace(constant=_moved(leaf.source.constant, move))


def _moved(node: NodeProto, move: Callable[[Stack], Stack]) -> NodeProto:
    if (stack := stack_of(node)) is None:  # the importer places it by its neighbours
        return node
    stack, recorded, proto = move(stack), {entry.key: entry.value for entry in node.metadata_props}, copy.deepcopy(node)
    if _SCOPES not in recorded:
        proto.name = node_name(stack, node.name.rpartition("/")[2])
        return proto
    *classes, operator = _listed(recorded.get(_CLASSES, ""))
    recorded[_SCOPES] = repr(["", *stack, _listed(recorded[_SCOPES])[-1]])
    padded = [*[""] * (len(stack) + 1), *classes]  # the inner modules keep their classes, and new outer ones have none
    recorded[_CLASSES] = repr([*padded[len(classes) :], operator])
    # The exporter's other notes name the weights by their old paths.
    del proto.metadata_props[:]
    for key in (key for key in recorded if key in (_SCOPES, _CLASSES) or not key.startswith("pkg.torch.")):
        proto.metadata_props.add(key=key, value=recorded[key])
    return proto


def _listed(text: str) -> list[str]:
    return text.split("'")[1::2] or [""]


def _placed(node: Node) -> NodeProto:
    """The node's proto, under the name that it has now."""
    proto = copy.deepcopy(node.source.proto) if node.source else NodeProto()
    proto.name = _name(node)
    return proto


def _stack(node: Node) -> Stack | None:
    return stack_of(_placed(node))


def _name(node: Node) -> str:
    return node.origins[0].name if node.origins else ""


def _rename(node: Node, name: str) -> None:
    if node.origins:
        node.origins[0] = node.origins[0]._replace(name=name)
