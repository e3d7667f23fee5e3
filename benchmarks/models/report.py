"""The results as Markdown tables and as a plot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.models.contenders import FROZEN, ORIGINAL, OURS, PEERS

Row = dict[str, Any]
_MOST_WEIGHTS = 0.98  # a step that trains fewer of them is another task


def _cases(rows: Iterable[Row], task: str) -> dict[tuple[str, int], dict[str, Row]]:
    cases: dict[tuple[str, int], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        if row.get("task") == task and "ms" in row:
            cases[row["model"], row["batch"]][row["contender"]] = row
    return cases


def _trained_share(case: dict[str, Row], name: str) -> float:
    return case[name].get("trained", 1) / case[ORIGINAL].get("trained", 1) if ORIGINAL in case else 1


def _time(case: dict[str, Row], name: str) -> str:
    if name not in case:
        return "fails"
    share = _trained_share(case, name)
    return f"{case[name]['ms']:.2f}" + (f" (trains {share:.0%})" if share < _MOST_WEIGHTS else "")


def _ratio(case: dict[str, Row], key: str) -> str:
    return f"{case[OURS][key] / case[ORIGINAL][key]:.2f}" if key in case[OURS] else ""


def tables(rows: list[Row]) -> Iterator[str]:
    for task, names in {
        "inference": (OURS, FROZEN, ORIGINAL, *PEERS),
        "training": (OURS, ORIGINAL, *PEERS),
        "cpu": (OURS, FROZEN, "onnxruntime"),
    }.items():
        ratios = {"time ÷ original": "ms", "memory ÷ original": "peak_bytes"} if ORIGINAL in names else {}
        header = ["model", "batch", *names, *ratios]
        yield f"\n{task}, ms\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}"
        for (model, batch), case in _cases(rows, task).items():
            cells = [model, str(batch), *(_time(case, n) for n in names), *(_ratio(case, k) for k in ratios.values())]
            yield f"| {' | '.join(cells)} |"
    yield ""
    for row in rows:
        if "failure" in row:
            yield f"{row['model']}, {row['contender']}, {row.get('task', 'any task')}: {row['failure']}"
        elif "error" in row and row["contender"] in (OURS, FROZEN):
            yield f"{row['model']}, {row['contender']}: differs from onnxruntime by {row['error']:.1e}"


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    styles = dict(zip((OURS, *PEERS), (("#0b5cad", "o"), ("#d9822b", "s"), ("#8a8a8a", "^"), ("#2f9e6e", "D"))))
    for axes, task in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("inference", "training")):
        cases = _cases(rows, task)
        for name, (colour, marker) in reversed(styles.items()):
            points = [
                (case[name]["ms"] / case[ORIGINAL]["ms"], place)
                for place, case in enumerate(cases.values())
                if name in case and _trained_share(case, name) >= _MOST_WEIGHTS
            ]
            axes.plot([x for x, _ in points], [y for _, y in points], marker, color=colour, label=name)
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_xscale("log")
        axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5×", "1×", "2×", "4×", "8×"])
        axes.minorticks_off()
        axes.set_yticks(range(len(cases)), [f"{model}, batch {batch}" for model, batch in cases])
        axes.set(title=task.capitalize(), xlabel="time ÷ the original PyTorch model's (left is faster)")
        axes.set_ylim(len(cases) - 0.5, -0.5)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, reverse=True)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
