"""One suite for every device present. torch allows one accelerator a process, so that is cpu and one other."""

import os

import pytest
import torch

from tests.support.devices import ACCELERATOR, COUNTS

# Parallel workers that each start a thread per core mostly wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
# Or Ultralytics looks for a network, and installs packages.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")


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
