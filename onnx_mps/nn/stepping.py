"""Runs a module one fx node at a time, for tools that watch or change what each gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from onnx_mps.lowering.program import origins_of
from onnx_mps.nn.calling import bind_inputs
from onnx_mps.nn.module import OnnxModule

# Gets the node and a function that runs it; returns the value to go on with.
Watcher = Callable[[fx.Node, Callable[[], Any]], Any]


class _Stepper(fx.Interpreter):
    def __init__(self, module: OnnxModule, watch: Watcher) -> None:
        super().__init__(module)
        self.extra_traceback, self.watch = False, watch

    def run_node(self, n: fx.Node) -> Any:
        return self.watch(n, lambda: fx.Interpreter.run_node(self, n))


def run_stepwise(module: OnnxModule, feeds: Mapping[str, Any], watch: Watcher) -> list[Any]:
    inputs = bind_inputs(module.onnx_inputs, [None] * len(module.onnx_inputs), (), feeds)
    with torch.no_grad():
        results = _Stepper(module, watch).run(*inputs)
    return [results] if len(module.onnx_outputs) == 1 else list(results)


def describe(node: fx.Node) -> str:
    """The file's nodes behind an fx node."""
    first, *fused = [str(origin) for origin in origins_of(node)] or [node.name]
    layer = f" in layer {node.target}" if node.op == "call_module" else ""
    return first + layer + (f", fused with {', '.join(fused)}" if fused else "")
