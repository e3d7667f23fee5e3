"""Where the command runs: versions, the virtual device, and a torch that does not fit the system."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from packaging.requirements import Requirement
from typer.testing import CliRunner

from onnx_mps import OnnxMpsError
from onnx_mps.mps.devices import choose_device
from onnx_mps.testing import presenting
from onnx_mps.tools.cli.commands import app
from tests.support.graphs import node_model


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert result.exit_code == 0
    assert result.stdout.startswith("onnx-mps ") and f"torch {torch.__version__[:4]}" in result.stdout


@pytest.mark.long
def test_the_command_line_installs_the_virtual_device(virtual_device, path):
    onnx.save(node_model("Relu", [np.ones(3, np.float32)])[0], path)
    command = [sys.executable, "-m", "onnx_mps", "run", path, "--device", "virtual-mps", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["device"] == "mps:0" and "virtual device" in done.stderr


@pytest.mark.parametrize(("darwin", "allowed"), [("23.6.0", False), ("24.1.0", True), ("25.0.0", True)])
def test_macos_14_is_kept_on_torch_2_14(darwin, allowed):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    mac = {"sys_platform": "darwin", "platform_version": f"Darwin Kernel Version {darwin}: Mon Jul 29; root:xnu"}
    applying = [r for r in map(Requirement, project["dependencies"]) if r.name == "torch" and r.marker.evaluate(mac)]
    assert all("2.14.1" in r.specifier for r in applying)
    assert all("2.16.0" in r.specifier for r in applying) == allowed


def test_torch_2_15_on_macos_14_is_refused(virtual_device):
    with presenting(torch="2.15", macos="14.6"):
        for wanted in ("mps", None):
            with pytest.raises(OnnxMpsError, match=r"needs macOS 15.*torch<2\.15"):
                choose_device(wanted)
        assert choose_device("cpu").type == "cpu"
    for versions in ({"torch": "2.14", "macos": "14.6"}, {"torch": "2.15", "macos": "15.0"}):
        with presenting(**versions):
            assert choose_device(None).type == "mps"
