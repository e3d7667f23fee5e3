"""Counts one training step of an original and of our module on the virtual mps device.

    python -m tests.support.steps [JOB ...] [--layers N] [--top N] [--lengths N]

The jobs are those of `tuning.py`.
"""

import argparse
import contextlib
import gc
import time
from collections import Counter
from dataclasses import dataclass

import peft
import torch

from tests.support.devices import ACCELERATOR, COUNTS
from tests.support.tuning import JOBS

RANK = 8
# What is counted, and how one number is made of it.
FIGURES = {
    "launches": lambda cost: cost.launches.total(),
    "without the optimizer": lambda cost: cost.launches.total() - cost.optimizer_launches,
    "memory": lambda cost: cost.memory,
    "bytes moved": lambda cost: cost.bytes_moved.total(),
    "flops": lambda cost: cost.flops.total(),
    "graphs": lambda cost: len(cost.graphs),
}


@dataclass
class StepCost:
    """What the last of a job's steps cost: forward, backward and fused AdamW. On a real device only values are filled.

    memory: the peak in bytes, with the weights and the optimizer's state. graphs: those of all the steps.
    """

    loss: float
    gradients: dict
    launches: Counter = None
    optimizer_launches: int = None
    waits: Counter = None
    uploads: Counter = None
    bytes_moved: Counter = None
    flops: Counter = None
    graphs: set = None
    host_seconds: float = None
    memory: int = None


@dataclass
class Comparison:
    """unmatched: the trained parameters that only one side has."""

    original: StepCost
    ours: StepCost
    unmatched: list

    def ratio(self, figure):
        """Ours over the original's, for a name in FIGURES."""
        return FIGURES[figure](self.ours) / FIGURES[figure](self.original)

    def gradient_error(self):
        """The largest error of one gradient, over its norm.

        A gradient that cancels out, as that of a key's bias does, is measured against a thousandth of the largest.
        """
        expected = {name: x for name, x in self.original.gradients.items() if name not in self.unmatched}
        least = 1e-3 * max(x.norm() for x in expected.values())
        return max(float((self.ours.gradients[name] - x).norm() / max(x.norm(), least)) for name, x in expected.items())


def compare(name, layers=None, shapes=None, autocast=None, **lora):
    """Run a job on both sides. `autocast` is a dtype, and `lora` are further arguments of peft's LoraConfig."""
    job = JOBS[name]
    original, ours, unmatched = prepared(name, layers, **lora)
    costs = [count_step(model, job, shapes or job.shapes, autocast) for model in (original, ours)]
    return Comparison(*costs, unmatched)


def prepared(name, layers=None, **lora):
    """The original and ours in training mode, with equal adapters if the job has any, and the unmatched names."""
    job = JOBS[name]
    models = job.pair(layers)
    if job.lora:
        settings = {"r": RANK, "target_modules": "all-linear"} | lora
        models = [peft.get_peft_model(model, peft.LoraConfig(**settings)) for model in models]
    theirs, ours = map(_trained, models)
    generator = torch.Generator().manual_seed(0)
    for key in (key for key in theirs if key in ours and "lora_" in key):
        theirs[key].data.normal_(0, 0.02, generator=generator)  # B too, or the gradient of A would be zero
        ours[key].data.copy_(theirs[key].data)
    return *(model.train() for model in models), sorted(theirs.keys() ^ ours.keys())


def count_step(model, job, shapes, autocast=None):
    """Train on a batch of each shape, and count the last step. The rate is zero, so the weights stay as they are."""
    gc.collect()
    others = torch.mps.current_allocated_memory() if COUNTS else 0
    model.to(ACCELERATOR)
    optimizer = torch.optim.AdamW(_trained(model).values(), lr=0, fused=True)
    graphs = set()
    for shape in shapes:
        batch = {key: x.to(ACCELERATOR) for key, x in job.batch(*shape).items()}
        optimizer.zero_grad()
        if COUNTS:
            COUNTS.clear()
        with torch.autocast(ACCELERATOR, autocast) if autocast else contextlib.nullcontext():
            loss = job.loss(model, batch)
        loss.backward()
        before = COUNTS.launches.total() if COUNTS else 0
        optimizer.step()
        graphs |= set(COUNTS.graphs if COUNTS else ())
    counted = {}
    if COUNTS:
        counted = {key: getattr(COUNTS, key).copy() for key in ("launches", "waits", "uploads", "bytes_moved", "flops")}
        counted |= {"memory": COUNTS.peak_memory - others, "optimizer_launches": COUNTS.launches.total() - before}
        counted["host_seconds"] = COUNTS.host_seconds()
    gradients = {name: torch.zeros(x.shape) if x.grad is None else x.grad.cpu() for name, x in _trained(model).items()}
    model.zero_grad()
    model.cpu()
    return StepCost(loss.item(), gradients, graphs=graphs, **counted)


def _trained(model):
    return {name.replace("onnx_module.", ""): x for name, x in model.named_parameters() if x.requires_grad}


def _show(comparison, top):
    original, ours = comparison.original, comparison.ours
    for figure, count in FIGURES.items():
        print(f"  {figure:22} {count(ours):>16,} / {count(original):>16,} = {comparison.ratio(figure):.3f}")
    print(f"  waits {dict(ours.waits)}, uploads {dict(ours.uploads)}, loss {ours.loss:.6f} / {original.loss:.6f}")
    print(f"  gradient error {comparison.gradient_error():.1e}")
    if comparison.unmatched:
        print(f"  {len(comparison.unmatched)} parameters of one side only, such as {comparison.unmatched[:4]}")
    for name, launches in ours.launches.most_common(top):
        print(f"  {launches:6} launches {ours.bytes_moved[name] / 1e6:9.1f} MB  {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB", help=" ".join(JOBS))
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--top", type=int, default=0, help="list our N most frequent kernels")
    parser.add_argument("--lengths", type=int, help="train on 2 texts of each of N lengths from 10, to count graphs")
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    options = parser.parse_args()
    shapes = options.lengths and [(2, 10 + length) for length in range(options.lengths)]
    for name in options.jobs:
        start = time.process_time()
        comparison = compare(name, options.layers, shapes, torch.bfloat16 if options.bfloat16 else None)
        print(f"{name} ({time.process_time() - start:.0f} s): ours / the original's")
        _show(comparison, options.top)


if __name__ == "__main__":
    main()
