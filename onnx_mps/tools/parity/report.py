"""What a parity check found."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onnx_mps.errors import OnnxMpsError
from onnx_mps.text import first_few
from onnx_mps.tools.parity.tolerances import NodeComparison
from onnx_mps.tools.reports import Grid, Line, Markup, Report, escaped

_COLOURS = {"agrees": "green", "rounding": "green", "disagrees": "red", "unchecked": "yellow"}
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 700, 28, 208
_LOWEST, _HIGHEST = -8, 1  # powers of ten; errors beyond them sit on the edge
_INHERITED, _OWN, _FAULT = "#3b7dd8", "#8a8a8a", "#d64040"


class OutputCheck(NamedTuple):
    """How one output compares with onnxruntime's. See `Difference` for the measures.

    compared: False if the values are random, so that only the shape counts.
    allowance: why a difference beyond the tolerance is rounding.
    unchecked: why agreement says nothing, as when the output is all zeros.
    """

    name: str
    error: float
    largest: float
    flaw: str | None
    ok: bool
    compared: bool
    worst: str | None = None
    allowance: str | None = None
    unchecked: str | None = None

    @property
    def status(self) -> str:
        if not self.ok:
            return "disagrees"
        return "unchecked" if self.unchecked else "rounding" if self.allowance else "agrees"


@dataclass(frozen=True)
class Divergence:
    """The first place in the graph where our results part from onnxruntime's.

    nodes: the names of the file's nodes, several where they are fused. value: the name of what they give.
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
    def of(cls, step: NodeComparison, on_cpu: bool | None, device: str) -> Divergence:
        difference = step.inherited if on_cpu is None else step.own
        found = difference.flaw or f"relative error {difference.error:.1e}"
        found += f" ({difference.worst})" if difference.worst else ""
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
    """The result of `check_parity`. It is true if the module agrees with onnxruntime.

    inputs: those that showed a disagreement, or else the first that were tried.
    made_up: the names of the inputs that were made up. trials: the shapes of each set of inputs that was tried.
    unchecked: why there is no verdict. never_ran: the subgraphs that no input reached.
    steps: the errors along the graph, gathered only after a mismatch.
    """

    device: str
    tolerance: float
    inputs: dict[str, Any] = field(default_factory=dict)
    made_up: list[str] = field(default_factory=list)
    trials: list[dict[str, tuple[int, ...] | None]] = field(default_factory=list)
    outputs: list[OutputCheck] = field(default_factory=list)
    unchecked: str | None = None
    never_ran: list[str] = field(default_factory=list)
    first_divergence: Divergence | None = None
    steps: list[NodeComparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    case_writer: Callable[[Path], None] | None = None

    @property
    def ok(self) -> bool:
        return self.unchecked is None and all(output.ok for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def status(self) -> str:
        """One of "agrees", "rounding", "disagrees" and "unchecked". The first two are `ok`."""
        if not self.ok:
            return "unchecked" if self.unchecked else "disagrees"
        return "rounding" if any(output.allowance for output in self.outputs) else "agrees"

    @property
    def headline(self) -> str:
        if self.unchecked:
            return f"Unchecked: {self.unchecked}"
        verdict = f"with onnxruntime on {self.device} (tolerance {self.tolerance:.0e})"
        if self.status != "rounding":
            return f"{self.status.capitalize()} {verdict}"
        allowed = max((output for output in self.outputs if output.allowance), key=lambda output: output.error)
        return f"Agrees up to rounding {verdict}: {allowed.name!r} {allowed.allowance}"

    def write_test_case(self, folder: str | os.PathLike[str]) -> Path:
        """Write the first divergent node, its inputs and onnxruntime's result as an ONNX test case in a new folder."""
        if self.case_writer is None:
            raise OnnxMpsError("No node diverges, so there is no test case to write.")
        self.case_writer(Path(folder))
        return Path(folder)

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "status": self.status,
            "headline": self.headline,
            "unchecked": self.unchecked,
            "device": self.device,
            "tolerance": self.tolerance,
            "inputs": {name: getattr(value, "shape", None) for name, value in self.inputs.items()},
            "made_up": self.made_up,
            "trials": self.trials,
            "outputs": [output._asdict() | {"status": output.status} for output in self.outputs],
            "never_ran": self.never_ran,
            "first_divergence": self.first_divergence and asdict(self.first_divergence),
            "steps": [
                {"nodes": step.nodes, "value": step.value, "own": step.own.error, "inherited": step.inherited.error}
                for step in self.steps
            ],
            "notes": self.notes,
        }

    def blocks(self) -> Iterator[Line | Grid | Markup]:
        yield Line(self.headline, _COLOURS[self.status])
        for number, shapes in enumerate(self.trials if self.made_up else ()):
            made_up = [f"{name} {list(shapes[name] or ())}" for name in self.made_up]
            yield Line(f"{'Then' if number else 'Inputs were'} made up: {first_few(made_up)}")
        if self.outputs:
            yield Grid(("output", "relative error", "largest difference", "result"), list(map(_row, self.outputs)))
        if self.never_ran:
            yield Line(f"Not tested, since these inputs never ran it: {first_few(self.never_ran, '; ')}", "yellow")
        if self.first_divergence:
            yield Line(f"First divergence: {self.first_divergence}")
            yield Line("To save it as a small test case: report.write_test_case(FOLDER), or --write-case FOLDER.")
        yield from map(Line, self.notes)
        if self.steps:
            yield Markup(error_plot(self.steps, self.tolerance))


def _row(output: OutputCheck) -> tuple[str, ...]:
    if output.status == "disagrees":
        result = output.flaw or "differs" + (f": {output.worst}" if output.worst else "")
    elif output.status == "unchecked":
        result = f"unchecked: it {output.unchecked}"
    else:
        result = "rounding" if output.allowance else "ok" if output.compared else "random: shape and dtype agree"
    if output.flaw or output.unchecked or not output.compared:
        return output.name, "", "", result
    return output.name, f"{output.error:.1e}", f"{output.largest:.1e}", result


def _height(error: float) -> float:
    power = min(max(math.log10(error) if error else _LOWEST, _LOWEST), _HIGHEST)
    return round(_BOTTOM - (power - _LOWEST) / (_HIGHEST - _LOWEST) * (_BOTTOM - _TOP), 1)


def _text(x: float, y: float, text: str, colour: str = "currentColor", anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" text-anchor="{anchor}" font-size="12">{text}</text>'


def _level(error: float, style: str) -> str:
    return f'<path d="M{_LEFT} {_height(error)}H{_RIGHT}" stroke="currentColor" {style}/>'


def error_plot(steps: Sequence[NodeComparison], tolerance: float) -> str:
    """The error along the graph, as inline SVG."""
    places = [round(_LEFT + (index + 0.5) / len(steps) * (_RIGHT - _LEFT), 1) for index in range(len(steps))]
    parts = [
        _level(10.0**power, 'opacity=".15"') + _text(_LEFT - 6, _height(10.0**power) + 4, f"1e{power}", anchor="end")
        for power in range(_LOWEST, _HIGHEST + 1, 2)
    ]
    parts += [_level(tolerance, 'stroke-dasharray="5 4"'), _text(_LEFT + 4, _height(tolerance) - 4, "tolerance")]
    points = " ".join(f"{x},{_height(step.inherited.error)}" for x, step in zip(places, steps))
    parts.append(f'<polyline points="{points}" fill="none" stroke="{_INHERITED}" stroke-width="1.5"/>')
    for x, step in zip(places, steps):
        look = f'r="4" fill="{_FAULT}"' if step.at_fault else f'r="2" fill="{_OWN}"'
        title = escaped(f"{step.nodes[0] if step.nodes else step.value}: {step.own.error:.1e}")
        parts.append(f'<circle cx="{x}" cy="{_height(step.own.error)}" {look}><title>{title}</title></circle>')
    legend = [("— error so far", _INHERITED), ("• the node's own error", _OWN), ("● at fault", _FAULT)]
    parts += [_text(_LEFT + 160 * index, 14, *entry) for index, entry in enumerate(legend)]
    parts.append(_text((_LEFT + _RIGHT) / 2, _BOTTOM + 20, f"{len(steps)} steps in execution order", anchor="middle"))
    return f'<svg viewBox="0 0 710 236" style="max-width:710px;width:100%" role="img">{"".join(parts)}</svg>'
