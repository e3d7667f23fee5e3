"""`onnx-mps run`: one pass, and a summary of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from onnx_mps.api import load
from onnx_mps.errors import ExecutionError, InputError
from onnx_mps.mps.devices import choose_device
from onnx_mps.nn.module import OnnxModule
from onnx_mps.tools.parity.inputs import as_feeds, ask_for_inputs, made_up_inputs
from onnx_mps.tools.reports import Grid, Line, Markup, Report


@dataclass(repr=False)
class RunReport(Report):
    device: str
    arrays: Mapping[str, np.ndarray]
    made_up_inputs: bool

    def to_dict(self) -> dict[str, Any]:
        outputs = [
            {"name": name, "dtype": str(x.dtype), "shape": x.shape, **_summary(x)} for name, x in self.arrays.items()
        ]
        return {"device": self.device, "made_up_inputs": self.made_up_inputs, "outputs": outputs}

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        yield Line(f"Ran on {self.device}" + (" with made-up inputs" if self.made_up_inputs else ""))
        rows = [
            (name, f"{x.dtype}{list(x.shape)}", *(f"{n:.4g}" for n in _summary(x).values()))
            for name, x in self.arrays.items()
        ]
        yield Grid(("output", "type", "min", "mean", "max"), rows)


def _summary(array: np.ndarray) -> dict[str, float]:
    if not array.size or array.dtype.kind in "OUc":
        return {}
    wide = array.astype(np.float64)
    return {"min": float(wide.min()), "mean": float(wide.mean()), "max": float(wide.max())}


def run_once(
    path: Path, inputs: Any, device: str | None, dims: Mapping[str, int], seed: int, progress: Callable[..., None]
) -> RunReport:
    target = choose_device(device)
    progress("loading")
    module = load(path, trainable=False).to(target)
    progress(f"running on {target}")
    if inputs is None:
        results = _run_on_made_up_inputs(module, dims, seed)
    else:
        results = module.run_numpy(as_feeds(module.onnx_inputs, inputs))
    return RunReport(str(target), dict(_flattened(dict(zip(module.output_names, results)))), inputs is None)


def _run_on_made_up_inputs(module: OnnxModule, dims: Mapping[str, int], seed: int) -> list[Any]:
    graph, failures = ModelProto.FromString(module.onnx_source.skeleton).graph, []
    for feeds in made_up_inputs(module.onnx_inputs, graph, dims, seed):
        try:
            return module.run_numpy(feeds)
        except ExecutionError as failure:
            failures.append(failure)
    raise InputError(f"{ask_for_inputs(module.onnx_inputs)} {failures[0]}")


def _flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """The items of a sequence or map become NAME.0, NAME.1, ...; an empty optional is left out."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _flattened({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            yield name, np.asarray(value)
