"""Writes a chain into a shader's template.

The text comes from the templates, from the expressions that operators declare and from the table of types below. A
model decides which operators follow each other, and nothing else: its names never get here, and its numbers and sizes
are arguments of the launch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from string import Template

import torch

from onnx_mps.mps.kernels.generated.chain import Chain, Slot, compared_in
from onnx_mps.mps.kernels.library import METAL_TYPES, read_source, specialise

_INTEGERS = {torch.int64: "long", torch.int32: "int", torch.int16: "short", torch.int8: "char", torch.uint8: "uchar"}
ELEMENT_TYPES = METAL_TYPES | {torch.bool: "bool"} | _INTEGERS


def generate(template: str, chain: Chain, dtypes: Sequence[torch.dtype], computes_first: bool = False) -> str:
    """The source for slots of these dtypes. With `computes_first`, the template fills in the first operand itself."""
    text, stored = _template(template), range(int(computes_first), chain.operands)
    taken = text.count("[[buffer(")
    buffers = [
        f"    device const {ELEMENT_TYPES[dtypes[slot]]}* operand{slot} [[buffer({taken + index})]],"
        for index, slot in enumerate(stored)
    ]
    loads = [
        f"{_computed_as(dtypes[slot])}(operand{slot}[PLACE({index}, column)])" for index, slot in enumerate(stored)
    ]
    source = Template(text).substitute(
        result=ELEMENT_TYPES[dtypes[-1]],
        count=len(stored),
        buffers="\n".join(buffers),
        fields="\n".join(f"  {_computed_as(dtypes[slot])} slot{slot};" for slot in range(chain.operands)),
        loads=", ".join(["0.0f"] * computes_first + loads),
        statements="\n".join(_statements(chain, dtypes)),
    )
    return specialise(source, torch.float32)


@cache
def _template(name: str) -> str:
    return read_source(Path(__file__).with_name(f"{name}.metal"))


def _computed_as(dtype: torch.dtype) -> str:
    """Booleans become 0 and 1. Integers stay exact, for the comparisons that read them."""
    return "long" if dtype in _INTEGERS else "float"


def _statements(chain: Chain, dtypes: Sequence[torch.dtype]) -> Iterator[str]:
    positions = count()
    for slot in range(chain.operands):
        yield f"  const {_computed_as(dtypes[slot])} slot{slot} = elements.slot{slot};"
    for slot, step in enumerate(chain.steps, chain.operands):
        yield f"  float slot{slot};\n  {{"
        half = compared_in(step, dtypes, slot)
        for name, meaning in step.variables.items():
            kind = _computed_as(dtypes[meaning.index]) if isinstance(meaning, Slot) else "float"
            value = f"slot{meaning.index}" if isinstance(meaning, Slot) else f"numbers[{next(positions)}]"
            yield f"    const {kind} {name} = {f'float({ELEMENT_TYPES[half]}({value}))' if half else value};"
        expression = f"float({step.expression})"
        if dtypes[slot].is_floating_point:
            expression = re.sub(r"\bLARGEST\b", f"{torch.finfo(dtypes[slot]).max!r}f", expression)
            if step.types_keyword:
                expression = f"float({ELEMENT_TYPES[dtypes[slot]]}({expression}))"
        yield f"    slot{slot} = {expression};\n  }}"
    yield f"  return slot{len(dtypes) - 1};"
