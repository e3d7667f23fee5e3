"""Options about what the command runs on: `--version`, and the device `virtual-mps`."""

from __future__ import annotations

import platform
from importlib import metadata

import typer

from onnx_mps.errors import OnnxMpsError
from onnx_mps.tools.cli.terminal import working

VIRTUAL = "virtual-mps"


def show_version(wanted: bool) -> None:
    """Print the packages' versions and exit.

    It imports none of the packages, so it works where one of them is broken.
    """
    if not wanted:
        return
    ours, *others = (f"{name} {_version_of(name)}" for name in ("onnx-mps", "torch", "onnx", "onnxruntime"))
    system = f"macOS {platform.mac_ver()[0]}" if platform.system() == "Darwin" else platform.system()
    print(f"{ours} ({', '.join(others)}, Python {platform.python_version()}, {system} {platform.machine()})")
    raise typer.Exit


def _version_of(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def resolve_device(name: str | None) -> str | None:
    """torch's name for a device. Once the virtual device is installed, it is called mps."""
    if name != VIRTUAL:
        return name
    with working() as progress:
        progress("preparing the virtual device")
        from onnx_mps.testing import install_virtual_mps

        try:
            install_virtual_mps()
        except RuntimeError as error:
            raise OnnxMpsError(f"The device {VIRTUAL!r} cannot be used: {error}.") from error
    typer.echo("Here mps is the virtual device: it computes on the CPU, so its times say nothing of a Mac.", err=True)
    return "mps"


def resolve_devices(names: list[str] | None) -> list[str | None]:
    return [resolve_device(name) for name in names or ()]
