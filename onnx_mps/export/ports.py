"""Names and declares the inputs and outputs of a graph that no file has declared."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from onnx_mps.export.calls import Axis, CallArguments, tensors_in
from onnx_mps.export.refusal import refusal
from onnx_mps.export.shapes import Size, declare, fixed_sizes, infer_as_declared, inferred_sizes
from onnx_mps.ir import Graph, Value
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.sources import GraphSource
from onnx_mps.nn.module import OnnxModule
from onnx_mps.text import unique


def part_arguments(part: nn.Module, call: CallArguments, path: str) -> list[Any]:
    """The arguments of a loaded part's call, in the order of its graph's inputs."""
    arguments = list(call.args)
    names = part.input_names if isinstance(part, OnnxModule) else ["input"]
    parameters = list(inspect.signature(part.forward).parameters)[: len(names)]
    arguments += [None] * (len(names) - len(arguments))
    for name, argument in call.kwargs.items():
        if name not in (*names, *parameters):
            raise refusal(f"{path!r} is given {name!r}, which its graph holds as a stored tensor")
        arguments[names.index(name) if name in names else parameters.index(name)] = argument
    return arguments


class _Position(int):
    """Stands for the tensor at that position of a call."""


def fixed_axes(part: nn.Module, call: CallArguments, graph: Graph, path: str) -> Iterator[tuple[Axis, Value, int]]:
    """The axes of a loaded part's call that its graph fixes, each with the graph's input and the size."""
    tensors = call.tensors
    positions = part_arguments(part, call.with_tensors(map(_Position, range(len(tensors)))), path)
    for position, formal in zip(positions, graph.inputs):
        if isinstance(position, _Position) and tensors[position].dim() == formal.rank:
            yield from (((int(position), axis), formal, size) for axis, size in fixed_sizes(formal).items())


def declare_ports(graph: Graph, arguments: dict[str, Any], result: Any, size_names: Mapping[object, str]) -> None:
    """Name and declare the inputs and outputs of a user's module.

    An open axis takes the name that a loaded model has for it, or else a name of its own.
    """
    sizes_by_name: dict[str, int] = {}
    for value, name, tensor in zip(graph.inputs, _names(arguments, "input"), tensors_in(arguments)):
        fixed, sizes = fixed_sizes(value), list[Size]()
        for axis, (size, symbol) in enumerate(zip(tensor.shape, value.shape or ())):
            known = size_names.get(symbol)
            is_free = known and sizes_by_name.setdefault(known, size) == size
            sizes.append(fixed.get(axis) or (known if is_free else f"{name}_{axis}"))
        value.name, value.declared = name, declare(name, value.dtype, sizes)
    _declare_outputs(graph, _names(result, "output"), [tensor.dim() for tensor in tensors_in(result)])


def declare_block_inputs(graph: Graph, names: Mapping[Symbol, str]) -> None:
    """Declare a block's inputs with the sizes that they had in its model. Equal sizes share a name."""
    names = dict(names)
    for value in graph.inputs:
        for size in value.shape or ():
            if isinstance(size, Symbol):
                names.setdefault(size, f"size_{len(names)}")
        if not value.facts.containers:
            value.declared = declare(value.name, value.dtype, inferred_sizes(value, names, None))


def name_block_ports(graph: Graph) -> None:
    for index, value in enumerate(graph.inputs):
        value.name = f"input_{index}" if index else "input"
    count = len(graph.outputs)
    _declare_outputs(graph, [f"output_{index}" for index in range(count)] if count > 1 else ["output"], [None] * count)


def _declare_outputs(graph: Graph, names: Sequence[str], ranks: Sequence[int | None]) -> None:
    size_names = infer_as_declared(graph)
    ports = zip(names, graph.outputs, ranks)
    graph.source = GraphSource(outputs=[declare(n, y.dtype, inferred_sizes(y, size_names, r)) for n, y, r in ports])


def _names(tree: Any, stem: str) -> list[str]:
    """Names each tensor by the keys that lead to it: `logits`, `features_0`, or with only numbers, `output_0`."""
    names: list[str] = []
    for steps in _keys_of_tensors(tree):
        name = "_".join(steps if steps and not steps[0].isdigit() else [stem, *steps])
        names.append(unique(name, names.__contains__))
    return names


def _keys_of_tensors(tree: Any) -> Iterator[list[str]]:
    if isinstance(tree, Tensor):
        yield []
    elif isinstance(tree, Mapping | tuple | list):
        children = tree.items() if isinstance(tree, Mapping) else zip(getattr(tree, "_fields", itertools.count()), tree)
        yield from ([str(key), *steps] for key, child in children for steps in _keys_of_tensors(child))
    else:  # a class that is registered with pytree, such as a cache
        yield from ([str(number)] for number in range(len(tensors_in(tree))))
