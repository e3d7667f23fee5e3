"""The error for changes that a file cannot express."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_mps.errors import SaveError

_MOST_LISTED = 10


def refusal(*problems: str) -> SaveError:
    lines = list(problems[:_MOST_LISTED])
    if len(problems) > _MOST_LISTED:
        lines.append(f"and {len(problems) - _MOST_LISTED} more")
    return SaveError("The original graph cannot express this module:" + "".join(f"\n  - {line}" for line in lines))


def refuse_any(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise refusal(*found)


def label(path: str) -> str:
    return repr(path) if path else "the module"
