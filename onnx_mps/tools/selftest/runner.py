"""Runs the self-test in a child process, and in a new one after each check that ends it.

A failed assertion in Metal aborts the process, so this one never uses the device itself.
"""

from __future__ import annotations

import json
import os
import platform
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.mps.workarounds.faults import current_system
from onnx_mps.testing.device.install import is_installed
from onnx_mps.tools.selftest.checks import plan
from onnx_mps.tools.selftest.report import Check, SelftestReport

# A check that takes longer than this has hung.
PATIENCE_SECONDS = 300
_LAST_WORDS = 1500

Progress = Callable[[int, int, str], None]
_PACKAGES = ("onnx-mps", "torch", "onnx", "onnxruntime", "numpy")
# These change what the MPS backend computes, or where.
_SETTINGS = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL",
             "PYTORCH_MPS_METAL_VERSION", "PYTORCH_MPS_HIGH_WATERMARK_RATIO")  # fmt: skip
_FOLDERS_OF_PATH = re.compile(r"(?<![\w/:.\])])(?:/[^\s/'\"]+)+/")


def run_selftest(
    device: torch.device | str | None = None, progress: Progress | None = None, only: str = ""
) -> SelftestReport:
    """Compare `device`, by default mps, with the CPU. A shader that its twin would replace is a failure.

    progress: `progress(done, total, name)` is called before each check.
    only: run just the checks whose names contain this.
    """
    target = torch.device(device or "mps")
    if not torch.get_device_module(target).is_available():
        raise OnnxMpsError(f"PyTorch finds no {target.type} device on this machine, so there is nothing to test on it.")
    jobs = plan(target, only)
    if not jobs:
        raise InputError(f"No check has {only!r} in its name.")
    virtual = current_system() if target.type == "mps" and is_installed() else None
    start, versions = time.perf_counter(), describe_machine()
    checks: list[Check] = []
    while len(checks) < len(jobs):
        with _Child({"device": str(target), "only": only, "first": len(checks), "virtual": virtual}) as child:
            greeting = child.receive()
            if greeting is None or "problem" in greeting:
                problem = greeting["problem"] if greeting else child.last_words()
                checks.append(Check("device", "first use", "", problem=problem, crashed=greeting is None))
                break
            versions |= greeting
            for job in jobs[len(checks) :]:
                if progress:
                    progress(len(checks), len(jobs), str(job))
                if (result := child.receive()) is None:
                    checks.append(job.result(problem=child.last_words(), crashed=True))
                    break
                checks.append(Check(**result))
    checks = [replace(check, problem=check.problem and without_paths(check.problem)) for check in checks]
    name = "virtual-mps" if virtual else str(target)
    return SelftestReport(name, versions, tuple(checks), time.perf_counter() - start)


class _Child:
    """A process that runs `worker.py`, and the messages that it sends."""

    def __init__(self, order: dict[str, Any]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed on exit)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "onnx_mps.tools.selftest.worker", json.dumps(order)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()
        self._hung = False

    def __enter__(self) -> _Child:
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _read(self, pipe: Any) -> None:
        with pipe:
            for line in pipe:
                if line.startswith(b"{") and line.endswith(b"}\n"):  # a library may print as it is imported
                    self._lines.put(line)
        self._lines.put(b"")

    def receive(self) -> dict[str, Any] | None:
        """The next message, or None if the process has ended or hung."""
        try:
            line = self._lines.get(timeout=PATIENCE_SECONDS)
        except queue.Empty:
            self._hung = True
            self._process.kill()
            return None
        return json.loads(line) if line else None

    def last_words(self) -> str:
        """How the process ended, and the end of what it printed."""
        code = self._process.wait()
        ending = f"ended by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        self._log.seek(0)
        printed = without_paths(self._log.read().decode(errors="replace")).strip()[-_LAST_WORDS:]
        return f"The process {f'hung for {PATIENCE_SECONDS} s' if self._hung else ending}. {printed}".strip()


def describe_machine() -> dict[str, str]:
    """The machine's chip, system and packages, and nothing about its owner."""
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
