"""Python environments for packages whose pins clash with ours. They are built once, beside the zoo's models."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.zoo import ZOO_DIR

ROOT = Path(__file__).parents[2]
# Other libraries import these whenever they find them, which fails beside an older transformers.
_NOT_SHARED = ("datasets", "diffusers", "kernels", "peft", "timm")


def python_with(*requirements):
    """The interpreter of an environment that has the requirements, and takes all else, such as torch, from this one."""
    folder = ZOO_DIR / "_environments" / "+".join(requirements)
    python, finished = folder / "bin" / "python", folder / "finished"
    if not finished.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (shared := folder / "shared").mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if not entry.name.startswith(_NOT_SHARED):
                (shared / entry.name).symlink_to(entry)
        (packages / "shared.pth").write_text(str(shared))
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *requirements], check=True)
        finished.touch()
    return python


def run(python, *arguments):
    """Run it on this checkout, and give what it printed."""
    process = subprocess.run(
        [python, *arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout
