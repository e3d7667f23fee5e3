"""The accelerator of this process: CUDA, mps, or else the virtual mps device, which importing this installs."""

import contextlib

import torch

from onnx_mps.testing import install_virtual_mps, presenting

ACCELERATOR = "cuda" if torch.cuda.is_available() else "mps"

COUNTS = None if ACCELERATOR == "cuda" or torch.backends.mps.is_available() else install_virtual_mps()


def presenting_if_virtual(**versions):
    """Meanwhile the virtual device has the faults of these versions. A real device stays as it is."""
    return presenting(**versions) if COUNTS else contextlib.nullcontext()
