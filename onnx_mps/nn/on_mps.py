"""What a module does around its work on mps: check the system, take the lock, and explain late errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from onnx_mps.analysis.lookups import likely_cause
from onnx_mps.mps.devices import require_usable_mps, torch_fits_macos
from onnx_mps.mps.workarounds import late_errors
from onnx_mps.mps.workarounds.threads import device_lock, using_device

if TYPE_CHECKING:
    from onnx_mps.nn.kept import KeptGraph


def moving(function: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
    """The context for applying `function` to a module's tensors, as `.to()` does."""
    # Only its result tells where the function leads. A tensor without elements gives the device no work.
    if not torch_fits_macos() and function(torch.empty(0, device="cpu")).is_mps:
        require_usable_mps()
    return device_lock


def running(kept: KeptGraph, device: torch.device) -> AbstractContextManager[object]:
    """The context for a call of a whole model."""
    on_mps = device.type == "mps"
    if on_mps and not torch.compiler.is_compiling():
        late_errors.watch(kept, _likely_cause)
    return using_device(on_mps)


@contextmanager
def reading_results(device: torch.device) -> Iterator[None]:
    """The context for bringing a model's results to the host, which is when a bad index shows."""
    try:
        with using_device(device.type == "mps"):
            yield
    except RuntimeError as error:
        if explained := late_errors.explained(error):
            raise explained from error
        raise


def _likely_cause(kept: KeptGraph, index: int, size: int) -> str | None:
    return likely_cause(kept.graph(), index, size)
