"""The self-test, which compares every Metal kernel, a sweep of operators and a few whole models with the CPU.

A failed assertion in Metal aborts the process. So the checks run in a child, and in a new one after each that ends it.
"""

from __future__ import annotations

import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from dataclasses import replace
from importlib import metadata
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import torch

from onnx_mps.errors import InputError, OnnxMpsError
from onnx_mps.mps.devices import choose_device
from onnx_mps.mps.workarounds.faults import current_system
from onnx_mps.testing import presenting
from onnx_mps.testing.device.install import is_installed
from onnx_mps.tools.selftest.checks import plan
from onnx_mps.tools.selftest.report import Check, SelftestReport

__all__ = ["Check", "SelftestReport", "run_selftest"]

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
    start, versions = time.perf_counter(), _describe_machine()
    checks: list[Check] = []
    while len(checks) < len(jobs):
        with closing(_messages_of_child(str(target), only, len(checks), virtual)) as messages:
            if isinstance(greeting := next(messages), Check):
                checks.append(greeting)
                break
            versions |= greeting
            for job in jobs[len(checks) :]:
                if progress:
                    progress(len(checks), len(jobs), str(job))
                if (check := next(messages)).crashed:
                    checks.append(job.result(problem=check.problem, crashed=True))
                    break
                checks.append(check)
    checks = [replace(check, problem=check.problem and without_paths(check.problem)) for check in checks]
    name = "virtual-mps" if virtual else str(target)
    return SelftestReport(name, versions, tuple(checks), time.perf_counter() - start)


def _messages_of_child(*order: Any) -> Generator[Any, None, None]:
    """What a new process sends as it runs `_serve`. If it ends or hangs, a crashed `Check` says how."""
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            ours.send(order)
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({theirs.fileno()})"],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        try:
            while ours.poll(PATIENCE_SECONDS):
                yield ours.recv()
            ending = f"hung for {PATIENCE_SECONDS} s"
        except (EOFError, ConnectionError):
            code = child.wait()
            ending = f"ended by {signal.Signals(-code).name}" if code < 0 else f"ended with status {code}"
        finally:
            child.kill()
            child.wait()
        log.seek(0)
        printed = without_paths(log.read().decode(errors="replace")).strip()[-_LAST_WORDS:]
    yield Check("device", "first use", "", problem=f"The process {ending}. {printed}".strip(), crashed=True)


def _serve(descriptor: int) -> None:
    """Do the child's work: send what the device is, or why it cannot be used, and then the result of each check."""
    parent = Connection(descriptor)
    name, only, first, virtual = parent.recv()
    versions = ["{}.{}".format(*version) for version in virtual or ()]
    with presenting(torch=versions[0], macos=versions[1]) if virtual else nullcontext():
        try:
            device = choose_device(name)
        except OnnxMpsError as error:
            parent.send(Check("device", "first use", "", problem=str(error)))
            return
        if device.type == "mps":
            parent.send({"GPU": torch.backends.mps.get_name()})
        else:
            parent.send({"GPU": torch.cuda.get_device_name(device)} if device.type == "cuda" else {})
        for job in plan(device, only)[first:]:
            parent.send(job.run(device))


def _describe_machine() -> dict[str, str]:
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
