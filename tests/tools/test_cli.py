import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from onnx_mps.tools.cli.commands import app
from tests.support.graphs import run_onnxruntime
from tests.support.tool_models import X, stack


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(stack(), "model.onnx")
    onnx.save(stack("Sigmoid"), "other.onnx")
    onnx.save(stack("Wobble"), "unknown.onnx")
    np.save("x.npy", X)
    np.save("flat.npy", X[0])
    np.savez("named.npz", x0=X)
    np.savez("unnamed.npz", X)
    np.savez("misnamed.npz", x=X)
    (tmp_path / "[red]page.onnx").write_text("<html>")


def cli(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onnx_mps", "--help"], capture_output=True, text=True
    )
    assert all(command in run.stdout for command in ("check", "inspect", "run", "bench", "selftest", "demo"))
    assert "torch" not in run.stderr


@pytest.mark.parametrize(
    "inputs", ["", "--dim batch=3", "-i x.npy", "-i x0=x.npy", "--inputs named.npz", "-i unnamed.npz"]
)
def test_check_agrees(inputs):
    result = cli(f"check model.onnx --json {inputs}")
    assert (result.exit_code, json.loads(result.stdout)["status"]) == (0, "agrees")


def test_check_disagrees_and_writes_the_case():
    result = cli("check model.onnx --reference other.onnx --write-case case")
    assert result.exit_code == 1
    assert "/act1" in result.stdout
    assert [node.op_type for node in onnx.load("case/model.onnx").graph.node] == ["Sigmoid"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check absent.onnx", "does not exist"),
        ("inspect [red]page.onnx", "[red]page.onnx' is an HTML page"),
        ("check unknown.onnx", "Wobble"),
        ("inspect unknown.onnx", "Wobble"),
        ("check model.onnx --reference unknown.onnx", "Unchecked"),
        ("check model.onnx --dim batch", "NAME=SIZE"),
        ("check model.onnx --dim rows=2", "'batch'"),
        ("check model.onnx --device tpu", "not present"),
        ("run model.onnx -i absent.npy", "Cannot read"),
        ("run model.onnx -i model.onnx", "not a whole .npy"),
        ("run model.onnx -i other=unnamed.npz", "names its arrays itself"),
        ("run model.onnx -i flat.npy", "rank 1"),
        ("run model.onnx -i x.npy -i x.npy", "Got 2 inputs"),
        ("bench model.onnx -i misnamed.npz", "Unknown input 'x'"),
        ("run model.onnx -o absent/out.npz", "Cannot write"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_code_2(line, message):
    result = cli(line)
    assert result.exit_code == 2
    assert message in result.output


def test_run_writes_outputs_and_replaces_nothing_unasked():
    assert cli("run model.onnx -i x.npy -o out.npz").exit_code == 0
    np.testing.assert_allclose(np.load("out.npz")["x3"], run_onnxruntime(stack(), {"x0": X})[0], atol=1e-5)
    assert cli("run model.onnx -o out.npz").exit_code == 2
    assert np.load("out.npz")["x3"].shape == (4, 16)
    assert json.loads(cli("run model.onnx -o out.npz --overwrite --json").stdout)["outputs"][0]["shape"] == [1, 16]
    assert np.load("out.npz")["x3"].shape == (1, 16)


def test_inspect_lists_nodes():
    assert "/fc2/MatMul" in cli("inspect model.onnx --nodes").stdout
    assert json.loads(cli("inspect model.onnx --json").stdout)["counts"] == {"fused": 6, "torch": 3}


def test_bench_checks_parity_and_times_every_runner(accelerator):
    result = cli("bench model.onnx --runs 3 --json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [parity["status"] for parity in report["parity"]] == ["agrees"] * 2
    assert [row["runner"] for row in report["timings"]][:3] == [
        f"onnx-mps {accelerator}",
        "onnx-mps cpu",
        "onnxruntime CPU",
    ]
    assert all(0 < row["low_ms"] <= row["median_ms"] <= row["high_ms"] for row in report["timings"][:3])
    assert len(report["slowest_nodes"]) == 6
    assert "quartiles" in cli("bench model.onnx --runs 2 --device cpu").stdout


def test_demo_runs_checks_and_trains(accelerator):
    result = cli("demo --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["parity"]["device"]) == (0, f"{accelerator}:0")
    assert report["losses"][-1] < report["losses"][0] / 2
