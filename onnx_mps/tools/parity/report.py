"""What a parity check found."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onnx_mps.errors import OnnxMpsError
from onnx_mps.tools.parity.extract import Case
from onnx_mps.tools.parity.locating import Step
from onnx_mps.tools.parity.plot import error_plot
from onnx_mps.tools.reports import Grid, Line, Markup, Report


class OutputCheck(NamedTuple):
    """See `Difference` for the measures. `compared` is False if the values are random and only the shape counts."""

    name: str
    error: float
    largest: float
    flaw: str | None
    ok: bool
    compared: bool


@dataclass(frozen=True)
class Divergence:
    """nodes: the names of the file's nodes, several where they are fused. value: the name of what they give.

    on_cpu: whether the fault also shows on the CPU; None if no node is at fault and errors only build up.
    """

    nodes: tuple[str, ...]
    value: str
    error: float
    on_cpu: bool | None
    text: str

    def __str__(self) -> str:
        return self.text

    @classmethod
    def of(cls, step: Step, on_cpu: bool | None, device: str) -> Divergence:
        difference = step.inherited if on_cpu is None else step.own
        found = difference.flaw or f"relative error {difference.error:.1e}"
        verdict = {
            None: "From the reference's inputs this node is right, so it amplifies small errors of earlier nodes.",
            True: "It is the node's own error and also shows on the CPU, so the cause is onnx-mps's translation, "
            "or the module's weights or dtype.",
            False: f"It is the node's own error and shows only on {device}, not on the CPU, "
            "so the cause is a kernel of that device, most likely torch's.",
        }[on_cpu]
        return cls(step.nodes, step.value, difference.error, on_cpu, f"{step.text}: {found}. {verdict}")


@dataclass(repr=False)
class ParityReport(Report):
    """unchecked: why there is no verdict. steps: the errors along the graph, gathered only after a mismatch."""

    device: str
    tolerance: float
    inputs: dict[str, Any] = field(default_factory=dict)
    outputs: list[OutputCheck] = field(default_factory=list)
    unchecked: str | None = None
    first_divergence: Divergence | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    make_case: Callable[[], Case] | None = None

    @property
    def ok(self) -> bool:
        return self.unchecked is None and all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def status(self) -> str:
        return "unchecked" if self.unchecked else "agrees" if self.ok else "disagrees"

    def write_test_case(self, folder: str | os.PathLike[str]) -> Path:
        """The first divergent node, its inputs and onnxruntime's result, as an ONNX test case in a new folder."""
        if self.make_case is None:
            raise OnnxMpsError("No node diverges, so there is no test case to write.")
        self.make_case().write(Path(folder))
        return Path(folder)

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "status": self.status,
            "unchecked": self.unchecked,
            "device": self.device,
            "tolerance": self.tolerance,
            "inputs": {name: getattr(value, "shape", None) for name, value in self.inputs.items()},
            "outputs": [output._asdict() for output in self.outputs],
            "first_divergence": self.first_divergence and asdict(self.first_divergence),
            "steps": [
                {"nodes": step.nodes, "value": step.value, "own": step.own.error, "inherited": step.inherited.error}
                for step in self.steps
            ],
            "notes": self.notes,
        }

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        if self.unchecked:
            yield Line(f"Unchecked: {self.unchecked}", "yellow")
        else:
            verdict = f"{self.status.capitalize()} with onnxruntime on {self.device} (tolerance {self.tolerance:.0e})"
            yield Line(verdict, "green" if self.ok else "red")
        if self.outputs:
            yield Grid(("output", "relative error", "largest difference", "result"), list(map(_row, self.outputs)))
        if self.first_divergence:
            yield Line(f"First divergence: {self.first_divergence}")
            yield Line("To save it as a small test case: report.write_test_case(FOLDER), or --write-case FOLDER.")
        yield from map(Line, self.notes)
        if self.steps:
            yield Markup(error_plot(self.steps, self.tolerance))


def _row(output: OutputCheck) -> tuple[str, ...]:
    if output.flaw or not output.compared:
        return output.name, "", "", output.flaw or "random: shape and dtype agree"
    return output.name, f"{output.error:.1e}", f"{output.largest:.1e}", "ok" if output.ok else "differs"
