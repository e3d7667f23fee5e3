"""One lock for all use of the device, since two threads that use it at once abort the process."""

from __future__ import annotations

import contextlib
import threading

import torch

from onnx_mps.torch_internals import is_in_backward

#: Modules hold it while they run on mps or move there. Hold it around your own mps work in a threaded program.
device_lock = threading.RLock()
_NOTHING = contextlib.nullcontext()


def using_device(on_mps: bool) -> contextlib.AbstractContextManager[object]:
    """The context to run a module in. On other devices it takes no lock, so threads run in parallel there."""
    # Autograd's own thread runs checkpointed blocks again, while the thread that waits for it may hold the lock.
    if torch.compiler.is_compiling() or is_in_backward():
        return _NOTHING
    return device_lock if on_mps else _NOTHING
