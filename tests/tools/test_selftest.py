import json
import sys
from pathlib import Path

import pytest
import torch
from rich.console import Console

from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.kernels import all_kernels
from onnx_mps.testing import presenting
from onnx_mps.tools import selftest
from onnx_mps.tools.selftest import checks, run_selftest, without_paths
from onnx_mps.tools.selftest.models import MODELS
from onnx_mps.tools.selftest.sweep import SWEEP
from tests.support.graphs import assert_matches_onnxruntime

on_mps = pytest.mark.skipif(torch.cuda.is_available(), reason="needs mps")


def rendered(report):
    console = Console(width=120)
    with console.capture() as captured:
        console.print(report)
    return captured.get()


@pytest.mark.long
def test_every_check_passes_on_a_sound_device(accelerator):
    steps = []
    report = run_selftest(accelerator, progress=lambda *step: steps.append(step))
    assert report.failures == []
    assert {check.name for check in report.checks} > {item.name for item in (*all_kernels(), *SWEEP)}
    timed = [check for check in report.checks if check.kind == "model" and check.cpu_milliseconds > 0]
    assert len(timed) == 3 * len(MODELS) + 4  # with the LoRA steps
    assert len({name for _, _, name in steps}) == len(report.checks) == steps[-1][0] + 1 == steps[-1][1]
    assert json.loads(json.dumps(report.to_dict()))["ok"] is True
    assert all(text in rendered(report) for text in ("matmul_nbits", "bfloat16", "checks passed", "torch 2.", "chip"))


@on_mps
def test_a_shader_that_would_fall_back_is_a_failure(monkeypatch):
    def refuse(source):
        raise SyntaxError("[bold]unknown type name")

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    assert "[bold]unknown type name" in checks.plan(torch.device("mps"))[0].run(torch.device("mps")).problem


@pytest.mark.parametrize(
    ("name", "part"),
    [("Relu", "output"), ("Relu", "gradient"), ("transformer, forward", "output"), ("transformer, train", "gradient")],
)
@pytest.mark.long
def test_a_wrong_result_on_the_device_is_a_failure(name, part, accelerator, monkeypatch):
    def spoil(module, arguments, y):
        if y.is_cpu:
            return y
        return y * 1.01 if part == "output" else y + 0.05 * (y - y.detach())

    def load(model, load=checks.onnx_mps.load, **options):
        module = load(model, **options)
        module.register_forward_hook(spoil)
        return module

    monkeypatch.setattr(checks.onnx_mps, "load", load)
    device = torch.device(accelerator)
    assert part in checks.plan(device, name)[0].run(device).problem


@pytest.mark.parametrize("name", MODELS)
def test_the_generated_models_are_ones_that_onnxruntime_runs(name):
    model, inputs = MODELS[name]()
    feeds = {port.name: x.numpy() for port, x in zip(model.graph.input, inputs)}
    assert_matches_onnxruntime(model, feeds, "cpu", rtol=1e-3, atol=1e-3)


ABORT_IN_FLOAT32 = """
import os, torch

def cpu(x, original=torch.Tensor.cpu):
    if x.dtype == torch.float32 and not x.is_cpu:
        os.write(2, f"{__file__}:12: failed assertion".encode())
        os.abort()
    return original(x)

torch.Tensor.cpu = cpu
"""


@pytest.mark.long
def test_a_crash_is_reported_and_the_run_goes_on(accelerator, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(ABORT_IN_FLOAT32)
    monkeypatch.syspath_prepend(tmp_path)
    report = run_selftest(accelerator, only="Sigmoid")
    assert [(check.dtype, check.crashed, check.ok) for check in report.checks] == [
        ("float32", True, False),
        ("float16", False, True),
    ]
    assert report.failures[0].problem == "The process ended by SIGABRT. sitecustomize.py:12: failed assertion"
    assert "CRASHED" in rendered(report)


def test_a_hang_is_reported(monkeypatch):
    monkeypatch.setattr(selftest, "PATIENCE_SECONDS", 0.01)
    assert "hung" in run_selftest("cpu", only="Relu").failures[0].problem


@pytest.mark.long
def test_torch_that_does_not_fit_the_system_is_explained(virtual_device):
    with presenting(torch="2.15", macos="14.6"):
        (check,) = run_selftest().checks
    assert "needs macOS 15" in check.problem and not check.crashed


def test_paths_are_left_out(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/Users/A Name"))
    text = f'File "/Users/A Name/client/run.py", in {sys.prefix}/lib/x.so and /var/a/b.metal:3, 1/2/3, https://a.b/c/1'
    assert without_paths(text) == 'File "run.py", in x.so and b.metal:3, 1/2/3, https://a.b/c/1'


@on_mps
def test_a_missing_device_is_named():
    with pytest.raises(OnnxMpsError, match="no cuda device"):
        run_selftest("cuda")
