"""Finds what C++ compilers accept, but Apple's refuses on some Mac or compiles wrongly."""

import re
from collections.abc import Iterator

from onnx_mps.testing.shaders.signatures import ADDRESS_SPACE, ATTRIBUTE
from onnx_mps.testing.shaders.source import SHADER_NAME, closing, code_only, locate, preprocess

Finding = tuple[int, str]  # an offset in the code, and what is wrong there

FORBIDDEN = {
    r"\bisnan\b": "isnan misbehaves on M2: write x != x",
    r"(?:[=(,]|\breturn)\s*\[[^\[\]]*\]\s*[({]": "a lambda needs Metal 3.2",
    r"\bif\s+constexpr\b": "if constexpr needs Metal 4",
    r"\bauto\s*&?\s*\[": "a structured binding needs Metal 4",
    r"\b(?:double|long\s+long)\b|\b\d+[uU]?(?:ll|LL)\b": "Metal has no double and no long long",
    r"\bstd\s*::": "Metal has no std::",
    r"\b(?:new|delete|goto|virtual|throw|try)\b": "Metal has no new, delete, goto, virtual functions or exceptions",
    r"\b(?:vertex|fragment)\b|\b(?:float|u?int|u?long|auto|bool)\s+half\b": "this name is reserved in Metal",
    r"\bmemory_order_(?!relaxed)\w+": "only memory_order_relaxed works on every Mac",
}
BUILT_IN_TYPES = r"void|auto|(?:packed_)?(?:bool|half|b?float|u?(?:char|short|int|long))[234]?|u?int\d+_t|atomic_\w+"
_BRACKETED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")


def lint_shader(source: str) -> list[str]:
    """One message for each place in Metal source that leaves the language that is safe on every Mac."""
    text = preprocess(source)
    code = ATTRIBUTE.sub(lambda attribute: " " * len(attribute[0]), code_only(text))
    findings = [(found.start(), why) for pattern, why in FORBIDDEN.items() for found in re.finditer(pattern, code)]
    findings += [*_remainders_of_quotients(code), *_missing_address_spaces(code)]
    places = [(*locate(text, offset), why) for offset, why in sorted(findings)]
    return [f"{file}:{line}: {why}" for file, line, why in places if file == SHADER_NAME]


def _remainders_of_quotients(code: str) -> Iterator[Finding]:
    """Find each integer `(x / A) % B`.

    That includes a quotient that passes through a variable, since the optimiser sees the same expression.
    """
    why = "Apple's compiler gets integer (x / A) % B wrong: keep the quotient in a volatile variable"
    for statement in re.finditer(r"[^;{}]*%[^;{}]*", code):
        for remainder in re.finditer("%", statement[0]):
            if _ends_in_quotient(statement[0][: remainder.start()]):
                yield statement.start() + remainder.start(), why
    for assignment in re.finditer(r"\b(\w+)\s*(/?)=(?!=)(?=([^;{}]*);)", code):
        name, value = assignment[1], _flattened(assignment[3]).split(",")[0]
        if (assignment[2] or _ends_in_quotient(value)) and not re.search(rf"\bvolatile\b[^;(){{}}]*\b{name}\b", code):
            end_of_block = closing("{" + code[assignment.end() :] + "}", 0) + assignment.end()
            uses = re.compile(rf"(?<![.\w]){name}\s*%").finditer(code, assignment.end(), end_of_block)
            yield from ((use.start(), why) for use in uses)


def _ends_in_quotient(expression: str) -> bool:
    expression = expression.rstrip()
    if re.search(r"/\s*[\w.\s]+$", _flattened(expression)):
        return True
    # Parentheses and casts hide nothing from the optimiser, but a call's or subscript's contents are not its value.
    for opening in re.finditer(rf"(?:\b(?:{BUILT_IN_TYPES})|[^\w\s]|\breturn|^)\s*\((?=.*\)$)", expression, re.DOTALL):
        inner = expression[opening.end() : -1]
        if not re.search(r"[()]", _flattened(inner)):
            return _ends_in_quotient(inner) and not re.search(r"[-+,]", _flattened(inner))
    return False


def _flattened(expression: str) -> str:
    """The expression with a plain word in the place of each bracketed part."""
    while _BRACKETED.search(expression):
        expression = _BRACKETED.sub("_", expression)
    return expression


def _missing_address_spaces(code: str) -> Iterator[Finding]:
    own_types = re.findall(r"\b(?:struct|class|typename|using|typedef[\w\s]*)\s+(\w+)\s*[{,>=;]", code)
    types = "|".join([BUILT_IN_TYPES, "vec", "atomic", "array", *own_types])
    qualifiers = r"(?:\b(?:const|volatile|unsigned|device|constant|threadgroup|thread)\b\s*)*"
    pointer = rf"{qualifiers}(?:\w*::)*\b(?:{types})\b(?:<[^;()<>]*>)?\s*{qualifiers}(?:\*|&(?!&))"
    for found in re.finditer(pointer, code):
        if not ADDRESS_SPACE.search(found[0]):
            yield found.start(), "a pointer or reference must name device, constant, thread or threadgroup"
