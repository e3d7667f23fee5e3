"""Rewrites the tables at the end of operators.md from the registry: `python docs/operator_table.py`."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import onnx
from onnx.defs import OpSchema

from onnx_mps.analysis.support import CONTROL_FLOW, OLDEST_OPSET, REVIEWED_OPSET, needs_reference
from onnx_mps.ir import INTERNAL, Node
from onnx_mps.ir.operators import Operator, find, operators

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- The rest of this page is written by operator_table.py. -->\n"

_HEADER = ["| Operator | Versions | Runs as | Notes |", "|---|---|---|---|"]


def schemas(domain: str = "") -> dict[str, list[OpSchema]]:
    """For each operator, its versions that hold at some opset from the oldest supported one."""
    by_name: dict[str, list[OpSchema]] = defaultdict(list)
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: (s.name, s.since_version)):
        if schema.domain == domain:
            if not domain and schema.since_version <= OLDEST_OPSET:
                by_name[schema.name].clear()
            by_name[schema.name].append(schema)
    return by_name


def route(schema: OpSchema) -> str | None:
    """How a node of this version is computed, if it is."""
    if find(schema.domain, schema.name, schema.since_version):
        return "torch"
    if schema.name in CONTROL_FLOW:
        return "control flow"
    if schema.name == "Constant":
        return "stored value"
    only_strings = any(
        set(value.types) == {"tensor(string)"} or value.type_str == "tensor(string)" for value in schema.inputs
    )
    if only_strings or needs_reference(Node(schema.name, [], [], {}, schema.domain, schema.since_version, [])):
        return "host"
    if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return "function body"
    return None


def _notes(operator: Operator | None) -> str:
    if operator is None:
        return ""
    notes = [operator.shader and f"shader `{operator.shader}`", operator.waits and f"waits: {operator.waits}"]
    return "; ".join(filter(None, [*notes, "random" if operator.random else None]))


def _standard_rows() -> list[str]:
    rows = []
    for name, versions in schemas().items():
        reviewed = [schema for schema in versions if schema.since_version <= REVIEWED_OPSET]
        if reviewed:
            numbers = ", ".join(str(schema.since_version) for schema in reviewed)
            routes = ", ".join(dict.fromkeys(route(schema) or "removed" for schema in reviewed))
            rows.append(f"| {name} | {numbers} | {routes} | {_notes(find('', name, REVIEWED_OPSET))} |")
    return rows


def tables() -> str:
    lines = ["### ai.onnx", "", *_HEADER, *_standard_rows()]
    others: dict[str, dict[str, Operator]] = defaultdict(dict)
    for operator in operators():
        if operator.domain != INTERNAL and (operator.domain or not onnx.defs.has(operator.name)):
            others[operator.domain or "onnxruntime's additions to ai.onnx"][operator.name] = operator
    for domain, by_name in sorted(others.items()):
        lines += ["", f"### {domain}", "", "| Operator | Notes |", "|---|---|"]
        lines += [f"| {name} | {_notes(operator)} |" for name, operator in by_name.items()]
    return "\n".join(lines) + "\n"


def current_page() -> str:
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n{tables()}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
