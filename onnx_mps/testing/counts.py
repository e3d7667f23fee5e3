"""The tally of work given to the virtual device."""

import threading
from collections import Counter

from onnx_mps.mps.kernels.kernel import PROBE_THREAD


class Counts:
    """What was asked of the device, by operator or shader name.

    A shader's check of itself is left out. It happens once in a process, so counts would depend on what ran before.
    """

    def __init__(self) -> None:
        self._counters: dict[str, Counter[str]] = {"launches": Counter(), "waits": Counter(), "uploads": Counter()}

    def __repr__(self) -> str:
        return f"Counts({', '.join(f'{name}={counter}' for name, counter in self._counters.items())})"

    @property
    def launches(self) -> Counter[str]:
        return self._counter("launches")

    @property
    def waits(self) -> Counter[str]:
        return self._counter("waits")

    @property
    def uploads(self) -> Counter[str]:
        return self._counter("uploads")

    def clear(self) -> None:
        for counter in self._counters.values():
            counter.clear()

    def _counter(self, name: str) -> Counter[str]:
        return Counter() if threading.current_thread().name.startswith(PROBE_THREAD) else self._counters[name]


COUNTS = Counts()
