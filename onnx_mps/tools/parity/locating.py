"""Node by node: freely, for the error that builds up, and from the reference's values, for each node's own."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.lowering.program import VALUE, origins_of
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.stepping import describe, run_stepwise
from onnx_mps.tools.parity import tolerances
from onnx_mps.tools.parity.comparison import Difference, compare


class Step(NamedTuple):
    """A value of the file, and the node or fused nodes that give it."""

    value: str
    nodes: tuple[str, ...]
    text: str
    own: Difference
    inherited: Difference
    tolerance: float
    noisy_at_zero: bool

    @property
    def at_fault(self) -> bool:
        is_noise = self.noisy_at_zero and self.own.largest <= tolerances.NOISE
        return not (self.own.within(self.tolerance) or is_noise)


def value_sizes(module: OnnxModule, feeds: Mapping[str, Any]) -> dict[str, int]:
    """The bytes of each of the file's values that the module computes, in execution order."""
    sizes = {node.meta[VALUE]: 0 for node in module.onnx_program.nodes() if VALUE in node.meta}

    def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
        result = run()
        if VALUE in node.meta:
            sizes[node.meta[VALUE]] = getattr(result, "nbytes", 0)
        return result

    run_stepwise(module, feeds, watch)
    return sizes


def substitute(ours: Any, theirs: Any) -> Any:
    """The reference's value, held as ours is."""
    if isinstance(ours, list) and isinstance(theirs, list) and ours:
        return [substitute(ours[0], item) for item in theirs]
    if not (isinstance(ours, Tensor) and isinstance(theirs, np.ndarray)):
        return ours
    tensor = from_numpy(theirs)
    if ours.is_floating_point() and tensor.is_floating_point() and ours.element_size() < tensor.element_size():
        limits = torch.finfo(ours.dtype)
        tensor = torch.where(tensor.isfinite(), tensor.clamp(limits.min, limits.max), tensor)
    return tensor.to(ours.dtype).to(ours.device)


def run_with_draws(module: OnnxModule, feeds: Mapping[str, Any], draws: Mapping[str, Any]) -> list[Any]:
    """With the reference's random numbers in place of ours, all else can be compared."""

    def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
        name = node.meta.get(VALUE, "")
        return substitute(run(), draws[name]) if name in draws else run()

    return run_stepwise(module, feeds, watch)


def trace(
    module: OnnxModule,
    feeds: Mapping[str, Any],
    theirs: Mapping[str, Any],
    random: Container[str],
    tolerance: float | None,
) -> list[Step]:
    inherited = _differences(module, feeds, theirs, random, forced=False)
    steps = []
    for node, (own, dtypes) in _differences(module, feeds, theirs, random, forced=True).items():
        origins = origins_of(node)
        ops = " ".join(origin.op for origin in origins)
        limit = tolerance or (
            tolerances.QUANTIZED if tolerances.rounds_activations(ops) else tolerances.of_dtypes(dtypes)
        )
        steps.append(
            Step(
                node.meta[VALUE],
                tuple(origin.name or origin.output for origin in origins),
                describe(node),
                own,
                inherited[node][0] if node in inherited else Difference(float("inf"), flaw="not reached"),
                limit,
                bool(tolerances.NOISY_AT_ZERO.search(ops)),
            )
        )
    return steps


def _differences(
    module: OnnxModule, feeds: Mapping[str, Any], theirs: Mapping[str, Any], random: Container[str], forced: bool
) -> dict[fx.Node, tuple[Difference, list[torch.dtype]]]:
    """For each node that computes a value of the reference: how far it is, and the dtypes that it worked in."""
    found: dict[fx.Node, tuple[Difference, list[torch.dtype]]] = {}
    dtypes: dict[fx.Node, torch.dtype] = {}

    def watch(node: fx.Node, run: Callable[[], Any]) -> Any:
        ours, name = run(), node.meta.get(VALUE, "")
        if isinstance(ours, Tensor):
            dtypes[node] = ours.dtype
        is_copy = any(source.meta.get(VALUE) == name for source in node.all_input_nodes)
        if name not in theirs or is_copy or node.op == "placeholder":
            return ours
        difference = compare(to_numpy(ours), theirs[name], rounded=True, values=name not in random)
        found[node] = difference, [dtypes[each] for each in (node, *node.all_input_nodes) if each in dtypes]
        return substitute(ours, theirs[name]) if forced or name in random else ours

    try:
        run_stepwise(module, feeds, watch)
    except (IndexError, RuntimeError, ValueError):
        # After a fault, sizes that came from data may no longer fit. The nodes so far hold the answer.
        if not found:
            raise
    return found
