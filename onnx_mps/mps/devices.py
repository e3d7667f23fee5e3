"""Which devices are present, and whether they can be used."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.mps.workarounds.faults import current_system

_CLOCKS: dict[str, Callable[[], float]] = {}


def present_devices() -> list[str]:
    """The names of the devices that are present, the best first."""
    present = {"mps": torch.backends.mps.is_available(), "cuda": torch.cuda.is_available(), "cpu": True}
    return [name for name, there in present.items() if there]


def torch_fits_macos() -> bool:
    """Whether the installed torch can use the GPU on this version of macOS.

    From 2.15 torch needs macOS 15 for mps. On macOS 14 it still offers the device, and is likely to abort.
    """
    if current_system().torch < (2, 15) or not torch.backends.mps.is_available():
        return True
    return torch.backends.mps.is_macos_or_newer(15, 0)


def require_usable_mps() -> None:
    """Raise an error if torch is too new for this version of macOS. Call it before the first use of the device."""
    if not torch_fits_macos():
        raise OnnxMpsError(
            f"torch {torch.__version__} needs macOS 15 or newer to use the Apple GPU, and would probably crash on this "
            "system. Update macOS, or run: pip install 'torch<2.15'. Until then, the device \"cpu\" works."
        )


def choose_device(wanted: str | torch.device | None) -> torch.device:
    present = present_devices()
    if wanted is not None and str(wanted).partition(":")[0] not in present:
        raise InputError(f"The device {str(wanted)!r} is not present. This machine has: {', '.join(present)}.")
    if str(wanted or present[0]).startswith("mps"):
        require_usable_mps()
    try:
        return torch.empty(1, device=wanted or present[0]).device
    except RuntimeError as error:
        raise InputError(f"The device {str(wanted)!r} cannot be used: {error}") from error


def clock_of(device: str) -> Callable[[], float]:
    """The clock, in seconds, by which work on this type of device is timed."""
    return _CLOCKS.get(device, time.perf_counter)


def assume_clock(device: str, clock: Callable[[], float]) -> None:
    """Time a device by another clock. The virtual device's own speed says nothing about a Mac's."""
    _CLOCKS[device] = clock


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
