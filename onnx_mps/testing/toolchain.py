"""Runs g++, and keeps what it builds in a cache that concurrent processes can share."""

import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

STANDARD = "-std=c++20"


def run_compiler(arguments: Sequence[str | Path], source: str = "") -> str:
    """Give `source` to g++ and return what it prints. Its complaints are raised as SyntaxError."""
    if shutil.which("g++") is None:
        raise RuntimeError("the virtual mps device needs a C++ compiler: install g++ (version 12 or newer)")
    done = subprocess.run(["g++", *arguments], input=source, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SyntaxError(done.stderr)
    return done.stdout


def cached(name: str, depends_on: Sequence[str | Path], write: Callable[[Path], object]) -> Path:
    """The file that `write` makes, made only once for each content of `depends_on`."""
    import fcntl  # not on Windows, where this package must still import

    digest = hashlib.sha256(platform.machine().encode())
    for item in depends_on:
        digest.update(item.encode() + b"\0" if isinstance(item, str) else item.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-mps" / "testing"
    path = folder / f"{digest.hexdigest()[:24]}-{name}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                draft = Path(f"{path}.draft")
                write(draft)
                draft.replace(path)
    return path


def build(name: str, source: str, flags: Sequence[str], depends_on: Sequence[str | Path] = ()) -> Path:
    """Compile and link C++ source, or find it already built."""
    arguments = [STANDARD, "-x", "c++", "-", "-x", "none", *flags]
    return cached(name, [source, *flags, *depends_on], lambda path: run_compiler([*arguments, "-o", path], source))
