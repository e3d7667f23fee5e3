import pytest


@pytest.fixture(autouse=True)
def virtual_device_only(virtual_device, counts):
    """These tests are about the stand-ins, so they skip where the accelerator is real."""
