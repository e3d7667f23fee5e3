"""Which subgraphs the inputs of a check have run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from onnx_mps.lowering.program import BODIES, origins_of
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.stepping import run_stepwise
from onnx_mps.tools.parity.intermediates import subgraph_name


def describe_subgraph(node: fx.Node, index: int) -> str:
    origin = origins_of(node)[0]
    return f"the {subgraph_name(origin.op, index)} of {origin}"


class Coverage:
    """The subgraphs that have run, over several runs.

    One inside a subgraph that never ran is not counted on its own.
    """

    def __init__(self, module: OnnxModule) -> None:
        self._module = module
        self._has_subgraphs = any(BODIES in node.meta for node in module.onnx_program.nodes())
        self._ran: dict[tuple[fx.Node, int], bool] = {}

    def add_run(self, feeds: Mapping[str, Any]) -> None:
        def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
            for index in range(len(node.meta.get(BODIES, ()))):
                self._ran.setdefault((node, index), False)
            return run()

        def enter(node: fx.Node, index: int, arguments: Sequence[Any], run: Callable[[], Any]) -> Any:
            self._ran[node, index] = True
            return run()

        if self._has_subgraphs:
            run_stepwise(self._module, feeds, watch, enter)

    def never_ran(self) -> list[str]:
        return [describe_subgraph(*subgraph) for subgraph, ran in self._ran.items() if not ran]
