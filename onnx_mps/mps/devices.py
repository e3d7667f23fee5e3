"""Which devices are present."""

from __future__ import annotations

import torch

from onnx_mps.errors import InputError


def present_devices() -> list[str]:
    """The best first."""
    present = {"mps": torch.backends.mps.is_available(), "cuda": torch.cuda.is_available(), "cpu": True}
    return [name for name, there in present.items() if there]


def choose_device(wanted: str | torch.device | None) -> torch.device:
    present = present_devices()
    if wanted is not None and str(wanted).partition(":")[0] not in present:
        raise InputError(f"The device {str(wanted)!r} is not present. This machine has: {', '.join(present)}.")
    try:
        return torch.empty(1, device=wanted or present[0]).device
    except RuntimeError as error:
        raise InputError(f"The device {str(wanted)!r} cannot be used: {error}") from error


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
