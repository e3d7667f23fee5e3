"""What a training step costs on the virtual device, over its original's. It is the third step, at a new length."""

import pytest
import torch

from onnx_mps.compiler.region import Region
from tests.support import steps
from tests.support.devices import COUNTS
from tests.support.tuning import JOBS

# A share of a gradient's norm: float32 sums in another order, through a few dozen layers.
GRADIENT_LIMIT = 1e-3
# Rounding flips about one ReLU in a million, and a share s of flips moves a layer's gradient by the root of s. The
# original's own float32 gradients are 2e-3 from its float64 ones.
RELU_GRADIENT_LIMIT = 1e-2
# The limits on launches and on memory.
LIMITS = {
    "minilm": (0.65, 0.85),
    "minilm_lora": (0.55, 0.7),
    "vit_lora": (0.6, 0.72),
    "smollm2_lora": (0.4, 0.4),
    "long_lora": (1.0, 0.3),
}


def assert_trains_alike(comparison, limit=GRADIENT_LIMIT):
    assert not comparison.unmatched and comparison.gradient_error() < limit
    assert comparison.ours.loss == pytest.approx(comparison.original.loss, rel=limit)
    assert not comparison.ours.waits


@pytest.mark.slow
@pytest.mark.parametrize("job", LIMITS)
def test_a_step_stays_within_its_limits(job):
    comparison = steps.compare(job)
    assert_trains_alike(comparison)
    if COUNTS:
        launches, memory = LIMITS[job]
        assert comparison.ratio("launches") <= launches and comparison.ratio("memory") <= memory


@pytest.mark.slow
@pytest.mark.parametrize("job", [job for job in JOBS if job not in LIMITS])
def test_other_families_cost_less_than_their_originals(job):
    comparison = steps.compare(job)
    assert_trains_alike(comparison, RELU_GRADIENT_LIMIT if job == "resnet" else GRADIENT_LIMIT)
    assert not COUNTS or (comparison.ratio("launches") < 1 and comparison.ratio("memory") < 1)


@pytest.mark.slow
def test_dora_stays_within_the_limits_of_lora():
    comparison = steps.compare("minilm_lora", 2, [(16, 20), (16, 96)], use_dora=True)
    assert_trains_alike(comparison)
    if COUNTS:
        launches, memory = LIMITS["minilm_lora"]
        assert comparison.ratio("launches") <= launches and comparison.ratio("memory") <= memory


@pytest.mark.parametrize("job", ["minilm_lora", "smollm2_lora"])
@pytest.mark.long
def test_a_new_length_compiles_nothing(job, monkeypatch, mps_device):
    _, module, _ = steps.prepared(job, layers=1)
    steps.count_step(module, JOBS[job], [(2, 2), (2, 12)])
    monkeypatch.setattr(Region, "_compile", None)
    monkeypatch.setattr(torch.mps, "compile_shader", None)
    module.to("mps")
    for shape in (2, 13), (3, 32), (4, 9):
        JOBS[job].loss(module, {key: x.to("mps") for key, x in JOBS[job].batch(*shape).items()}).backward()
    assert all(x.grad.isfinite().all() for x in module.parameters() if x.requires_grad)


@pytest.mark.slow
def test_300_lengths_give_mpsgraph_a_fifth_of_the_originals_shapes(virtual_device):
    assert (
        steps.compare("minilm_lora", layers=1, shapes=[(2, length) for length in range(8, 308)]).ratio("graphs") <= 0.2
    )
