"""Running the self-test."""

from __future__ import annotations

import platform
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

import onnx_mps
from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.kernels import MetalKernel, ShaderFallbackWarning, all_kernels
from onnx_mps.mps.kernels.gradients import as_tuple
from onnx_mps.mps.kernels.kernel import moved
from onnx_mps.tools.selftest.case import Case
from onnx_mps.tools.selftest.report import Check, Kind, SelftestReport
from onnx_mps.tools.selftest.sweep import SWEEP

# The largest error allowed, as a share of the largest expected value.
_LIMITS = {torch.float32: 2e-4, torch.float16: 2e-2}
_SEEDS = (1, 2)

Progress = Callable[[int, int, str], None]


def run_selftest(device: torch.device | str | None = None, progress: Progress | None = None) -> SelftestReport:
    """Compare `device`, by default mps, with the CPU. A shader that its twin would replace is a failure.

    `progress(done, total, name)` is called before each check, so the last call names one that aborts the process.
    """
    target = torch.device(device or "mps")
    if not torch.get_device_module(target).is_available():
        raise OnnxMpsError(f"PyTorch finds no {target.type} device on this machine, so there is nothing to test on it.")
    kernel_kind: Kind = "shader" if target.type == "mps" else "twin"
    plan: list[tuple[Kind, str, torch.dtype, Callable[[torch.dtype, torch.device], float]]] = [
        (kernel_kind, kernel.name, dtype, partial(_check_kernel, kernel))
        for kernel in all_kernels()
        for dtype in kernel.dtypes
    ]
    plan += [("operator", case.name, dtype, partial(_check_case, case)) for case in SWEEP for dtype in case.dtypes]

    start, checks = time.perf_counter(), []
    for done, (kind, name, dtype, check) in enumerate(plan):
        dtype_name = str(dtype).removeprefix("torch.")
        if progress:
            progress(done, len(plan), f"{name} ({dtype_name})")
        try:
            with warnings.catch_warnings(action="error", category=ShaderFallbackWarning):
                checks.append(Check(kind, name, dtype_name, milliseconds=check(dtype, target)))
        except Exception as error:
            checks.append(Check(kind, name, dtype_name, problem=f"{type(error).__name__}: {error}"))
    return SelftestReport(str(target), _versions(target), tuple(checks), time.perf_counter() - start)


def _versions(device: torch.device) -> dict[str, str]:
    packages = {
        name: found.version for name in ("onnx-mps", "torch", "onnx") for found in metadata.distributions(name=name)
    }
    # Several faults of mps show on one generation of Apple's chips only.
    chip = {"GPU": torch.backends.mps.get_name()} if device.type == "mps" else {}
    return packages | {"Python": platform.python_version(), "system": platform.platform()} | chip


def _milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    with torch.no_grad():
        call()
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
    return (time.perf_counter() - start) * 1e3


def _check_kernel(kernel: MetalKernel, dtype: torch.dtype, device: torch.device) -> float:
    run = partial(kernel.launch, kernel.compile(dtype)) if device.type == "mps" else kernel.twin
    cases = [case for seed in _SEEDS for case in kernel.cases(dtype, seed)]
    kernel.check(run, cases, device)
    return _milliseconds(partial(run, *moved(cases[0], device)), device)


def _check_case(case: Case, dtype: torch.dtype, device: torch.device) -> float:
    model, inputs = case.build()
    differentiate = case.gradient and dtype == torch.float32
    expected = _results(onnx_mps.load(model), inputs, differentiate)
    module = onnx_mps.load(model).to(device, dtype)
    inputs = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in inputs]
    for (name, got), wanted in zip(_results(module, inputs, differentiate).items(), expected.values(), strict=True):
        exact = not wanted.is_floating_point() or wanted.numel() == 0
        limit = 0.0 if exact else _LIMITS[dtype] * float(wanted.abs().max())
        torch.testing.assert_close(
            got, wanted, rtol=0, atol=limit, check_dtype=dtype == torch.float32, msg=partial("{}: {}".format, name)
        )
    return _milliseconds(partial(module, *inputs), device)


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
