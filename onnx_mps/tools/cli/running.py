"""`onnx-mps run`: one pass, and a summary of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnx_mps.api import load
from onnx_mps.errors import ExecutionError, InputError
from onnx_mps.importer.files import open_model
from onnx_mps.mps.devices import choose_device
from onnx_mps.nn.made_up.inputs import InputMaker, Style
from onnx_mps.text import first_few
from onnx_mps.tools.reports import Grid, Line, Markup, Report


@dataclass(repr=False)
class RunReport(Report):
    device: str
    arrays: Mapping[str, np.ndarray]
    made_up: Mapping[str, list[int]]

    def to_dict(self) -> dict[str, Any]:
        outputs = [
            {"name": name, "dtype": str(x.dtype), "shape": x.shape, **_summary(x)} for name, x in self.arrays.items()
        ]
        return {"device": self.device, "made_up_inputs": bool(self.made_up), "outputs": outputs}

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        shapes = first_few([f"{name} {shape}" for name, shape in self.made_up.items()])
        yield Line(f"Ran on {self.device}" + (f" with made-up inputs: {shapes}" if self.made_up else ""))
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
    maker = InputMaker.of(module, open_model(path).proto.graph, inputs, dims, seed)
    feeds, results = maker.first_that_runs(lambda x: (x, module.run_numpy(x)), (InputError, ExecutionError), Style())
    made_up = {name: list(getattr(feeds[name], "shape", ())) for name in maker.made_up}
    return RunReport(str(target), dict(_flattened(dict(zip(module.output_names, results)))), made_up)


def _flattened(outputs: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors in an output, by name.

    The items of a sequence or map become NAME.0, NAME.1, ...; an empty optional is left out.
    """
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _flattened({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            yield name, np.asarray(value)
