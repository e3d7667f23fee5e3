"""What a call costs the host on the Mac's code path, with and without replay. It needs no GPU.

    python -m benchmarks.host

The CPU stands in for mps, shaders launch nothing, and the float models are too narrow for their arithmetic to count.
So the results are meaningless, and the time is that of Python and of torch's dispatch, without a driver's share.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

import onnx_mps
from benchmarks.models.timing import Step, take_turns
from onnx_mps.mps.kernels.generated import convolution, normalization, pointwise
from onnx_mps.mps.kernels.kernel import MetalKernel
from onnx_mps.mps.workarounds.faults import System, assume_system
from onnx_mps.nn.replay import replayer
from tests.support import originals, zoo

SECONDS, NEW_TOKENS = 4, 64
NARROW = {"BERT, 12 layers": "deep bert", "Llama, 3 layers": "llama", "ViT, 2 layers": "vit"}


class IdleShaders:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **options: None


def take_mac_path_without_shaders() -> None:
    torch.Tensor.is_mps = torch._C.TensorBase.is_cpu
    torch.mps.compile_shader = lambda source: IdleShaders()
    assume_system(System(torch=(2, 16), macos=(15, 7)))
    # An idle shader would fail its probe.
    MetalKernel.check = lambda *arguments: None
    for template in (convolution, normalization, pointwise):
        checked = template.checked_shader
        template.checked_shader = lambda source, name, dtype, _, checked=checked: checked(source, name, dtype, id)


def narrow_model(name: str, trainable: bool) -> Step:
    return partial(originals.pair(name, trainable=trainable)[0], *originals.arguments(name, batch=1))


def decoding_steps() -> Step:
    """The module alone, without `generate` around it."""
    module = onnx_mps.load(zoo.build("smollm2_q4_cache"), trainable=False)
    empty = [torch.zeros(1, 3, 0, 64)] * (len(module.input_names) - 2)
    token, ones = torch.tensor([[5]]), torch.ones(1, NEW_TOKENS, dtype=torch.int64)
    order = [module.output_names.index(name.replace("past_key_values", "present")) for name in module.input_names[2:]]

    def run() -> None:
        cache: Any = empty
        for length in range(1, NEW_TOKENS + 1):
            results = module(token, ones[:, :length], *cache)
            cache = [results[index] for index in order]

    return run


def workloads() -> Iterator[tuple[str, Callable[[], Step], int]]:
    """Each one's title, what builds it, and how many calls of a model it makes."""
    for title, name in NARROW.items():
        yield f"{title}, default", partial(narrow_model, name, True), 1
        yield f"{title}, frozen", partial(narrow_model, name, False), 1
    yield "SmolLM2 in 4 bits, a decoding step, frozen", decoding_steps, NEW_TOKENS


def main() -> None:
    for name in NARROW.values():  # the exporter must see the device as it is
        originals.pair(name)
    take_mac_path_without_shaders()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # results are whatever the memory held
    print("| model | plain, µs | replayed, µs | ratio |\n|---|--:|--:|--:|")
    with torch.no_grad():
        for title, build, calls in workloads():
            steps = {"plain": build(), "replayed": build()}
            with patch.object(replayer, "CALLS_BEFORE_RECORDING", sys.maxsize):
                steps["plain"]()
            plain, replayed = (1e3 * row["ms"] / calls for row in take_turns(steps, SECONDS).values())
            print(f"| {title} | {plain:.0f} | {replayed:.0f} | {replayed / plain:.2f} |")


if __name__ == "__main__":
    main()
