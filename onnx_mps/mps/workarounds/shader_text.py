"""Keeps shader source in ASCII, as torch hands it to Metal. Any other character spoils it, even in a comment."""

from __future__ import annotations

import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def as_ascii(source: str) -> str:
    """The source with "?" for other characters in comments. Raises SyntaxError if the code itself has any."""
    source = _COMMENT.sub(lambda comment: comment[0].encode("ascii", "replace").decode(), source)
    for number, line in enumerate(source.split("\n"), 1):
        if not line.isascii():
            raise SyntaxError(f"line {number} of the shader is not ASCII: {line.strip()!a}")
    return source
