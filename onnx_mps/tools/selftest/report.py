"""What a self-test found, as data and as a table."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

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


@dataclass(frozen=True)
class SelftestReport:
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

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [Text(", ".join(f"{name} {value}" for name, value in self.versions.items()))]
        parts += [self._table(kind) for kind in dict.fromkeys(check.kind for check in self.checks)]
        for check in self.failures:
            parts.append(Text.assemble((f"{check.name} ({check.dtype}): ", "bold red"), check.problem or ""))
        total = len(self.checks)
        outcome = f"All {total} checks passed" if self.ok else f"{len(self.failures)} of {total} checks failed"
        summary = f"{outcome} on {self.device} in {self.seconds:.0f} s."
        return Group(*parts, Text(summary, style="bold green" if self.ok else "bold red"))

    def _table(self, kind: Kind) -> Table:
        cells = {(check.name, check.dtype): _cell(check) for check in self.checks if check.kind == kind}
        names, dtypes = (dict.fromkeys(keys) for keys in zip(*cells))
        table = Table(_HEADINGS[kind], box=box.SIMPLE_HEAD)
        for dtype in dtypes:
            table.add_column(dtype, justify="right")
        for name in names:
            table.add_row(Text(name), *(cells.get((name, dtype), "") for dtype in dtypes))
        return table


def _cell(check: Check) -> Text:
    if not check.ok:
        return Text("CRASHED" if check.crashed else "FAILED", "bold red")
    on_cpu = "" if check.cpu_milliseconds is None else f"({check.cpu_milliseconds:.2f}) "
    return Text.assemble(f"{check.milliseconds:.2f} ms {on_cpu}", ("ok", "green"))
