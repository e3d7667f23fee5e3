"""`onnx-mps exec`: another program, run as `python` would run it, with onnxruntime patched."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from onnx_mps.errors import InputError
from onnx_mps.integrations.onnxruntime.patching import patch_onnxruntime


def prepare(script: Path, device: str | None) -> None:
    """Patch onnxruntime for a script.

    The patch is never undone, since the program's threads and exit handlers outlive its last line.
    """
    if not script.is_file():
        raise InputError(f"{str(script)!r} is not a file. Pass the path of a Python script.")
    patch_onnxruntime(device)


def run_script(script: Path, arguments: Sequence[str]) -> None:
    sys.argv[:] = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    runpy.run_path(str(script), run_name="__main__")
