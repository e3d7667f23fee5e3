"""An index out of range raises only when the host next waits, which is often in the caller's code, as in `.cpu()`.

Checking indices sooner would cost every call a wait or a launch. So the error itself is given the likely cause: as a
`torch.AcceleratorError` about an index is made, it asks the models that ran last about the size that it mentions.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

# Every indexing kernel of the backend words its complaint so.
_COMPLAINT = re.compile(r"index (-?\d+) is out of bounds for dimension (?:\d+ )?with size (\d+)")

_MOST_ASKED = 4

# Gets what is watched, the bad index and the axis's size. Gives a sentence, or None if it has no such axis.
Explain = Callable[[Any, int, int], str | None]

_watched: weakref.WeakKeyDictionary[Any, Explain] = weakref.WeakKeyDictionary()


def watch(subject: Any, explain: Explain) -> None:
    """`subject` is about to run. While it lives, what `explain` says of it may be added to a late error."""
    _watched.pop(subject, None)  # so that the latest to run comes last
    _watched[subject] = explain
    if torch.AcceleratorError.__init__ is not _initialise_with_causes:
        torch.AcceleratorError.__init__ = _initialise_with_causes  # type: ignore[method-assign, assignment]


def is_late_index_error(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) and _COMPLAINT.search(str(error)) is not None


def _initialise_with_causes(error: RuntimeError, *arguments: Any) -> None:
    message = arguments[0] if len(arguments) == 1 else None
    if isinstance(message, str) and (found := _COMPLAINT.search(message)):
        latest = list(_watched.items())[: -_MOST_ASKED - 1 : -1]
        causes = (explain(subject, int(found[1]), int(found[2])) for subject, explain in latest)
        if (cause := next(filter(None, causes), None)) and cause not in message:
            arguments = (f"{message}\n{cause}",)
    RuntimeError.__init__(error, *arguments)
