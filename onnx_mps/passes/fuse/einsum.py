"""Makes a MatMul of an Einsum that is a batched product, so that attention written with it is recognised."""

from __future__ import annotations

import re

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Value
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, rule
from onnx_mps.passes.fuse.no_ops import transposed


@rule(op("Einsum", anything("a"), anything("b")).where(is_float))
def batched_product(match: Match, editor: Editor) -> bool:
    equation = re.fullmatch(
        r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", editor.current.attributes["equation"].replace(" ", "")
    )
    if equation is None or len(editor.current.inputs) != 2:
        return False
    left, right, result = equation.groups()
    operands: list[tuple[Value, str]] = [(match.names["a"], left), (match.names["b"], right)]
    batch = "".join(axis for axis in result if axis in left and axis in right)
    free, summed = [axis for axis in result if axis not in batch], "".join(set(left + right) - set(result))
    if not batch or len(free) != 2 or len(summed) != 1 or len(set(result)) != len(result):
        return False
    rows, columns = free
    wanted = (batch + rows + summed, batch + summed + columns)
    ordered = list(zip(operands if rows in left else operands[::-1], wanted))
    if any(sorted(axes) != sorted(order) or x.rank != len(axes) for (x, axes), order in ordered):
        return False
    factors = [transposed(x, tuple(map(axes.index, order)), editor) for (x, axes), order in ordered]
    product = editor.add("MatMul", *factors)
    editor.become_as(transposed(product, tuple(map((batch + rows + columns).index, result)), editor))
    return True


RULES = (batched_product,)
