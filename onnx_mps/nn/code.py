"""A block's fx graph as a Python function: the plain path, which defines what the block computes.

fx's own generator pastes names into the source. Here text from a model enters only as a quoted string or as a name
that has been made safe, and blocks that are alike share their function.
"""

from __future__ import annotations

import keyword
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch import fx, nn

from onnx_mps.compiler.source import Source
from onnx_mps.compiler.translation import operators_by_function
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.nn.layers.dispatch import call_layer
from onnx_mps.ops import runtime
from onnx_mps.text import unique

# By their source and the ids of their globals, which they keep alive.
_FUNCTIONS: WeakValueDictionary[tuple[Any, ...], Callable[..., Any]] = WeakValueDictionary()
_NOT_FOR_CHILDREN = frozenset([*dir(nn.ModuleList), *vars(nn.Module()), *keyword.kwlist])


def fetch(module: Any, path: tuple[str, ...]) -> Any:
    """The child or attribute at a path. A child wins over an attribute of the same name."""
    for step in path:
        children: Any = getattr(module, "_modules", ())
        module = children[step] if step in children else getattr(module, step)
    return module


def call_in_turn(modules: Iterable[nn.Module], x: Any, *others: Any) -> Any:
    """Call each module on the last one's result, with the same further arguments."""
    for index, module in enumerate(modules):  # noqa: B007 - `failures` reads the index off this frame
        x = call_layer(module, x, *others)
    return x


def views_of_constants(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose results may be a constant's memory. A hook that edited one would change the model for good."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "get_attr":
            found.update([node] if str(node.target).startswith(program.CONSTANT_PREFIX) else [])
        elif node.op == "call_function" and node.args and isinstance(node.args[0], fx.Node) and node.args[0] in found:
            found.update([node] if may_pass_on(node.target) else [])
    return found


def may_pass_on(function: Any) -> bool:
    """Whether a function's result may be its first argument, or a view of that."""
    known = operators_by_function().get(function)
    if known is not None:
        return known.view or known.name in ("Cast", "CastLike", "Gather", "Dropout", "Pad", "Max", "Min", "Sum")
    return function not in (getattr, runtime.copy_of, runtime.sizes, runtime.element_count)


class Code(Source):
    """The Python code of an fx graph. `function` takes the module, and then the graph's inputs. Its text is `source`.

    lines: for each line of `source`, the nodes that it runs. There are several where it loops over a list.
    variables: the name of each node's result.
    """

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self.graph = graph
        self.variables: dict[fx.Node, str] = {}
        self.lines: list[list[fx.Node]] = [[]]
        inputs = graph.find_nodes(op="placeholder")
        self.unread_inputs = tuple(index for index, node in enumerate(inputs) if not node.users)
        self._constants = views_of_constants(graph)
        self._taken: set[str] = set()
        counts: dict[str, int] = {}
        for node in graph.nodes:
            stem = _stem(node, inputs)
            counts[stem] = counts.get(stem, 0) + 1
            self.variables[node] = unique(stem if node.op == "placeholder" else f"{stem}_{counts[stem]}", self.is_taken)
            self._taken.add(self.variables[node])
            before = self.lines[-1]
            if LOOP in node.meta and before and before[0].meta.get(LOOP) == node.meta[LOOP]:
                before.append(node)
            elif node.op != "placeholder":
                self.lines.append([node])
        parameters, statements = ", ".join(["self", *map(self.variables.__getitem__, inputs)]), self._statements()
        self.source = "\n    ".join([f"def forward({parameters}):", *statements]) + "\n"
        # Blocks that are alike get the very same function, so that torch.compile reuses its graph for them.
        key = (self.source, *map(id, self.globals.values()))
        self.run = _FUNCTIONS.get(key) or _FUNCTIONS.setdefault(key, self.function("forward", parameters, statements))

    def computes_as(self, other: Code) -> bool:
        return self.source == other.source and self.globals == other.globals

    def is_taken(self, name: str) -> bool:
        return name in self._taken or super().is_taken(name)

    def leaf(self, value: Any) -> str:
        return self.variables[value] if isinstance(value, fx.Node) else super().leaf(value)

    def _statements(self) -> list[str]:
        read_later: set[fx.Node] = set()
        endings = []
        for first, *_ in reversed(self.lines[1:]):
            done = [node for node in first.all_input_nodes if node not in read_later]
            read_later.update(done)
            # Dropping a tensor after its last use frees its memory.
            endings.append("".join(f"; {self.variables[node]} = None" for node in done))
        statements = []
        for nodes, ending in zip(self.lines[1:], reversed(endings)):
            if nodes[0].op == "output":
                statements.append(f"return {self.text(self._handed_out(nodes[0].args[0]))}")
            else:
                statements.append(f"{self.variables[nodes[-1]]} = {self._expression(nodes[0])}{ending}")
        return statements

    def _handed_out(self, arguments: Any) -> Any:
        """The arguments of a module or a block's results, which a hook may get. Constants among them are copied."""
        return fx.node.map_arg(arguments, lambda x: _Copy(x) if x in self._constants else x)  # type: ignore[arg-type, return-value]

    def text(self, value: Any) -> str:
        if isinstance(value, _Copy):
            return self.call(runtime.copy_of, [value.node], {})
        return super().text(value)

    def _expression(self, node: fx.Node) -> str:
        if node.op == "get_attr":
            return self._attribute(str(node.target))
        if node.op == "call_module":
            arguments = self.arguments(self._handed_out(node.args), self._handed_out(node.kwargs))
            if LOOP in node.meta:
                return f"{self.constant(call_in_turn)}({self._attribute(node.meta[LOOP])}, {arguments})"
            child = self._attribute(str(node.target))
            return f"{child}({arguments})" if node.kwargs else f"{self.constant(call_layer)}({child}, {arguments})"
        if node.op == "call_method":
            return f"getattr({self.text(node.args[0])}, {node.target!r})({self.arguments(node.args[1:], node.kwargs)})"
        if node.target is operator.getitem:
            return f"{self.text(node.args[0])}[{self.text(node.args[1])}]"
        if node.target is getattr and node.args[1:] in (("shape",), ("device",), ("dtype",)):
            return f"{self.text(node.args[0])}.{node.args[1]}"
        assert callable(node.target)
        if node.meta.get(program.NO_AUTOCAST):
            return self.call(runtime.without_autocast, (node.target, *node.args), node.kwargs)
        return self.call(node.target, node.args, node.kwargs)

    def _attribute(self, path: str) -> str:
        steps = tuple(path.split("."))
        if all(
            step.isascii() and step.isidentifier() and step not in _NOT_FOR_CHILDREN and step[:2] != "__"
            for step in steps
        ):
            return ".".join(["self", *steps])
        return f"{self.constant(fetch)}(self, {steps!r})"


class _Copy:
    def __init__(self, node: fx.Node) -> None:
        self.node = node


def _stem(node: fx.Node, inputs: list[fx.Node]) -> str:
    """What a node's result is called: after its child, its attribute or its function."""
    if node.op == "placeholder":
        return f"input_{inputs.index(node)}"
    if node.target is getattr:
        words = str(node.args[1])
    elif isinstance(node.target, str):
        words = node.meta.get(LOOP, node.target).rpartition(".")[2].removeprefix("_onnx_")
    else:
        words = "item" if node.target is operator.getitem else getattr(node.target, "__name__", "")
    return re.sub(r"[^A-Za-z]+", "_", words).strip("_").lower()[:40] or "value"
