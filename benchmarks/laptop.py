"""A model of one training step on a laptop's GPU, worked out from the virtual device's counts. It measures no time.

    python -m benchmarks.laptop [JOB ...] [--layers N] [--tflops 2.5] [--gbps 80]

The GPU is taken to spend on each kind of kernel the longer of its arithmetic and its traffic to memory. The host is
taken to spend a fixed time on each launch and wait, which leaves out the Python around it.
The two work at the same time.
"""

from __future__ import annotations

import argparse

from tests.support import steps
from tests.support.tuning import JOBS


def gpu_ms(cost: steps.StepCost, tflops: float, gbps: float) -> float:
    return sum(max(cost.flops[name] / tflops / 1e9, cost.bytes_moved[name] / gbps / 1e6) for name in cost.launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB", help=" ".join(JOBS))
    parser.add_argument("--layers", type=int, help="fewer than the real model has")
    parser.add_argument("--tflops", type=float, default=2.5, help="assumed for products in float32")
    parser.add_argument("--gbps", type=float, default=80, help="assumed for memory, in gigabytes a second")
    options = parser.parse_args()
    print(f"A model, not a measurement: it assumes {options.tflops} TFLOP/s and {options.gbps} GB/s.\n")
    print("| job | side | modelled GPU ms | modelled host ms | modelled step ÷ original | counted peak MB |")
    print("|---|---|--:|--:|--:|--:|")
    for job in options.jobs:
        comparison = steps.compare(job, options.layers)
        costs = {"original": comparison.original, "ours": comparison.ours}
        times = {
            side: (gpu_ms(cost, options.tflops, options.gbps), 1e3 * cost.host_seconds) for side, cost in costs.items()
        }
        for side, (gpu, host) in times.items():
            ratio = max(gpu, host) / max(times["original"])
            print(f"| {job} | {side} | {gpu:.0f} | {host:.1f} | {ratio:.2f} | {costs[side].memory / 1e6:.0f} |")


if __name__ == "__main__":
    main()
