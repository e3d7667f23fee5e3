"""One suite for every device present. torch allows one accelerator a process, so that is cpu and one other."""

import os

import pytest
import torch

from onnx_mps.testing import install_virtual_mps

ACCELERATOR = "cuda" if torch.cuda.is_available() else "mps"
COUNTS = None if ACCELERATOR == "cuda" or torch.backends.mps.is_available() else install_virtual_mps()

# Parallel workers that each start a thread per core mostly wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(params=["cpu", ACCELERATOR])
def device(request):
    return request.param


@pytest.fixture
def accelerator():
    return ACCELERATOR


@pytest.fixture
def counts():
    """Launches, waits and uploads on the virtual mps device."""
    if COUNTS is None:
        pytest.skip("only the virtual mps device counts its work")
    COUNTS.clear()
    return COUNTS


@pytest.fixture
def path(tmp_path):
    """Where a test saves its model."""
    return tmp_path / "tuned.onnx"
