"""Runs a graph as a row of segments, and compiles a segment wherever none fits the inputs.

A segment ends before a node that autograd has to follow itself, or that needs to know a tensor which an operator
without a rule has made. So all that a segment assumes can be checked on its inputs, before it launches anything.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

import onnx_mps.compiler.rules  # noqa: F401  (it registers them)
from onnx_mps.compiler.graph import Node
from onnx_mps.compiler.segment import Compiled, Segment, Values, conditions_of, plain_function
from onnx_mps.compiler.symbols import Symbols, Unsupported
from onnx_mps.compiler.translation import Translation

# Where a node has met this many kinds of input, further kinds run plain.
_MOST_VARIANTS = 24
# With less work than this, torch's own operators do as well. Entering autograd costs about a launch each way.
_LEAST_WORK, _LEAST_WORK_WITH_GRADIENTS = 2, 3


class Region:
    """The graph of a block, with the segments that have been compiled for it.

    nodes: the inputs first. The last one gives the block's result.
    """

    def __init__(self, nodes: Sequence[Node], inputs: int, device: torch.device) -> None:
        self.nodes, self.inputs, self.device = nodes, inputs, device
        for slot, node in enumerate(nodes):
            node.slot = slot
            for each in node.inputs:
                each.users.append(node)
        self._segments: dict[Any, dict[int, list[Segment]]] = defaultdict(lambda: defaultdict(list))

    def run(self, inputs: Sequence[Any], weights: list[Tensor]) -> Any:
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        segments = self._segments[torch.is_grad_enabled(), autocast]
        values, slot, end = dict(enumerate(inputs)), self.inputs, len(self.nodes)
        while slot < end:
            for segment in segments[slot]:
                if (sizes := segment.fits(values)) is not None:
                    break
            else:
                is_full = len(segments[slot]) >= _MOST_VARIANTS
                segment = self._rest(slot) if is_full else self._compile(slot, values, weights)
                segments[slot].append(segment)
                sizes = segment.fits(values)
            assert sizes is not None
            segment.run(values, weights, sizes)
            slot = segment.end
        return values[end - 1]

    def _rest(self, start: int) -> Segment:
        return Segment(conditions_of(Symbols()), plain_function(self.nodes[start:]), len(self.nodes))

    def _compile(self, start: int, values: Values, weights: list[Tensor]) -> Segment:
        translation = Translation(values, weights, self.device)
        count = translation.translate(self.nodes[start:-1])
        nodes = self.nodes[start : start + max(count, 1)]
        run = None
        if count and translation.work >= (_LEAST_WORK_WITH_GRADIENTS if translation.leaves else _LEAST_WORK):
            with suppress(Unsupported):  # a shader has failed its probe, or is beyond Metal's limits
                run = Compiled(translation, nodes).run
        return Segment(conditions_of(translation.symbols), run or plain_function(nodes), start + len(nodes))
