"""The error for a module that no file can express."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_mps.errors import SaveError
from onnx_mps.text import printable

_MOST_LISTED = 10


def refusal(*problems: str) -> SaveError:
    lines = list(problems[:_MOST_LISTED])
    if len(problems) > _MOST_LISTED:
        lines.append(f"and {len(problems) - _MOST_LISTED} more")
    return SaveError("The file would not compute what the module does:" + "".join(f"\n  - {line}" for line in lines))


def refuse_any(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise refusal(*found)


def label(path: str) -> str:
    return repr(path) if path else "the module"


def brief(error: BaseException) -> str:
    """The error's class and the first line of its message."""
    return printable(f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}")


def ask_for_example(*reasons: str) -> SaveError:
    request = "To have the new code exported, pass example_inputs=... with the inputs of one call."
    if any(".Identity," in reason for reason in reasons):
        request += " To cut off a head instead, use load(path, outputs=[...])."
    return SaveError(f"{refusal(*reasons)}\n{request}")


def out_of_place(path: str) -> SaveError:
    return refusal(
        f"{path!r} reads values of its file besides its arguments; save it in its place, in a block around it"
    )
