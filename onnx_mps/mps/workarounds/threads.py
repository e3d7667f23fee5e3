"""One lock for all use of the device, since two threads that use it at once abort the process."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch

from onnx_mps.torch_internals import is_in_backward

#: Modules hold it while they run on mps or move there. Hold it around your own mps work in a threaded program.
device_lock = threading.RLock()


class _Thread(threading.local):
    """depth: how many calls of modules this thread is in. memo: results that those calls may reuse."""

    def __init__(self) -> None:
        self.depth = 0
        self.memo: dict[Any, Any] = {}


_THREAD = _Thread()


class _Pass:
    """A call of a module, with the calls of its blocks."""

    def __enter__(self) -> None:
        _THREAD.depth += 1

    def __exit__(self, *error: object) -> None:
        _THREAD.depth -= 1
        if _THREAD.depth == 0:
            _THREAD.memo.clear()


class _LockedPass(_Pass):
    def __enter__(self) -> None:
        device_lock.acquire()
        _Pass.__enter__(self)

    def __exit__(self, *error: object) -> None:
        _Pass.__exit__(self)
        device_lock.release()


_PASS, _LOCKED_PASS, _NOTHING = _Pass(), _LockedPass(), contextlib.nullcontext()


def using_device(on_mps: bool) -> contextlib.AbstractContextManager[None]:
    """The context to run a module in. On other devices it takes no lock, so threads run in parallel there."""
    # Autograd's own thread runs checkpointed blocks again, while the thread that waits for it may hold the lock.
    if torch.compiler.is_compiling() or is_in_backward():
        return _NOTHING
    return _LOCKED_PASS if on_mps else _PASS


def memo_of_pass() -> dict[Any, Any]:
    """A dictionary that lasts until the outermost module call returns. Outside a call it is a new one each time."""
    return _THREAD.memo if _THREAD.depth else {}
