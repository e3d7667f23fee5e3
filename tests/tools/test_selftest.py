import json

import pytest
import torch
from rich.console import Console

from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.kernels import all_kernels
from onnx_mps.tools.selftest import run_selftest, runner
from onnx_mps.tools.selftest.sweep import SWEEP

on_mps = pytest.mark.skipif(torch.cuda.is_available(), reason="needs mps")


def rendered(report):
    console = Console(width=120)
    with console.capture() as captured:
        console.print(report)
    return captured.get()


def test_every_check_passes_on_a_sound_device(accelerator):
    steps = []
    report = run_selftest(accelerator, progress=lambda *step: steps.append(step))
    assert report.failures == []
    assert {check.name for check in report.checks} == {item.name for item in (*all_kernels(), *SWEEP)}
    assert len({name for _, _, name in steps}) == len(report.checks) == steps[-1][0] + 1 == steps[-1][1]
    assert json.loads(json.dumps(report.to_dict()))["ok"] is True
    assert all(text in rendered(report) for text in ("matmul_nbits", "bfloat16", "checks passed", "torch 2."))


@on_mps
def test_a_shader_that_would_fall_back_is_a_failure(monkeypatch):
    def refuse(source):
        raise SyntaxError("[bold]unknown type name")

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    monkeypatch.setattr(runner, "SWEEP", SWEEP[:1])
    report = run_selftest()
    assert not report.ok
    assert report.failures == [check for check in report.checks if check.kind == "shader"]
    assert "[bold]unknown type name" in rendered(report)


@pytest.mark.parametrize("part", ["output", "gradient"])
def test_an_operator_that_is_wrong_on_the_device_is_a_failure(part, accelerator, monkeypatch):
    def spoil(module, arguments, y):
        if y.is_cpu:
            return y
        return y * 1.01 if part == "output" else y + 0.01 * (y - y.detach())

    def load(model, load=runner.onnx_mps.load):
        module = load(model)
        module.register_forward_hook(spoil)
        return module

    monkeypatch.setattr(runner.onnx_mps, "load", load)
    monkeypatch.setattr(runner, "SWEEP", SWEEP[:1])
    monkeypatch.setattr(runner, "all_kernels", list)
    assert part in run_selftest(accelerator).failures[0].problem


@on_mps
def test_a_missing_device_is_named():
    with pytest.raises(OnnxMpsError, match="no cuda device"):
        run_selftest("cuda")
