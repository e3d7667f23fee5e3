"""An fx graph as a Python function.

fx's own generator pastes names into the source, and reaches every child through the slow `Module.__getattr__`. Here
text from a model enters only as a quoted string, and blocks that are alike share their compiled code.
"""

from __future__ import annotations

import keyword
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import fx

from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.fusable import LAYER_CLASS, PURE
from onnx_mps.nn import running
from onnx_mps.nn.fusion.chains import fuse_chains
from onnx_mps.nn.fusion.tables import remember_tables
from onnx_mps.nn.layers.dispatch import call_layer
from onnx_mps.nn.replay.segments import cut_into_segments, is_replayable

# By their source and the ids of their globals, which they keep alive.
_FUNCTIONS: WeakValueDictionary[tuple[Any, ...], Callable[..., Any]] = WeakValueDictionary()


class Code:
    """`function` takes the module, and then the graph's inputs.

    lines: for each line of `source`, the nodes that it runs. There are several where it loops over a list.
    variables: the name of each node's result.
    segments: with `replays`, the code of the parts that were moved out to be replayed.
    is_replayable: whether a caller's recording may go through it.
    """

    def __init__(self, graph: fx.Graph, *, fuses: bool = True, remembers: bool = True, replays: bool = False) -> None:
        self.is_replayable = all(map(is_replayable, graph.nodes))
        self.segments: list[Code] = []
        if fuses and (replays or any(PURE in node.meta or LAYER_CLASS in node.meta for node in graph.nodes)):
            graph = _fused(graph, remembers)
            if replays:
                self.segments = [each.code for each in cut_into_segments(graph, partial(Code, fuses=False))]
        self.variables = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
        self.lines: list[list[fx.Node]] = [[]]
        self._globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        inputs = graph.find_nodes(op="placeholder")
        self.unread_inputs = tuple(index for index, node in enumerate(inputs) if not node.users)
        for node in graph.nodes:
            before = self.lines[-1]
            if LOOP in node.meta and before and before[0].meta.get(LOOP) == node.meta[LOOP]:
                before.append(node)
            elif node.op != "placeholder":
                self.lines.append([node])
        header = f"def forward(self, {', '.join(self.variables[node] for node in inputs)}):"
        self.source = "\n    ".join([header, *self._statements()])
        # Blocks that are alike get the very same function, so that torch.compile reuses its graph for them.
        key = (self.source, *self._names)
        if (function := _FUNCTIONS.get(key)) is None:
            namespace = dict(self._globals)
            exec(compile(self.source, "<onnx_mps graph>", "exec"), namespace)
            function = _FUNCTIONS[key] = namespace.pop("forward")
        self.function: Callable[..., Any] = function

    def computes_as(self, other: Code) -> bool:
        return self.source == other.source and self._globals == other._globals

    def _statements(self) -> list[str]:
        statements: list[str] = []
        read_later: set[fx.Node] = set()
        for nodes in reversed(self.lines[1:]):
            first, last = nodes[0], nodes[-1]
            done = [node for node in first.all_input_nodes if node not in read_later]
            read_later.update(done)
            if first.op == "output":
                statements.append(f"return {self._text(first.args[0])}")
                continue
            # Dropping a tensor after its last use frees its memory.
            dropped = "".join(f"; {self.variables[node]} = None" for node in done)
            statements.append(f"{self.variables[last]} = {self._expression(first)}{dropped}")
        return statements[::-1]

    def _expression(self, node: fx.Node) -> str:
        arguments = [self._text(argument) for argument in node.args]
        if LOOP in node.meta:
            return self._call(running.call_in_turn, [self._attribute(node.meta[LOOP]), *arguments])
        for name, argument in node.kwargs.items():
            is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
            arguments.append(
                f"{name}={self._text(argument)}" if is_plain else f"**{{{name!r}: {self._text(argument)}}}"
            )
        if node.op == "get_attr":
            return self._attribute(str(node.target))
        if node.op == "call_method":
            return f"getattr({arguments[0]}, {node.target!r})({', '.join(arguments[1:])})"
        if node.op == "call_module":
            child = self._attribute(str(node.target))
            is_layer = program.USED in node.meta or (
                program.CALLEE not in node.meta and len(node.args) == len(arguments) == 1
            )
            caller = running.reuse_activation if node.meta.get(program.REUSED) else call_layer
            if node.kwargs:
                return f"{child}({', '.join(arguments)})"
            return self._call(caller if is_layer else running.call_block, [child, *arguments])
        if node.target is operator.getitem:
            return f"{arguments[0]}[{arguments[1]}]"
        if node.target is getattr and node.args[1:] in (("shape",), ("device",), ("dtype",)):
            return f"{arguments[0]}.{node.args[1]}"
        functions = [running.reuse] if node.meta.get(program.REUSED) else []
        functions += [running.without_autocast] if node.meta.get(program.NO_AUTOCAST) else []
        outer, *inner = [*functions, node.target]
        return self._call(outer, [*map(self._global, inner), *arguments])

    def _attribute(self, path: str) -> str:
        if path == program.ITSELF:
            return "self"
        steps = tuple(path.split("."))
        if path.startswith(program.CONSTANT_PREFIX) or path in program.ANCHORS.values():
            return f"self._buffers[{path!r}]"
        return self._call(running.fetch, ["self", repr(steps)])

    def _call(self, function: Any, arguments: list[str]) -> str:
        return f"{self._global(function)}({', '.join(arguments)})"

    def _text(self, argument: Any) -> str:
        if isinstance(argument, fx.Node):
            return self.variables[argument]
        if type(argument) is float and not math.isfinite(argument):
            return f"float('{argument}')"
        if argument is None or type(argument) in (bool, int, float, str):
            return repr(argument)
        if isinstance(argument, list):
            return f"[{', '.join(map(self._text, argument))}]"
        if type(argument) is tuple:
            return f"({''.join(f'{self._text(item)}, ' for item in argument)})"
        if isinstance(argument, dict):
            return f"{{{', '.join(f'{self._text(key)}: {self._text(item)}' for key, item in argument.items())}}}"
        if isinstance(argument, slice):
            return f"slice{self._text((argument.start, argument.stop, argument.step))}"
        return self._global(argument)

    def _global(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"g{len(self._names)}")
        self._globals[name] = value
        return name


def _fused(graph: fx.Graph, remembers: bool) -> fx.Graph:
    """A copy with the rewrites of `nn/fusion`."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    if remembers:
        remember_tables(copy, partial(Code, remembers=False))
    fuse_chains(copy)
    return copy
