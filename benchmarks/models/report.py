"""The results as Markdown tables and as a plot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.models.contenders import COMPILED, FLOOR, FROZEN, ORIGINAL, OURS, PEERS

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


def _ratio(case: dict[str, Row], name: str, other: str, key: str = "ms") -> str:
    if key not in case.get(name, {}) or other not in case:
        return ""
    return f"{case[name]['over'][other][1] if key == 'ms' else case[name][key] / case[other][key]:.2f}"


def _spread(case: dict[str, Row]) -> str:
    """The widest distance between the quartiles, over the median, among our ratios to the original."""
    ratios = [case[name]["over"][ORIGINAL] for name in (OURS, FROZEN) if name in case]
    return f"{max((high - low) / median for low, median, high in ratios):.0%}"


def _table(title: str, header: list[str], lines: Iterable[list[object]]) -> Iterator[str]:
    yield f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}"
    yield from (f"| {' | '.join(map(str, cells))} |" for cells in lines)


def _beside_original(rows: list[Row], task: str, ours: list[str], others: list[str]) -> Iterator[str]:
    ratios = [
        (f"{name} ÷ original{label}", name, key)
        for label, key in (("", "ms"), (", memory", "peak_bytes"))
        for name in ours
    ]
    lines = (
        [
            *key,
            *(_time(case, name) if name in case else "" for name in (*ours, ORIGINAL, *others)),
            *(_ratio(case, name, ORIGINAL, key) for _, name, key in ratios),
            _spread(case),
        ]
        for key, case in _cases(rows, task).items()
    )
    header = ["model", "batch", *ours, ORIGINAL, *others, *(label for label, _, _ in ratios), "spread"]
    return _table(f"{task}, ms", header, lines)


def _quantized(rows: list[Row]) -> Iterator[str]:
    lines = (
        [
            name,
            batch,
            _time(case, name),
            *(_ratio(case, name, other) for other in (FROZEN, ORIGINAL)),
            _ratio(case, name, ORIGINAL, "peak_bytes"),
        ]
        for (_, batch), case in _cases(rows, "inference").items()
        for name in case
        if name not in (OURS, FROZEN, ORIGINAL, COMPILED, FLOOR, *PEERS)
    )
    return _table(
        "quantised files, frozen", ["file", "batch", "ms", "÷ frozen float", "÷ original", "÷ original, memory"], lines
    )


def _decoding(rows: list[Row]) -> Iterator[str]:
    lines = (
        [
            model,
            *(f"{1e3 * case[name]['tokens'] / case[name]['ms']:.0f}" for name in (FROZEN, ORIGINAL)),
            _ratio(case, ORIGINAL, FROZEN),
            _spread(case),
        ]
        for (model, _), case in _cases(rows, "decoding").items()
    )
    return _table("tokens a second", ["model", "4 bits, frozen", "transformers, float16", "ratio", "spread"], lines)


def _start(rows: list[Row]) -> Iterator[str]:
    lines = (
        [
            row["model"],
            row["contender"],
            *(f"{row[key]:.2f}" for key in ("load_s", "session_s")),
            f"{row['load_s'] / row['session_s']:.1f}",
            f"{row['first_call_s']:.2f}",
            row["shaders"],
        ]
        for row in rows
        if row.get("task") == "start"
    )
    return _table("start, s", ["file", "as", "`load`", "onnxruntime", "ratio", "first call", "shaders"], lines)


def _launches(rows: list[Row]) -> Iterator[str]:
    calls = {row["contender"]: row for row in rows if row.get("task") == "launch"}
    lines = ([name, f"{row['us']:.1f}", _ratio(calls, name, "torch.add")] for name, row in calls.items())
    return _table("one launch on the host", ["call", "µs", "÷ torch.add"], lines)


def _peers(rows: list[Row], task: str) -> Iterator[str]:
    lines = ([*key, *(_time(case, name) for name in (OURS, *PEERS))] for key, case in _cases(rows, task).items())
    return _table(f"other converters, {task}, ms", ["model", "batch", OURS, *PEERS], lines)


def tables(rows: list[Row]) -> Iterator[str]:
    yield from _beside_original(rows, "inference", [OURS, FROZEN], [COMPILED, FLOOR])
    yield from _beside_original(rows, "training", [OURS], [])
    yield from (*_quantized(rows), *_decoding(rows), *_start(rows))
    yield from _launches(rows)
    if any(row.get("contender") in PEERS for row in rows):
        yield from (*_peers(rows, "inference"), *_peers(rows, "training"))
    yield ""
    for row in rows:
        if "failure" in row:
            yield f"{row.get('model')}, {row['contender']}, {row.get('task', 'any task')}: {row['failure']}"
        elif "error" in row and row["contender"] not in PEERS:
            verdict = f", OVER ITS LIMIT of {row['limit']}" if row["error"] > row.get("limit", 1) else ""
            yield f"{row['model']}, {row['contender']}: differs from onnxruntime by {row['error']:.1e}{verdict}"


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    styles = dict(
        zip(
            (FROZEN, OURS, *PEERS),
            (("#62b0f0", "*"), ("#0b5cad", "o"), ("#d9822b", "s"), ("#8a8a8a", "^"), ("#2f9e6e", "D")),
        )
    )
    for axes, task in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("inference", "training")):
        cases = _cases(rows, task)
        for name, (colour, marker) in reversed(styles.items()):
            points = [
                (case[name]["over"][ORIGINAL][1], place)
                for place, case in enumerate(cases.values())
                if name in case and _trained_share(case, name) >= _MOST_WEIGHTS
            ]
            label = name if name in PEERS else f"onnx-mps, {name}"
            axes.plot([x for x, _ in points], [y for _, y in points], marker, color=colour, label=label)
        axes.axvline(1, color="black", linewidth=0.8, zorder=0)
        axes.set_xscale("log")
        axes.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25×", "0.5×", "1×", "2×", "4×", "8×"])
        axes.minorticks_off()
        axes.set_yticks(range(len(cases)), [f"{model}, batch {batch}" for model, batch in cases])
        axes.set(title=task.capitalize(), xlabel="time ÷ the original PyTorch model's (left is faster)")
        axes.set_ylim(len(cases) - 0.5, -0.5)
        axes.grid(axis="y", alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, reverse=True)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
