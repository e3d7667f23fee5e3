"""One lock for all use of the device, since two threads that use it at once abort the process."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch

#: Modules hold it while they run on mps or move there. Hold it around your own mps work in a threaded program.
device_lock = threading.RLock()


class _Pass:
    """A call of a module on mps, with the calls of its blocks. It holds the lock, and results that it may reuse."""

    def __init__(self) -> None:
        self.depth = 0
        self.thread: int | None = None
        self.memo: dict[Any, Any] = {}

    def __enter__(self) -> None:
        device_lock.acquire()
        self.depth += 1
        self.thread = threading.get_ident()

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.thread = None
            self.memo.clear()
        device_lock.release()


_PASS = _Pass()
_NOTHING = contextlib.nullcontext()


def using_device(on_mps: bool) -> contextlib.AbstractContextManager[None]:
    """The context to run a module in. On other devices it does nothing, so threads run in parallel there."""
    if not on_mps or torch.compiler.is_compiling():
        return _NOTHING
    # Autograd's own thread runs checkpointed blocks again, while the thread that waits for it may hold the lock.
    in_backward = torch._C._current_graph_task_id() != -1
    return _NOTHING if in_backward else _PASS


def memo_of_pass() -> dict[Any, Any]:
    """A dictionary that lasts until the outermost module call returns. Outside a call it is a new one each time."""
    return _PASS.memo if _PASS.thread == threading.get_ident() else {}
