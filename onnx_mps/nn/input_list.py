"""A model's inputs in a few lines, for error messages."""

from __future__ import annotations

import re
from collections.abc import Iterable

_MOST_LISTED = 12


def describe_inputs(inputs: Iterable[tuple[str, str]]) -> str:
    """Describe a model's inputs, given as pairs of a name and a type.

    Inputs whose names differ only in a number, as a cache's do, are listed once.
    """
    families: dict[tuple[str, str], list[str]] = {}
    for name, description in inputs:
        families.setdefault((re.sub(r"\d+", "0", name), description), []).append(name)
    entries = []
    for (_, description), names in families.items():
        if len(names) > 2:
            entries.append(f"{names[0]!r} to {names[-1]!r} ({description})")
        else:
            entries += [f"{name!r} ({description})" for name in names]
    if len(entries) > _MOST_LISTED:
        entries[_MOST_LISTED:] = ["and more, which `onnx_inputs` lists"]
    text = "the model takes " + (", ".join(entries) or "no inputs")
    if any(re.match(r"past_(key|value|\d)", name) for name, _ in families):
        text += ".\nThis is a decoder with a cache. onnx_mps.from_pretrained(folder) supplies the cache and positions"
        text += ", and has `generate`"
    return text
