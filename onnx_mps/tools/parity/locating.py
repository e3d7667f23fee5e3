"""Compares a module with the reference node by node.

A free run shows the error that builds up, and a run from the reference's values shows each node's own.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from onnx_mps.errors import ExecutionError
from onnx_mps.ir import Origin
from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.lowering.program import BODIES, CALLEE, GIVES, PATH, VALUE, origins_of
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.stepping import run_stepwise
from onnx_mps.tools.parity.comparison import Difference, compare
from onnx_mps.tools.parity.intermediates import Intermediates, subgraph_name
from onnx_mps.tools.parity.tolerances import NodeComparison, Standard

# Each run of a loop's body is a run of onnxruntime. A fault that shows only later is laid to the loop itself.
_MOST_ITERATIONS = 32
_NOT_REACHED = Difference(math.inf, flaw="not reached")


class NodeFindings(NamedTuple):
    """What comparing node by node found.

    steps: in execution order, a subgraph's before its node's. Each has a function that writes it as a test case.
    outputs: what the module returns once every node has given the reference's value; None if it did not get there.
    free_outputs: likewise, when its nodes run one at a time on their own results.
    """

    steps: dict[NodeComparison, Callable[[Path], None]]
    outputs: list[Any] | None
    free_outputs: list[Any] | None


def _value_of(node: fx.Node) -> str:
    """The file's name for what the node gives, or "". A block is seen only if it is no longer as it was loaded."""
    results = node.meta.get(GIVES, ())
    return node.meta.get(VALUE, results[0] if len(results) == 1 else "")


def value_sizes(module: OnnxModule, feeds: Mapping[str, Any], draws: Mapping[str, Any]) -> dict[str, int]:
    """The bytes of each of the file's values that the module computes, in execution order."""
    sizes: dict[str, int] = {}

    def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
        result = _with_draws(draws, node, run)
        if name := _value_of(node):
            sizes[name] = getattr(result, "nbytes", 0)
        return result

    run_stepwise(module, feeds, watch, lambda node, index, arguments, run: run())
    return sizes


def _substitute(ours: Any, theirs: Any) -> Any:
    """The reference's value, in the dtype and on the device of ours."""
    if isinstance(ours, list) and isinstance(theirs, list) and ours:
        return [_substitute(ours[0], item) for item in theirs]
    if not (isinstance(ours, Tensor) and isinstance(theirs, np.ndarray)):
        return ours
    tensor = from_numpy(theirs)
    if ours.is_floating_point() and tensor.is_floating_point() and ours.element_size() < tensor.element_size():
        limits = torch.finfo(ours.dtype)
        tensor = torch.where(tensor.isfinite(), tensor.clamp(limits.min, limits.max), tensor)
    return tensor.to(ours.dtype).to(ours.device)


def run_with_draws(module: OnnxModule, feeds: Mapping[str, Any], draws: Mapping[str, Any]) -> list[Any]:
    """Run the module with the reference's random numbers in place of ours, and give its outputs as NumPy arrays."""
    if not draws:
        return module.run_numpy(feeds)
    return _as_arrays(module, run_stepwise(module, feeds, partial(_with_draws, draws)))


def _with_draws(draws: Mapping[str, Any], node: fx.Node, run: Callable[[], Any]) -> Any:
    name = _value_of(node)
    return _substitute(run(), draws[name]) if name in draws else run()


def _as_arrays(module: OnnxModule, results: Sequence[Any]) -> list[Any]:
    return [to_numpy(result, port.onnx_type) for result, port in zip(results, module.onnx_outputs)]


def trace(module: OnnxModule, theirs: Intermediates, tolerance: float | None) -> NodeFindings:
    free, forced = _Comparer(theirs, tolerance, forced=False), _Comparer(theirs, tolerance, forced=True)
    free_outputs, outputs = free.run(module), forced.run(module)
    inherited = {key: step.own for key, step in free.steps.items()}
    steps = {
        step._replace(inherited=inherited.get(key, _NOT_REACHED)): forced.case_writers[key]
        for key, step in forced.steps.items()
    }
    return NodeFindings(steps, outputs, free_outputs)


class _Comparer:
    """One run of the module, in which each value that the reference also has is compared with it.

    forced: the run goes on from the reference's value.
    """

    def __init__(self, theirs: Intermediates, tolerance: float | None, forced: bool) -> None:
        self.tolerance, self.forced = tolerance, forced
        # From the main graph inwards: the reference's values, if it can tell them, and the subgraph's description.
        self.scopes: list[tuple[Intermediates | None, str]] = [(theirs, "")]
        self.feeds = theirs.feeds
        # By subgraph and value. Of a loop's iterations, the first at fault is kept, or else the worst.
        self.steps: dict[tuple[str, str], NodeComparison] = {}
        self.case_writers: dict[tuple[str, str], Callable[[Path], None]] = {}
        self.dtypes: dict[fx.Node, torch.dtype] = {}
        self.entries: Counter[str] = Counter()

    def run(self, module: OnnxModule) -> list[Any] | None:
        try:
            return _as_arrays(module, run_stepwise(module, self.feeds, self.watch, self.enter))
        except (ExecutionError, IndexError, RuntimeError, ValueError):
            # After a fault, sizes that came from data may no longer fit. The nodes so far hold the answer.
            if not self.steps:
                raise
            return None

    def enter(self, node: fx.Node, index: int, arguments: Sequence[Any], run: Callable[[], Any]) -> Any:
        outer, around = self.scopes[-1]
        place = f", in {_describe_subgraph(node, index)}{around}"
        self.entries[place] += 1
        inner = None
        if outer is not None and self.entries[place] <= _MOST_ITERATIONS:
            inner = outer.inside(origins_of(node)[0].output, index, arguments)
        self.scopes.append((inner, place))
        try:
            return run()
        finally:
            self.scopes.pop()

    def watch(self, node: fx.Node, run: Callable[[], Any]) -> Any:
        ours, name = run(), _value_of(node)
        theirs, place = self.scopes[-1]
        if isinstance(ours, Tensor):
            self.dtypes[node] = ours.dtype
        is_copy = any(source.meta.get(VALUE) == name for source in node.all_input_nodes)
        # A recurrent layer returns a tuple, whose parts are compared where they are taken out.
        if theirs is None or name not in theirs or is_copy or isinstance(ours, tuple) or node.op == "placeholder":
            return ours
        is_random = name in theirs.reference.drawn or name in theirs.reference.inherit_chance
        origins = origins_of(node)
        dtypes = [self.dtypes[each] for each in (node, *node.all_input_nodes) if each in self.dtypes]
        standard = Standard.of([origin.op for origin in origins], dtypes, self.tolerance)
        difference = compare(to_numpy(ours), theirs[name], standard.measure._replace(values=not is_random))
        nodes, text = _named(node, theirs.reference.values[name])
        step, key = NodeComparison(name, nodes, text + place, difference, difference, standard), (place, name)
        earlier = self.steps.get(key)
        if earlier is None or (not earlier.at_fault and (step.at_fault or step.own.error > earlier.own.error)):
            self.steps[key], self.case_writers[key] = step, theirs.case_writer(name)
        return _substitute(ours, theirs[name]) if self.forced or is_random else ours


def _named(node: fx.Node, producer: Origin) -> tuple[tuple[str, ...], str]:
    """The names of the file's nodes behind a step, and the step in words. `producer` gives its value in the file."""
    while node.target is operator.getitem and not origins_of(node) and isinstance(node.args[0], fx.Node):
        node = node.args[0]
    origins = origins_of(node)
    if not origins:
        return (node.meta.get(PATH, producer.name or producer.output),), _describe(node)
    if len(origins) == 1 and origins[0].op == producer.op and origins[0].output != producer.output:
        # One part of layers that were packed into a single product.
        return (producer.name or producer.output,), str(producer)
    return tuple(origin.name or origin.output for origin in origins), _describe(node)


def _describe(node: fx.Node) -> str:
    """The file's nodes behind an fx node, in words."""
    if CALLEE in node.meta:
        return f"block {node.meta[PATH]}, with what was added to it or put in its place"
    first, *fused = [str(origin) for origin in origins_of(node)] or [node.name]
    layer = f" in layer {node.meta.get(PATH, node.target)}" if node.op == "call_module" else ""
    return first + layer + (f", fused with {', '.join(fused)}" if fused else "")


def _describe_subgraph(node: fx.Node, index: int) -> str:
    origin = origins_of(node)[0]
    return f"the {subgraph_name(origin.op, index)} of {origin}"


def never_ran(module: OnnxModule, trials: Iterable[Mapping[str, Any]]) -> list[str]:
    """The subgraphs that none of these sets of inputs runs, without those that are inside another such."""
    has_run: dict[tuple[fx.Node, int], bool] = {}

    def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
        for index in range(len(node.meta.get(BODIES, ()))):
            has_run.setdefault((node, index), False)
        return run()

    def enter(node: fx.Node, index: int, arguments: Sequence[Any], run: Callable[[], Any]) -> Any:
        has_run[node, index] = True
        return run()

    if any(BODIES in node.meta for node in module.onnx_program.nodes()):
        for feeds in trials:
            run_stepwise(module, feeds, watch, enter)
    return [_describe_subgraph(*subgraph) for subgraph, ran in has_run.items() if not ran]
