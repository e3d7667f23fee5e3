"""What a Mac notices only when the host next waits for the GPU."""

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from onnx_mps.testing.device.rules import MpsRuleError

_errors: list[str] = []
_upload_sources: list[StorageWeakRef] = []


def report(message: str) -> None:
    """Record a kernel's complaint. As on a Mac, only the first one is raised."""
    if not _errors:
        _errors.append(message)


def read_later(source: Tensor) -> None:
    """Record an upload with `non_blocking=True`, which a Mac may carry out at any time up to the next wait."""
    _upload_sources.append(StorageWeakRef(source.untyped_storage()))


def wait() -> None:
    freed_early = any(source.expired() for source in _upload_sources)
    _upload_sources.clear()
    if _errors:
        raise torch.AcceleratorError(_errors.pop())
    if freed_early:
        raise MpsRuleError(
            "virtual mps: on a Mac, an earlier copy to mps with non_blocking=True can deliver wrong data, because its "
            "source was freed before this wait (https://github.com/pytorch/pytorch/issues/189690)",
            "non-blocking",
        )
