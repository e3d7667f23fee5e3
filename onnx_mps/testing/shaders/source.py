"""Metal source as text: expanding it, and finding one's way around it."""

import re
from pathlib import Path

import torch

from onnx_mps.testing.toolchain import run_compiler

INCLUDE = Path(__file__).with_name("include")
TORCH_INCLUDE = Path(torch.__file__).parent / "include"
SHADER_NAME = "program_source"  # what Apple's compiler calls it in messages
MACROS = ["-D__METAL__=1", "-D__METAL_VERSION__=310"]

_MARKER = re.compile(r'^# (\d+) "([^"]*)".*\n', re.MULTILINE)
_NOT_CODE = re.compile(r"""^#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.MULTILINE)
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


def preprocess(source: str) -> str:
    """Expand macros and torch's headers, and drop comments. `#include <metal_stdlib>` stays; line markers are added."""
    flags = ["-E", "-x", "c++", "-std=c++14", "-nostdinc", *MACROS, f"-I{INCLUDE}", f"-I{TORCH_INCLUDE}"]
    expanded = run_compiler([*flags, "-"], f'#include <stand_in/aliases.h>\n#line 1 "{SHADER_NAME}"\n{source}\n')
    kept = []
    markers = list(_MARKER.finditer(expanded))
    for marker, end in zip(markers, [*(following.start() for following in markers[1:]), len(expanded)]):
        line, file, text = marker[1], marker[2], expanded[marker.end() : end]
        if file == str(INCLUDE / "metal_stdlib") and line == "1":
            kept.append("#include <metal_stdlib>\n")
        elif text.strip() and not file.startswith(str(INCLUDE)):
            kept.append(f'# {line} "{file}"\n{text}')
    return "".join(kept)


def code_only(text: str) -> str:
    """The text with its literals and directives blanked, so that a search finds only code, at the same offsets."""
    return _NOT_CODE.sub(lambda match: " " * len(match[0]), text)


def locate(text: str, offset: int) -> tuple[str, int]:
    """The file and line from which this place in preprocessed text came."""
    *_, marker = _MARKER.finditer(text, 0, offset)
    return marker[2], int(marker[1]) + text.count("\n", marker.end(), offset)


def error_at(text: str, offset: int, message: str) -> SyntaxError:
    file, line = locate(text, offset)
    return SyntaxError(f"{file}:{line}: error: {message}")


def closing(code: str, start: int) -> int:
    """Where the bracket at `start` closes."""
    opener, depth = code[start], 0
    for bracket in re.compile(f"[{re.escape(opener + _CLOSERS[opener])}]").finditer(code, start):
        depth += 1 if bracket[0] == opener else -1
        if depth == 0:
            return bracket.start()
    raise SyntaxError(f"error: '{opener}' is never closed in: {code[start : start + 80]}")


def split_list(code: str) -> list[str]:
    """The items between the commas that no bracket encloses."""
    items, depth, start = [], 0, 0
    for token in re.finditer(r"<<|[(\[{<>}\]),]", code):
        depth += (token[0] in _CLOSERS) - (token[0] in _CLOSERS.values())
        if token[0] == "," and depth == 0:
            items.append(code[start : token.start()])
            start = token.end()
    return [item.strip() for item in [*items, code[start:]] if item.strip()]
