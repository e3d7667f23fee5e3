"""Helps `torch.onnx.export`, above all by running a module on the CPU while it is traced.

On mps our code avoids the backend's limits by comparing sizes, and launches shaders. An ONNX file needs neither: each
comparison would bake a size into it, and a shader has no ONNX operator. Moving a tensor leaves no node in the file.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.torch_internals import pytree


def is_exported_from_mps(module: nn.Module, inputs: Sequence[Any]) -> bool:
    # The first test is the cheap one, and is all that an ordinary call pays.
    if not (torch.compiler.is_exporting() or torch.jit.is_tracing()) or not torch.onnx.is_in_onnx_export():
        return False
    return any(isinstance(x, Tensor) and x.is_mps for x in chain(inputs, module.parameters(), module.buffers()))


def run_on_host(module: nn.Module, forward: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Call `forward(module, *inputs)` with the module's tensors on the CPU, and move the results back to mps."""
    tables: list[Any] = [table for inner in module.modules() for table in (inner._parameters, inner._buffers)]
    originals = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update(pytree.tree_map_only(Tensor, Tensor.cpu, dict(table)))
        results = forward(module, *pytree.tree_map_only(Tensor, Tensor.cpu, list(inputs)))
    finally:
        for table, original in zip(tables, originals):
            table.update(original)
    return pytree.tree_map_only(Tensor, lambda y: y if y.dtype == torch.float64 else y.to("mps"), results)


@contextmanager
def quiet_exporter() -> Iterator[None]:
    """Silence PyTorch's exporter for an export of ours, about whose code the user can do nothing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
