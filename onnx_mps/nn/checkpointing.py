"""Gradient checkpointing: a block keeps only its inputs for backward, and runs again there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

_FLAG = "_onnx_checkpointed"


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost blocks that stand beside others like them, such as a transformer's layers."""
    found: list[nn.Module] = []
    for name, child in module.named_children():
        if name[-1:].isdigit() and _is_block(child) and not _is_stage(child) and _has_peer(module, name):
            found.append(child)
        else:
            found += repeated_blocks(child)
    return found


def _is_block(module: nn.Module) -> bool:
    return hasattr(module, _FLAG) and bool(module._modules)


def _has_peer(parent: nn.Module, name: str) -> bool:
    stem = name.rstrip("0123456789")
    return sum(other.rstrip("0123456789") == stem for other in parent._modules) > 1


def _is_stage(block: nn.Module) -> bool:
    """Whether this is a chain of blocks, such as a ResNet's `layer1`, which is checkpointed block by block."""
    return isinstance(block, nn.Sequential) and sum(map(_is_block, block)) > 1


def set_checkpointing(blocks: list[nn.Module], enabled: bool) -> None:
    for block in blocks:
        if hasattr(block, _FLAG):
            setattr(block, _FLAG, enabled)


def run_checkpointed(block: nn.Module, function: Callable[..., Any], *inputs: Any) -> Any:
    """Call `function(block, *inputs)` so that it runs again in backward, in place of keeping its activations."""
    if not torch.is_grad_enabled():
        return function(block, *inputs)
    from torch.utils.checkpoint import checkpoint  # which imports torch's compiler

    if torch.compiler.is_compiling():
        return checkpoint(function, block, *inputs, use_reentrant=False)
    return checkpoint(
        function, block, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), statistics_kept(block))
    )


@contextmanager
def statistics_kept(block: nn.Module) -> Iterator[None]:
    """Give the block's BatchNorms copies of their statistics for a while, so that no batch is counted twice."""
    norms = [layer for layer in block.modules() if layer.training and getattr(layer, "track_running_stats", False)]
    kept = [dict(norm._buffers) for norm in norms]
    for norm in norms:
        norm._buffers.update({name: buffer.clone() for name, buffer in norm.named_buffers(recurse=False)})
    try:
        yield
    finally:
        for norm, buffers in zip(norms, kept):
            norm._buffers.update(buffers)
