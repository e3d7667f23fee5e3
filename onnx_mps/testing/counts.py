"""The tally of work given to the virtual device."""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from onnx_mps.mps.kernels.kernel import PROBE_THREAD

_COUNTERS = ("launches", "waits", "uploads", "bytes_moved", "flops")
# Seconds on a Mac, as reported in https://github.com/pytorch/pytorch/issues/148219 and 152199.
_METAL_LAUNCH, _GRAPH_LAUNCH, _WAIT = 7e-6, 20e-6, 200e-6


class Counts:
    """What was asked of the device since `clear()`. Each Counter is by operator or shader name.

    A shader's check of itself is left out. It happens once in a process, so counts would depend on what ran before.
    """

    def __init__(self) -> None:
        self._counters: dict[str, Counter[Any]] = defaultdict(Counter)
        self._peak_memory = 0

    def __repr__(self) -> str:
        return f"Counts({', '.join(f'{name}={self._counters[name]}' for name in _COUNTERS)})"

    @property
    def launches(self) -> Counter[str]:
        """Kernels put on the device's queue."""
        return self._counter("launches")

    @property
    def waits(self) -> Counter[str]:
        """Reads that stall the host until the queue is empty."""
        return self._counter("waits")

    @property
    def uploads(self) -> Counter[str]:
        """Copies from the CPU."""
        return self._counter("uploads")

    @property
    def bytes_moved(self) -> Counter[str]:
        """Bytes that the kernels read and write, if each touches every operand once."""
        return self._counter("bytes_moved")

    @property
    def flops(self) -> Counter[str]:
        """Multiplications and additions in torch's matrix products, convolutions and fused attention."""
        return self._counter("flops")

    @property
    def graphs(self) -> Counter[Hashable]:
        """Calls that reach MPSGraph in torch 2.16, by operator, types and sizes. A Mac compiles and keeps each key."""
        return self._counter("graphs")

    @property
    def peak_memory(self) -> int:
        """The most bytes that tensors on the device held at once, including those from before `clear()`."""
        self.note_memory()
        return self._peak_memory

    def host_seconds(self) -> float:
        """A model of the least time that a Mac's host needs for these launches and waits."""
        graphs = self.graphs.total()
        return (self.launches.total() - graphs) * _METAL_LAUNCH + graphs * _GRAPH_LAUNCH + self.waits.total() * _WAIT

    def clear(self) -> None:
        """Start counting afresh."""
        for counter in self._counters.values():
            counter.clear()
        self._peak_memory = torch.mps.current_allocated_memory()

    def note_memory(self) -> None:
        """Update the peak of memory. The device calls this while a kernel's operands and results are all alive."""
        if not _is_probing():
            self._peak_memory = max(self._peak_memory, torch.mps.current_allocated_memory())

    def _counter(self, name: str) -> Counter[Any]:
        return Counter() if _is_probing() else self._counters[name]


def _is_probing() -> bool:
    return threading.current_thread().name.startswith(PROBE_THREAD)


COUNTS = Counts()
