"""Decides for each call of a block whether compiled code stands in for its plain path."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_mps.compiler.guard import Guard
from onnx_mps.compiler.region import Region
from onnx_mps.compiler.segment import ORDINARY_ERRORS, describe_failure
from onnx_mps.mps.kernels.kernel import ShaderFallbackWarning
from onnx_mps.mps.kernels.watching import is_watched
from onnx_mps.nn.layers.dispatch import are_all_modules_watched
from onnx_mps.nn.reading import Untraceable
from onnx_mps.nn.tracing import trace

# A block keeps a trace for each of a few states, such as with its adapters on and off.
_MOST_TRACES = 4
# One that changes all the time would spend its time compiling. It gets so many traces, and one more for so many calls.
_FREE_TRACES, _CALLS_PER_TRACE = 24, 64


class _Trace(NamedTuple):
    """The compiled region for one state of a block, and the guard that recognises that state.

    Without a region, the block runs plain in it.
    """

    guard: Guard
    region: Region | None


class Compilations:
    """What has been compiled for one block: by its graph and by whether gradients are on, the latest trace first."""

    def __init__(self) -> None:
        self._traces: dict[tuple[fx.Graph | None, bool], list[_Trace]] = {}
        self._calls, self._made = 0, 0

    def forget(self) -> None:
        self._traces.clear()

    def run(
        self,
        block: nn.Module,
        graph: fx.Graph | None,
        plain: Callable[..., Any],
        inputs: Sequence[Any],
        device: torch.device,
    ) -> Any:
        traces = self._traces.setdefault((graph, torch.is_grad_enabled()), [])
        weights = self._bring_up_to_date(traces, block, graph, len(inputs), device)
        if weights is None or (region := traces[0].region) is None or region.inputs != len(inputs):
            return plain(block, *inputs)
        try:
            return region.run(inputs, weights)
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except ORDINARY_ERRORS as error:
            failure = describe_failure(error)
        # The plain path tells which node cannot take these inputs. If it has no complaint, the fault is the compiler's.
        result = plain(block, *inputs)
        traces[0] = traces[0]._replace(region=None)
        warnings.warn(failure, ShaderFallbackWarning, stacklevel=2)
        return result

    def _bring_up_to_date(
        self, traces: list[_Trace], block: nn.Module, graph: fx.Graph | None, inputs: int, device: torch.device
    ) -> list[Tensor] | None:
        """Put the trace of the block's present state first, and give its weights. None if it gets no trace now."""
        self._calls += 1
        for index, (guard, _) in enumerate(traces):
            if (weights := guard.weights(block)) is not None:
                traces.insert(0, traces.pop(index))
                return weights
        traces[:] = [each for each in traces[: _MOST_TRACES - 1] if each.region]
        for others in self._traces.values():
            others[:] = [each for each in others if each.guard.has_same_modules(block)]
        if self._made >= _FREE_TRACES + self._calls // _CALLS_PER_TRACE:
            return None
        guard, region = Guard(block), None
        try:
            nodes, blocks = trace(block, graph, inputs, guard)
        except Untraceable:
            pass
        else:
            region, self._made = Region(nodes, inputs, device), self._made + 1
            # What the blocks inside have compiled for themselves is of no more use, and may hold layers that are gone.
            for inner in blocks:
                inner._onnx_compiled.forget()  # type: ignore[union-attr, operator]
        traces.insert(0, _Trace(guard, region))
        return guard.finish()


def run(block: Any, graph: fx.Graph | None, plain: Callable[..., Any], on_device: Any, *inputs: Any) -> Any:
    """Call `plain(block, *inputs)`, or compiled code in its place where there can be some.

    `plain` runs the block's graph, or without a graph its children in turn.

    on_device: a tensor that shows where the block runs. Only mps has compiled code.
    """
    if not getattr(on_device, "is_mps", False) or is_watched(inputs) or are_all_modules_watched():
        return plain(block, *inputs)
    if block._onnx_compiled is None:
        return plain(block, *inputs)
    return block._onnx_compiled.run(block, graph, plain, inputs, on_device.device)
