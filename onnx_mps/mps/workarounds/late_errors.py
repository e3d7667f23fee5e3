"""Explains an index out of range, which mps reports only when the host next waits, often in the caller's code.

Checking indices sooner would cost every call a wait or a launch. So where the wait is one of ours, the error is given
its likely cause: the models that ran last are asked about the size that it mentions.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from onnx_mps.errors import ExecutionError

# Every indexing kernel of the backend words its complaint so.
_COMPLAINT = re.compile(r"index (-?\d+) is out of bounds for dimension (?:\d+ )?with size (\d+)")

_MOST_ASKED = 4

# Gets what is watched, the bad index and the axis's size. Gives a sentence, or None if it has no such axis.
Explain = Callable[[Any, int, int], str | None]

_watched: weakref.WeakKeyDictionary[Any, Explain] = weakref.WeakKeyDictionary()


def watch(subject: Any, explain: Explain) -> None:
    """Note that `subject` is about to run. While it lives, what `explain` says of it may be added to a late error."""
    _watched.pop(subject, None)  # so that the latest to run comes last
    _watched[subject] = explain


def explained(error: BaseException) -> ExecutionError | None:
    """The error to raise in place of a late one about an index, with its likely cause. None for any other error."""
    found = _COMPLAINT.search(str(error)) if isinstance(error, torch.AcceleratorError) else None
    if found is None:
        return None
    latest = list(_watched.items())[: -_MOST_ASKED - 1 : -1]
    causes = (explain(subject, int(found[1]), int(found[2])) for subject, explain in latest)
    cause = next(filter(None, causes), None)
    return ExecutionError(f"{error}\n{cause}" if cause else str(error))
