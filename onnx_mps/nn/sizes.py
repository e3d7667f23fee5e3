"""Checks a call's sizes against what the graph has baked in, and runs a batch that the graph cannot take whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from onnx_mps.errors import ExecutionError, InputError, SizeError
from onnx_mps.nn.calling import Port
from onnx_mps.nn.layers.batch_norms.layer import awaits_statistics
from onnx_mps.sizes.rules import BakedSize, Batch, Join
from onnx_mps.torch_internals import BATCH_NORMS

if TYPE_CHECKING:
    from onnx_mps.nn.module import OnnxModule


def run_at_any_size(module: OnnxModule, run: Callable[..., Any], inputs: list[Any]) -> Any:
    """Call `run(module, *inputs)` at sizes that the graph may not take as they are.

    The result is what the graph would give if it took them, or else an `InputError`.
    """
    rules = module.onnx_sizes
    for baked in rules.baked:
        if inputs[baked.input] is not None:
            change = (found := inputs[baked.input].shape[baked.axis]) - baked.size
            if (change % baked.period if baked.period else change) != 0:
                raise InputError(_refusal(baked, module.onnx_inputs[baked.input], found))
    try:
        batch = rules.batch
        if batch is None or batch.is_paired or (len(batch.axes) == 1 and not batch.obstacle):
            return run(module, *inputs)
        return _run_batch(module, batch, run, inputs)
    except ExecutionError as error:
        if not torch.compiler.is_compiling() and (cause := _other_size(module, inputs)):
            raise SizeError(f"{cause}. {error}") from error.__cause__
        raise


def _refusal(baked: BakedSize, port: Port, found: int) -> str:
    as_batch = f"It cannot be opened as a batch, because {baked.obstacle}. " if baked.obstacle else ""
    size = f"a size that differs from {baked.size} by a multiple of {baked.period}" if baked.period else "that size"
    return (
        f"{_differs(port, baked.axis, found)}, and {baked.node} may have that size baked in. {as_batch}Give the input "
        f"{size}, or export the model again with this axis dynamic. If you know that the model's constants do not "
        f"depend on this size, load it with dynamic_axes={{{port.name!r}: [{baked.axis}]}}."
    )


def _differs(port: Port, axis: int, found: int) -> str:
    declared = port.shape and port.shape[axis]
    return f"Input {port.name!r} has size {found} on axis {axis}, but the file was exported for {declared}"


def _other_size(module: OnnxModule, inputs: list[Any]) -> str | None:
    """Name an input's size that differs from the declared one, to explain a failure.

    A size that a layer's weights fix is not checked beforehand, because the layer may have been replaced.
    """
    batch_axes = module.onnx_sizes.batch.axes if module.onnx_sizes.batch else {}
    for position, (port, value) in enumerate(zip(module.onnx_inputs, inputs)):
        for axis, (declared, found) in enumerate(zip(port.shape or (), getattr(value, "shape", ()))):
            if isinstance(declared, int) and 0 < declared != found and batch_axes.get(position) != axis:
                return _differs(port, axis, found)
    return None


def _run_batch(module: OnnxModule, batch: Batch, run: Callable[..., Any], inputs: list[Any]) -> Any:
    counts = {i: inputs[i].shape[axis] for i, axis in batch.axes.items() if inputs[i] is not None}
    # In a file for one sample, an input that is left at that size is shared by all samples.
    grown = [position for position, count in counts.items() if batch.size > 1 or count != 1]
    if not grown:
        return run(module, *inputs)
    count = counts[grown[0]]
    for position in grown[1:]:
        if counts[position] != count and not batch.must_agree:
            return run(module, *inputs)
        if counts[position] != count:
            first, other = (module.onnx_inputs[each].name for each in (grown[0], position))
            raise InputError(
                f"Input {first!r} holds {count} samples on axis {batch.axes[grown[0]]}, but input {other!r} holds "
                f"{counts[position]} on axis {batch.axes[position]}. The file was exported for {batch.size}."
            )
    if batch.obstacle and (batch.apart is None or any(position in batch.apart for position in grown)):
        return _run_each_sample(module, batch, run, inputs, grown)
    shared = [i for i in counts if i not in grown and i not in (batch.apart or ())]
    return run(module, *[_repeated(x, batch.axes[i], count) if i in shared else x for i, x in enumerate(inputs)])


def _repeated(x: Any, axis: int, count: int) -> Any:
    if isinstance(x, np.ndarray):
        return x.repeat(count, axis)
    return x.expand([count if each == axis else -1 for each in range(x.ndim)])


def _run_each_sample(
    module: OnnxModule, batch: Batch, run: Callable[..., Any], inputs: list[Any], grown: list[int]
) -> Any:
    count = inputs[grown[0]].shape[batch.axes[grown[0]]]
    reason = f"This model runs sample by sample, because {batch.obstacle}"
    if count == 0:
        raise InputError(f"{reason}. So it cannot take an empty batch.")
    for path, layer in module.named_modules():
        stays_fixed = layer.training and awaits_statistics(layer) and not layer.get_parameter("weight").requires_grad
        if isinstance(layer, BATCH_NORMS) and (layer.training or layer.running_mean is None) and not stays_fixed:
            raise InputError(
                f"{reason}. So the BatchNorm {path!r} cannot take its statistics from a batch of {count}. Put the "
                "BatchNorm layers in eval mode, or export the model again with a dynamic batch axis."
            )

    def sample(position: int, number: int) -> Any:
        part = (*[slice(None)] * batch.axes.get(position, 0), slice(number, number + 1))
        return inputs[position][part] if position in grown else inputs[position]

    results = [run(module, *[sample(position, number) for position in range(len(inputs))]) for number in range(count)]
    if len(batch.joins) == 1:
        return join_samples(results, batch.joins[0], module.onnx_outputs[0], reason)
    columns = zip(zip(*results), batch.joins, module.onnx_outputs)
    return tuple(join_samples(parts, join, port, reason) for parts, join, port in columns)


def join_samples(parts: Sequence[Any], join: Join, port: Port, reason: str) -> Any:
    """One output's results on single samples, as its result on their batch. `reason` starts an error's message."""
    if join == "same" or parts[0] is None:
        return parts[0]
    if isinstance(parts[0], list):  # a sequence, such as one dict of probabilities for each row
        return [item for part in parts for item in part]
    if not isinstance(parts[0], Tensor | np.ndarray):
        return list(parts)
    if join == "stack" or parts[0].ndim == 0:
        parts = [part[None] for part in parts]
    axis = join if isinstance(join, int) and join < parts[0].ndim else 0
    others = [(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts]
    if (odd := next((part for part, sizes in zip(parts, others) if sizes != others[0]), None)) is not None:
        raise InputError(
            f"{reason}. Its output {port.name!r} has shape {list(parts[0].shape)} for one sample and {list(odd.shape)} "
            "for another, so the results cannot be joined. Call the model with one sample at a time."
        )
    return torch.cat(list(parts), axis) if isinstance(parts[0], Tensor) else np.concatenate(parts, axis)
