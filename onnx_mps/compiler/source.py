"""Generated Python functions, on the plain path and in compiled programs alike.

Text from a model enters their source only as a quoted string. The source is registered with `linecache`, so that
tracebacks, `inspect.getsource` and pdb show it.
"""

from __future__ import annotations

import keyword
import linecache
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import torch

from onnx_mps.text import unique

_FILE_NUMBERS = count()


class Source:
    """Writes the expressions of one function, and collects the objects that they name."""

    def __init__(self) -> None:
        self.globals: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def constant(self, value: Any, hint: str | None = None) -> str:
        """The name of a global that holds the value."""
        if id(value) not in self._names:
            own = getattr(value, "__name__", type(value).__name__.lower())
            hint = hint or (str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(own))
            name = unique(re.sub(r"\W", "_", hint, flags=re.ASCII).lstrip("_0123456789") or "object", self.is_taken)
            self._names[id(value)], self.globals[name] = name, value
        return self._names[id(value)]

    def is_taken(self, name: str) -> bool:
        return name in self.globals or name in _RESERVED or keyword.iskeyword(name) or not name.isidentifier()

    def text(self, value: Any) -> str:
        """The source text of an argument."""
        if isinstance(value, tuple):
            items = "".join(f"{self.text(item)}, " for item in value)
            kind = self.constant(type(value)) if hasattr(value, "_fields") else ""
            return f"{kind}({items[:-2] if len(value) > 1 else items.rstrip()})"
        if isinstance(value, list):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.text(key)}: {self.text(item)}' for key, item in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        return self.leaf(value)

    def leaf(self, value: Any) -> str:
        """The source text of an argument that holds no others."""
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        return repr(value) if value is None or type(value) in (bool, int, float, str) else self.constant(value)

    def arguments(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        texts = [self.text(argument) for argument in arguments]
        for name, argument in keywords.items():
            is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
            texts.append(f"{name}={self.text(argument)}" if is_plain else f"**{{{name!r}: {self.text(argument)}}}")
        return ", ".join(texts)

    def call(self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        return f"{self.constant(function)}({self.arguments(arguments, keywords)})"

    def function(self, name: str, parameters: str, lines: Sequence[str]) -> Callable[..., Any]:
        return define("\n    ".join([f"def {name}({parameters}):", *lines]) + "\n", name, self.globals)


# What generated code calls its own variables, and the built-in functions that it uses.
_RESERVED = {
    "self",
    "values",
    "weights",
    "sizes",
    "saved",
    "upstream",
    "x",
    "float",
    "slice",
    "type",
    "int",
    "isinstance",
}


def define(source: str, name: str, names: Mapping[str, Any]) -> Callable[..., Any]:
    """The function `name` that the source defines, with `names` as its globals."""
    file, namespace = f"<onnx_mps {name} {next(_FILE_NUMBERS)}>", {"__name__": __name__, **names}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    function = namespace.pop(name)
    weakref.finalize(function.__code__, linecache.cache.pop, file, None)
    return function
