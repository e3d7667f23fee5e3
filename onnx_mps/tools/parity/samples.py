"""A batch for a file that was exported for one sample. It means the file's result on each sample, joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.sizes import join_samples


def split_batch(module: OnnxModule, feeds: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The inputs of each sample, or none if these inputs are no such batch."""
    batch = module.onnx_sizes.batch
    if batch is None or batch.size != 1 or batch.is_paired:
        return []
    axes = {module.input_names[position]: axis for position, axis in batch.axes.items()}
    grown = {name: axis for name, axis in axes.items() if feeds[name] is not None and feeds[name].shape[axis] > 1}
    counts = {feeds[name].shape[axis] for name, axis in grown.items()}
    if len(counts) != 1:
        return []
    return [
        {**feeds, **{name: feeds[name].take([number], axis) for name, axis in grown.items()}}
        for number in range(counts.pop())
    ]


def join_results(module: OnnxModule, results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    assert module.onnx_sizes.batch is not None
    joins = zip(module.onnx_outputs, module.output_names, module.onnx_sizes.batch.joins)
    reason = "The file takes one sample"
    return {name: join_samples([result[name] for result in results], join, port, reason) for port, name, join in joins}
