"""One suite for every device present. torch allows one accelerator a process, so that is cpu and one other."""

import collections
import gc
import os

import pytest
import torch

from tests.support import exporter_caches
from tests.support.devices import ACCELERATOR, COUNTS

torch.backends.cudnn.allow_tf32 = False
# Or Ultralytics looks for a network, and installs packages.
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow all but every n-th case of a sweep. An odd n still reaches both devices and both exporters."""
    seen = collections.Counter()
    for item in items:
        sweep = item.get_closest_marker("sweep")
        if sweep and not (item.get_closest_marker("slow") or item.get_closest_marker("download")):
            test = item.path, item.originalname
            if seen[test] % sweep.kwargs["every"]:
                item.add_marker(pytest.mark.slow)
            seen[test] += 1


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # Each worker takes a long stretch of tests, so that few of the models that a file caches are built twice.
        if config.option.dist == "load":
            config.option.dist = "worksteal"
        # Workers that each start a thread per core mostly wait for each other. They and their children inherit these.
        for library in ("OMP", "MKL", "OPENBLAS", "RAYON", "ORT_INTRA_OP"):
            os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    gc.set_threshold(20_000)  # by default it looks for garbage after every 700 new objects


def pytest_collection_finish():
    exporter_caches.install()
    freeze_garbage_collector()


def freeze_garbage_collector():
    """The libraries and the collected tests live to the end, so Python's garbage collector need not walk them."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Nor need it walk what a finished file has imported or cached."""
    if nextitem and nextitem.path != item.path:
        freeze_garbage_collector()


def pytest_unconfigure():
    gc.unfreeze()  # or native libraries report their objects as leaks at exit


@pytest.fixture(params=["cpu", ACCELERATOR])
def device(request):
    return request.param


@pytest.fixture
def accelerator():
    return ACCELERATOR


@pytest.fixture
def mps_device():
    """For a test of what happens on mps alone, be it real or virtual."""
    if ACCELERATOR != "mps":
        pytest.skip("needs the mps device")


@pytest.fixture
def virtual_device():
    """For a test of the virtual device itself, or of a fault that only it can be made to show."""
    if COUNTS is None:
        pytest.skip("needs the virtual mps device")


class Uncounted:
    """Stands for the counts on a real device. It is false, and a look at a count skips the rest of the test."""

    def __bool__(self):
        return False

    def clear(self):
        pass

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip("ran up to its counts, which only the virtual mps device keeps")


@pytest.fixture
def counts(mps_device):
    """The work that is given to the mps device: launches, waits, memory and so on."""
    if COUNTS is None:
        return Uncounted()
    COUNTS.clear()
    return COUNTS


@pytest.fixture
def path(tmp_path):
    """Where a test saves its model."""
    return tmp_path / "tuned.onnx"
