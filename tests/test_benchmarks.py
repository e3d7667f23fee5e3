"""The benchmarks still run, at toy sizes. Each has a process of its own, since it changes torch."""

import json
import sys

import pytest

from tests.support.environments import run

pytestmark = pytest.mark.slow

ATTENTION = """
import torch
import torch.nn.functional as F
from benchmarks.kernels.mac_path import attend_as_on_mps

attend_as_on_mps("CPU")
aten, unused = torch.ops.aten, torch.zeros(2, 4, 5)
q, k, v = (torch.randn(2, 4, 5, 8, requires_grad=True) for _ in range(3))
result, gradient = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3), torch.randn(2, 4, 5, 8)
expected = torch.autograd.grad(result, (q, k, v), gradient)
with torch.no_grad():
    efficient = aten._scaled_dot_product_efficient_attention_backward(
        gradient, q, k, v, None, result, unused, unused, unused, 0.0, [True, True, True, False], True, scale=0.3)
    flash = aten._scaled_dot_product_flash_attention_backward(
        gradient, q, k, v, result, unused, None, None, 5, 5, 0.0, True, unused, unused, scale=0.3)
for found in (efficient, flash):
    torch.testing.assert_close(found[:3], expected)
assert efficient[0].stride() == (160, 8, 32, 1)
"""


def test_a_row_is_packed_and_measured(tmp_path):
    rows, results = ["qwen3-lora", "qwen3-generate"], tmp_path / "results.json"
    run(sys.executable, "-m", "benchmarks.models", "pack", tmp_path, *rows)
    options = ["--graphs", tmp_path, "--device", "cpu", "--toy", "--profile", "3", "--results", results]
    assert "FAILED" not in run(sys.executable, "-m", "benchmarks.models", "run", *rows, *options)
    for row in json.loads(results.read_text()).values():
        assert row["ours"]["error"] < 1e-3 and row["ours"]["wall_ratio"] > 0


def test_the_backward_pass_that_replaces_cudas_is_right():
    run(sys.executable, "-c", ATTENTION)


def test_the_laptop_model_says_that_it_is_one(virtual_device):
    printed = run(sys.executable, "-m", "benchmarks.laptop", "qwen3_lora", "--layers", "1")
    assert printed.startswith("A model, not a measurement") and "| qwen3_lora | ours |" in printed


def test_a_kind_of_folder_is_timed(tmp_path):
    options = ["--device", "cpu", "--toy", "--jobs", "1", "--results", results := tmp_path / "results.json"]
    run(sys.executable, "-m", "benchmarks.folders", "segmentation", *options)
    assert [row["error"] < 1e-3 and row["ratio"] > 0 for row in json.loads(results.read_text())] == [True, True]
