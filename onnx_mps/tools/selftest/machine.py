"""What a report says about the machine: its chip, system and packages, and nothing about its owner."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_PACKAGES = ("onnx-mps", "torch", "onnx", "onnxruntime", "numpy")
# These change what the MPS backend computes, or where.
_SETTINGS = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL",
             "PYTORCH_MPS_METAL_VERSION", "PYTORCH_MPS_HIGH_WATERMARK_RATIO")  # fmt: skip
_FOLDERS_OF_PATH = re.compile(r"(?<![\w/:.\])])(?:/[^\s/'\"]+)+/")


def describe_machine() -> dict[str, str]:
    facts = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    facts["Python"] = platform.python_version()
    if sys.platform == "darwin":
        facts["system"] = f"macOS {platform.mac_ver()[0]} ({_sysctl('kern.osversion')}) {platform.machine()}"
        # Several faults show on one generation of Apple's chips only.
        facts["chip"] = _sysctl("machdep.cpu.brand_string")
        facts["memory"] = f"{int(_sysctl('hw.memsize') or 0) / 2**30:.0f} GiB"
    else:
        facts["system"], facts["chip"] = platform.system(), platform.machine()
    return facts | {name: os.environ[name] for name in _SETTINGS if name in os.environ}


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def without_paths(text: str) -> str:
    """The text with each path cut down to its last part, since folders are named after people and their work."""
    # Known folders go first, because their names may hold spaces.
    known = {str(Path.home()), os.getcwd(), sys.prefix, *filter(os.path.isabs, sys.path)} - {"/"}
    for folder in sorted(known, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(folder)}(?!\w)", "/folder", text)
    return _FOLDERS_OF_PATH.sub("", text)
