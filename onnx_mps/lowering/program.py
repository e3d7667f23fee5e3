"""The translated code of a model, apart from its weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, fx

from onnx_mps.ir import Origin
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, TORCH_TYPES

# One buffer per float type, from which the code reads the module's device and what `.half()` made of that type.
ANCHORS = {code: f"_onnx_{TensorProto.DataType.Name(code).lower()}" for code in CONVERTIBLE_FLOATS}
CONSTANT_PREFIX = "_onnx_constant_"
HOST_CONSTANTS = "_onnx_host"

# Keys of an fx node's `meta`.
ORIGINS = "onnx_origins"  # the file's nodes that it works for, as `Origin`s
VALUE = "onnx_value"  # the name of the file's value that it gives
OPERATOR = "onnx_operator"  # (domain, name, since) of the registered operator that it calls
PLACE = "onnx_place"  # "device", "host", "read" (device to host) or "write" (host to device)
REASON = "onnx_reason"  # why it is on the host, or crosses

_QUANTIZING = re.compile(r"[Qq]uantize(?!d|LSTM)|QLinear|QGemm|Integer")


def anchors() -> dict[str, Tensor]:
    return {name: torch.zeros(1, dtype=TORCH_TYPES[code], device="cpu") for code, name in ANCHORS.items()}


def origins_of(node: fx.Node) -> tuple[Origin, ...]:
    return node.meta.get(ORIGINS, ())


class HostConstants:
    """Not a module, so that `.to()` and `.half()` leave them alone."""


@dataclass
class Program:
    """`bodies` are the subgraphs. They reach layers and constants through the root module, like the main graph."""

    graph: fx.Graph
    bodies: list[fx.Graph] = field(default_factory=list)
    host: HostConstants = field(default_factory=HostConstants)

    def nodes(self) -> Iterator[fx.Node]:
        """Those of the main graph, then those of the bodies."""
        return (node for graph in (self.graph, *self.bodies) for node in graph.nodes)

    def quantization_scales(self) -> set[str]:
        """The paths of what quantising operators read beside their data. Scales are often far below float16's range."""
        calls = (node for node in self.nodes() if OPERATOR in node.meta)
        read = (argument for node in calls if _QUANTIZING.search(node.meta[OPERATOR][1]) for argument in node.args[1:])
        return {
            str(argument.target) for argument in read if isinstance(argument, fx.Node) and argument.op == "get_attr"
        }


def _find_layer(module: Any, path: tuple[str, ...]) -> Any:
    """`Module.__getattr__` is slow: six steps cost about a launch. Wrappers, such as peft's, still need it."""
    for step in path:
        children = module._modules
        module = children[step] if step in children else getattr(module, step)
    return module


def _with_quick_lookups(source: str, graph: fx.Graph) -> str:
    paths = {node.name: tuple(node.target.split(".")) for node in graph.nodes if node.op == "call_module"}

    def quick(call: re.Match[str]) -> str:
        return f"    {call[1]} = onnx_mps_find_layer(self, {paths[call[1]]!r})" if call[1] in paths else call[0]

    return re.sub(r"(?m)^    (\w+) = (?:self|getattr)\b[^;\n]*?(?=\(\w+\)(?:;|$))", quick, source)


class Code:
    """A graph as a Python function of the module and the graph's inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        code = graph.python_code("self")
        namespace = {**code.globals, "onnx_mps_find_layer": _find_layer}
        exec(compile(_with_quick_lookups(code.src, graph), "<onnx_mps graph>", "exec"), namespace)
        self.graph, self.python, self.source = graph, code, code.src
        self.unread_inputs = tuple(i for i, node in enumerate(graph.find_nodes(op="placeholder")) if not node.users)
        self.function: Callable[..., Any] = namespace["forward"]

    def failed_node(self, traceback: TracebackType) -> tuple[fx.Node, dict[str, Any]] | None:
        """If the frame is ours: the node that it was running, and its live values."""
        if traceback.tb_frame.f_code is not self.function.__code__:
            return None
        assigned = re.match(r"\s*(\w+)", self.source.split("\n")[traceback.tb_lineno - 1])
        node = next((node for node in self.graph.nodes if assigned and node.name == assigned[1]), None)
        return node and (node, traceback.tb_frame.f_locals)
