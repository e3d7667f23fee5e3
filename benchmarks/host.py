"""What a step costs the host on the Mac's code path, beside the original's. It needs no GPU.

    python -m benchmarks.host [PROFILE_LINES]

The CPU stands in for mps, shaders launch nothing, and the models are too narrow for their arithmetic to count.
So the results are meaningless, and the time is that of Python and of torch's dispatch, without a driver's share.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import peft
import torch
from torch import nn

from benchmarks.kernels.mac_path import MAC
from benchmarks.models.profiling import print_host
from benchmarks.models.timing import Step, take_turns
from onnx_mps.mps.workarounds.faults import assume_system
from tests.support import originals

MODELS = {"BERT, 12 layers": "deep bert", "Llama, 3 layers": "llama"}
STEPS, WARM_UP = 48, 12


class IdleShaders:
    def __getattr__(self, name: str) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            pass

        launch.max_threads_per_threadgroup = 1024
        return launch


def take_mac_path_without_shaders() -> None:
    torch.Tensor.is_mps = torch._C.TensorBase.is_cpu
    torch.mps.compile_shader = lambda source: IdleShaders()
    assume_system(MAC)
    torch.testing.assert_close = lambda *arguments, **options: None  # an idle shader would fail its probe


def inference(module: nn.Module) -> Step:
    return torch.no_grad()(lambda batch: module(*batch))


def training(module: nn.Module) -> Step:
    """Forward and backward, in eval mode, since only the original has dropout."""

    def step(batch: tuple[torch.Tensor, ...]) -> None:
        module(*batch).sum().backward()
        for parameter in trained:
            parameter.grad = None

    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return step


def lora(module: nn.Module) -> Step:
    return training(peft.get_peft_model(module, peft.LoraConfig(target_modules="all-linear")))


TASKS = {
    "inference": (inference, True),
    "frozen": (inference, False),
    "training": (training, True),
    "LoRA": (lora, True),
}


def main(profile_lines: int = 0) -> None:
    for name in MODELS.values():  # the exporter must see the device as it is
        originals.pair(name)
    take_mac_path_without_shaders()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # results are whatever the memory held
    batches = [(torch.randint(3, 60, (1, n)), torch.ones(1, n, dtype=torch.int64)) for n in range(3, 19)]
    print("| model | task | original, µs | ours, µs | ratio |\n|---|---|--:|--:|--:|")
    for title, name in MODELS.items():
        for task, (make_step, trainable) in TASKS.items():
            steps = dict(zip(("ours", "original"), map(make_step, originals.pair(name, trainable=trainable))))
            take_turns(steps, batches, WARM_UP, 0)
            times = take_turns(steps, batches, STEPS, 0)
            original, ours = (1e6 * np.median(times[side]) for side in ("original", "ours"))
            print(f"| {title} | {task} | {original:.0f} | {ours:.0f} | {ours / original:.2f} |")
            if profile_lines:
                print_host(steps["ours"], batches, profile_lines)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
