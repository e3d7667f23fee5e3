"""What a self-test found, as data and as a table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from onnx_mps.tools.reports import Grid, Line, Report

Kind = Literal["shader", "twin", "operator", "model", "device"]

_HEADINGS: dict[Kind, str] = {
    "shader": "Metal kernel",
    "twin": "Kernel's twin (shaders run on mps only)",
    "operator": "Operator",
    "model": "Whole model (in brackets: float32 on the CPU)",
    "device": "Device",
}


@dataclass(frozen=True)
class Check:
    """One kernel, operator or model at one dtype.

    milliseconds: of one call after the first, including the wait for the device. None if the check failed.
    problem: what went wrong, or None.
    cpu_milliseconds: for a whole model, of the same call on the CPU in float32.
    crashed: whether it ended or hung the process that ran it.
    """

    kind: Kind
    name: str
    dtype: str
    milliseconds: float | None = None
    problem: str | None = None
    cpu_milliseconds: float | None = None
    crashed: bool = False

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclass(frozen=True, repr=False)
class SelftestReport(Report):
    device: str
    versions: dict[str, str]
    checks: tuple[Check, ...]
    seconds: float

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.ok]

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self), "checks": [{**asdict(check), "ok": check.ok} for check in self.checks]}

    def blocks(self) -> Iterator[Line | Grid]:
        yield Line(", ".join(f"{name} {value}" for name, value in self.versions.items()))
        for kind in dict.fromkeys(check.kind for check in self.checks):
            cells = {(check.name, check.dtype): _cell(check) for check in self.checks if check.kind == kind}
            names, dtypes = (dict.fromkeys(keys) for keys in zip(*cells))
            rows = [(name, *(cells.get((name, dtype), "") for dtype in dtypes)) for name in names]
            yield Grid((_HEADINGS[kind], *dtypes), rows)
        for check in self.failures:
            yield Line(f"{check.name} ({check.dtype}):", "red")
            yield from map(Line, str(check.problem).splitlines())
        total = len(self.checks)
        outcome = f"All {total} checks passed" if self.ok else f"{len(self.failures)} of {total} checks failed"
        yield Line(f"{outcome} on {self.device} in {self.seconds:.0f} s.", "green" if self.ok else "red")


def _cell(check: Check) -> str:
    if not check.ok:
        return "CRASHED" if check.crashed else "FAILED"
    on_cpu = "" if check.cpu_milliseconds is None else f"({check.cpu_milliseconds:.2f}) "
    return f"{check.milliseconds:.2f} ms {on_cpu}ok"
