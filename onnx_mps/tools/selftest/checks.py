"""The checks of the self-test. Each compares the device with the CPU, in the process that calls it."""

from __future__ import annotations

import importlib.util
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import onnx_mps
from onnx_mps.mps.kernels import MetalKernel, ShaderFallbackWarning, all_kernels
from onnx_mps.mps.kernels.kernel import as_tuple, moved
from onnx_mps.tools.selftest.models import MODELS, Generated
from onnx_mps.tools.selftest.report import Check, Kind
from onnx_mps.tools.selftest.sweep import SWEEP, Case

# For one operator: the largest error allowed, as a share of the largest expected value.
_LIMITS = {torch.float32: 2e-4, torch.float16: 2e-2}
# For a whole model: the norm of the error, as a share of that of the expected tensor.
_MODEL_LIMITS = {torch.float32: 1e-3, torch.float16: 1e-2}
# Rounding can move an input across the kink of a ReLU, which changes a whole term of a gradient.
_GRADIENT_LIMIT = 1e-2
# For gradients under autocast: bfloat16 rounds by 0.4%, at some hundred places on the way there and back.
_BFLOAT16_LIMIT = 5e-2
_WITH_LORA = ("transformer", "4-bit decoder, prompt")
_LEARNING_RATE = 0.01
_SEEDS = (1, 2)

Times = tuple[float, float | None]  # milliseconds on the device, and on the CPU


class Job(NamedTuple):
    """A check that has yet to run. `compare` raises if the device is wrong."""

    kind: Kind
    name: str
    dtype: torch.dtype
    compare: Callable[[torch.dtype, torch.device], Times]

    def __str__(self) -> str:
        return f"{self.name} ({self.result().dtype})"

    def result(self, **findings: Any) -> Check:
        return Check(self.kind, self.name, str(self.dtype).removeprefix("torch."), **findings)

    def run(self, device: torch.device) -> Check:
        try:
            with warnings.catch_warnings(action="error", category=ShaderFallbackWarning):
                on_device, on_cpu = self.compare(self.dtype, device)
        except Exception as error:
            return self.result(problem=f"{type(error).__name__}: {error}")
        return self.result(milliseconds=on_device, cpu_milliseconds=on_cpu)


def plan(device: torch.device, only: str = "") -> list[Job]:
    """The jobs whose names contain `only`. Listing them does not use the device."""
    kernel_kind: Kind = "shader" if device.type == "mps" else "twin"
    jobs = [
        Job(kernel_kind, kernel.name, dtype, partial(_check_kernel, kernel))
        for kernel in all_kernels()
        for dtype in kernel.dtypes
    ]
    jobs += [Job("operator", case.name, dtype, partial(_check_case, case)) for case in SWEEP for dtype in case.dtypes]
    for name, generate in MODELS.items():
        jobs += [Job("model", f"{name}, forward", dtype, partial(_check_forward, generate)) for dtype in _MODEL_LIMITS]
        jobs.append(Job("model", f"{name}, training step", torch.float32, partial(_check_training, generate)))
    if importlib.util.find_spec("peft"):
        jobs += [
            Job("model", f"{name}, LoRA step", dtype, partial(_check_training, MODELS[name], lora=True))
            for name in _WITH_LORA
            for dtype in (torch.float32, torch.bfloat16)
        ]
    return [job for job in jobs if only.lower() in job.name.lower()]


def _milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    with torch.no_grad():
        call()
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
    return (time.perf_counter() - start) * 1e3


def _check_kernel(kernel: MetalKernel, dtype: torch.dtype, device: torch.device) -> Times:
    run = partial(kernel.launch, kernel.compile(dtype)) if device.type == "mps" else kernel.twin
    cases = [case for seed in _SEEDS for case in kernel.cases(dtype, seed)]
    kernel.check(run, cases, device)
    return _milliseconds(partial(run, *moved(cases[0], device)), device), None


def _check_case(case: Case, dtype: torch.dtype, device: torch.device) -> Times:
    model, inputs = case.build()
    differentiate = case.gradient and dtype == torch.float32
    expected = _results(onnx_mps.load(model), inputs, differentiate)
    module = onnx_mps.load(model).to(device, dtype)
    inputs = _placed(inputs, device, dtype)
    for (name, got), wanted in zip(_results(module, inputs, differentiate).items(), expected.values(), strict=True):
        exact = not wanted.is_floating_point() or wanted.numel() == 0
        limit = 0.0 if exact else _LIMITS[dtype] * float(wanted.abs().max())
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=limit, check_dtype=dtype == torch.float32, msg=partial("{}: {}".format, name)
        )
    return _milliseconds(partial(module, *inputs), device), None


def _results(module: torch.nn.Module, inputs: Sequence[Tensor], differentiate: bool) -> dict[str, Tensor]:
    """The outputs, and the gradient of the first with respect to the first input, on the CPU."""
    first = inputs[0].detach().requires_grad_(differentiate)
    with torch.set_grad_enabled(differentiate):
        outputs = as_tuple(module(first, *inputs[1:]))
    results = {f"output {i}": y for i, y in enumerate(outputs)}
    if differentiate:
        upstream = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(0)).to(first.device)
        (results["gradient"],) = torch.autograd.grad(outputs[0], first, upstream)
    return {name: value.detach().cpu() for name, value in results.items()}


def _check_forward(generate: Callable[[], Generated], dtype: torch.dtype, device: torch.device) -> Times:
    """Compare a frozen model on the device with the graph as it is written, so that a wrong fusion shows too."""
    model, inputs = generate()
    module, placed = onnx_mps.load(model, trainable=False).to(device, dtype), _placed(inputs, device, dtype)
    with torch.no_grad():
        expected = as_tuple(onnx_mps.load(model, optimize=False)(*inputs))
        results = as_tuple(module(*placed))
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        _require_close(f"output {number}", got, wanted, _MODEL_LIMITS[dtype])
    on_cpu = partial(onnx_mps.load(model, trainable=False), *inputs)
    return _milliseconds(partial(module, *placed), device), _milliseconds(on_cpu, torch.device("cpu"))


def _check_training(
    generate: Callable[[], Generated], dtype: torch.dtype, device: torch.device, lora: bool = False
) -> Times:
    """Compare a compiled training step on the device with the plain path's on the CPU.

    The device runs under autocast unless `dtype` is float32.
    """
    model, inputs = generate()
    findings, times = [], []
    for where, precision in ((device, dtype), (torch.device("cpu"), torch.float32)):
        module = (_with_lora(onnx_mps.load(model)) if lora else onnx_mps.load(model)).to(where).train()
        optimizer = torch.optim.SGD(module.parameters(), _LEARNING_RATE)
        step = partial(_training_step, module, optimizer, _placed(inputs, where, torch.float32), precision)
        found = {"loss": step()}
        found |= {f"gradient of {name}": p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}
        findings.append(found | {"loss after the step": step()})
        times.append(_milliseconds(step, where))
    got, wanted = findings
    for name in wanted:
        limit = _GRADIENT_LIMIT if name.startswith("gradient") else _MODEL_LIMITS[torch.float32]
        _require_close(name, got[name], wanted[name], limit if dtype == torch.float32 else _BFLOAT16_LIMIT)
    return times[0], times[1]


def _with_lora(module: torch.nn.Module) -> torch.nn.Module:
    """The module with LoRA adapters whose two matrices are both random, so that both have gradients."""
    import peft

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return peft.get_peft_model(module, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


@torch.enable_grad()
def _training_step(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer, inputs: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    optimizer.zero_grad()
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        scores = as_tuple(module(*inputs))[0].flatten(0, -2).float()
    labels = torch.arange(len(scores), device=scores.device) % scores.shape[1]
    loss = torch.nn.functional.cross_entropy(scores, labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _placed(inputs: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs]


def _require_close(name: str, got: Tensor, wanted: Tensor, limit: float) -> None:
    if got.shape != wanted.shape:
        raise AssertionError(f"{name} has shape {list(got.shape)} instead of {list(wanted.shape)}")
    error, size = (got.cpu().double() - wanted).norm(), wanted.double().norm()
    if not error <= limit * size:
        raise AssertionError(f"{name} has a relative error of {error / size:.2g}, where {limit:g} is allowed")
