"""Runs a module one fx node at a time, into its blocks, for tools that watch or change what each gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx, nn

from onnx_mps.lowering.program import CALLEE, PATH, Program, origins_of
from onnx_mps.nn.block import Block
from onnx_mps.nn.calling import bind_inputs
from onnx_mps.nn.containers import Sequential
from onnx_mps.nn.layers.dispatch import call_layer, is_watched
from onnx_mps.nn.module import OnnxModule

# Gets the node and a function that runs it; returns the value to go on with.
Watcher = Callable[[fx.Node, Callable[[], Any]], Any]


class _Stepper(fx.Interpreter):
    def __init__(self, module: nn.Module, graph: fx.Graph, watch: Watcher) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback, self.watch = False, watch

    def run_node(self, n: fx.Node) -> Any:
        if CALLEE in n.meta and _runs_as_lowered(block := self.fetch_attr(str(n.target)), n.meta[CALLEE]):
            return _Stepper(block, n.meta[CALLEE].graph, self.watch).run(*self.fetch_args_kwargs_from_env(n)[0])
        return self.watch(n, lambda: fx.Interpreter.run_node(self, n))

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        return call_layer(module, args[0]) if len(args) == 1 and not kwargs else module(*args, **kwargs)


def _runs_as_lowered(module: nn.Module, program: Program) -> bool:
    """Only then can its nodes be run in its place. A block that was replaced, edited or hooked is one step."""
    if is_watched(module):
        return False
    called = [node.target for node in program.graph.nodes if node.op == "call_module"]
    if isinstance(module, Sequential):
        return list(module._modules) == called
    if not isinstance(module, Block) or module.onnx_graph_edited:
        return False
    own = [node.meta[PATH] for node in module.onnx_program.graph.nodes if PATH in node.meta]
    return own == [node.meta[PATH] for node in program.graph.nodes if PATH in node.meta]


def run_stepwise(module: OnnxModule, feeds: Mapping[str, Any], watch: Watcher) -> list[Any]:
    inputs = bind_inputs(module.onnx_inputs, [None] * len(module.onnx_inputs), (), feeds)
    with torch.no_grad():
        results = _Stepper(module, module.onnx_program.graph, watch).run(*inputs)
    return [results] if len(module.onnx_outputs) == 1 else list(results)


def describe(node: fx.Node) -> str:
    """The file's nodes behind an fx node."""
    first, *fused = [str(origin) for origin in origins_of(node)] or [node.name]
    layer = f" in layer {node.meta.get(PATH, node.target)}" if node.op == "call_module" else ""
    return first + layer + (f", fused with {', '.join(fused)}" if fused else "")
