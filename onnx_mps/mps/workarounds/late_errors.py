"""An index out of range raises only when the host next waits, which is often in the caller's code, as in `.cpu()`.

Checking indices sooner would cost every call a wait or a launch. So the error itself is given the likely cause: once
something is watched, a `torch.AcceleratorError` about an index asks the watchers about the size that it mentions.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

# Every indexing kernel of the backend words its complaint so.
_COMPLAINT = re.compile(r"index (-?\d+) is out of bounds for dimension (?:\d+ )?with size (\d+)")

# Gets what is watched, the bad index and the axis's size. Gives a sentence, or None if it has no such axis.
Explain = Callable[[Any, int, int], str | None]

_watched: weakref.WeakKeyDictionary[Any, Explain] = weakref.WeakKeyDictionary()


def watch(subject: Any, explain: Explain) -> None:
    """For as long as `subject` lives, add what `explain` says to late errors about an index."""
    _watched[subject] = explain
    torch.AcceleratorError.__init__ = _initialise_with_causes  # type: ignore[method-assign]


def is_late_index_error(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) and _COMPLAINT.search(str(error)) is not None


def _initialise_with_causes(error: RuntimeError, *arguments: Any) -> None:
    message = arguments[0] if len(arguments) == 1 else None
    if isinstance(message, str) and (found := _COMPLAINT.search(message)):
        causes = [explain(subject, int(found[1]), int(found[2])) for subject, explain in list(_watched.items())]
        new = [cause for cause in dict.fromkeys(causes) if cause and cause not in message]
        arguments = ("\n".join([message, *new]),)
    RuntimeError.__init__(error, *arguments)
