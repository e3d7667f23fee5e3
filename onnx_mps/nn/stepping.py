"""Runs a module one fx node at a time, into its blocks, for tools that watch or change what each gives."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import fx, nn

from onnx_mps.lowering.program import BODIES, CALLEE, PATH, Program
from onnx_mps.nn.block import Block
from onnx_mps.nn.containers import Sequential
from onnx_mps.nn.layers.dispatch import call_layer, needs_real_call
from onnx_mps.nn.module import OnnxModule

# Gets the node and a function that runs it; returns the value to go on with.
Watcher = Callable[[fx.Node, Callable[[], Any]], Any]
# Gets a control-flow node, which of its subgraphs is about to run, that run's arguments, and a function that runs it.
SubgraphWatcher = Callable[[fx.Node, int, Sequence[Any], Callable[[], Any]], Any]


class _Stepper(fx.Interpreter):
    def __init__(
        self, module: nn.Module, program: Program, graph: fx.Graph, watch: Watcher, enter: SubgraphWatcher | None
    ) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback, self.program, self.watch, self.enter = False, program, watch, enter

    def run_node(self, n: fx.Node) -> Any:
        if CALLEE in n.meta and _runs_as_lowered(block := self.fetch_attr(str(n.target)), n.meta[CALLEE]):
            inside = _Stepper(block, n.meta[CALLEE], n.meta[CALLEE].graph, self.watch, self.enter)
            if not needs_real_call(block):
                return inside.run(*self.fetch_args_kwargs_from_env(n)[0])
            # Its hooks run around its nodes, and what they make of the result is a step of its own.
            with _stepped(block, forward=inside.run):
                return self.watch(n, partial(super().run_node, n))
        if BODIES in n.meta and self.enter:
            (_, *arguments), keywords = self.fetch_args_kwargs_from_env(n)
            return self.watch(n, partial(cast(Any, n.target), partial(self._run_subgraph, n), *arguments, **keywords))
        return self.watch(n, partial(super().run_node, n))

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        return module(*args, **kwargs) if kwargs else call_layer(module, *args)

    def _run_subgraph(self, node: fx.Node, number: int, *arguments: Any) -> Any:
        assert self.enter is not None
        inside = _Stepper(self.module, self.program, self.program.bodies[number], self.watch, self.enter)
        return self.enter(node, node.meta[BODIES].index(number), arguments, partial(inside.run, *arguments))


def _runs_as_lowered(module: nn.Module, program: Program) -> bool:
    """Whether a module still runs the program that it was lowered to, so that its nodes can be run in its place.

    A block that was replaced or edited is one step.
    """
    if "forward" in vars(module):
        return False
    called = [node.target for node in program.graph.nodes if node.op == "call_module"]
    if isinstance(module, Sequential):
        return list(module._modules) == called
    if not isinstance(module, Block) or module.onnx_graph_edited:
        return False
    own = [node.meta[PATH] for node in module.onnx_program.graph.nodes if PATH in node.meta]
    return own == [node.meta[PATH] for node in program.graph.nodes if PATH in node.meta]


def run_stepwise(
    module: OnnxModule, feeds: Mapping[str, Any], watch: Watcher, enter: SubgraphWatcher | None = None
) -> list[Any]:
    """Run a model, and hand each of its nodes to `watch`.

    The module is called as usual, hooks and all. Without `enter`, an If, Loop or Scan is one step.
    """
    program, code = module.onnx_program, copy.copy(module._onnx_code)
    code.run = lambda module, *inputs: _Stepper(module, program, program.graph, watch, enter).run(*inputs)
    with torch.no_grad(), _stepped(module, _onnx_code=code, _onnx_compiled=None):
        results = module(**feeds)
    return [results] if len(module.onnx_outputs) == 1 else list(results)


@contextmanager
def _stepped(module: nn.Module, **stand_ins: Any) -> Iterator[None]:
    """Give the module these attributes for a while, and turn off its `torch.compile`."""
    attributes, stand_ins = vars(module), stand_ins | {"_compiled_call_impl": None}
    before = {name: attributes[name] for name in stand_ins if name in attributes}
    attributes.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            del attributes[name]
        attributes.update(before)
