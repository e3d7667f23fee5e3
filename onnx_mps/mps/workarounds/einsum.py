"""Einstein summation whose products go through `workarounds.matmul`."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.matmul import LONG_SUM, matmul


def einsum(equation: str, *operands: Tensor) -> Tensor:
    first = operands[0]
    if not first.is_floating_point():
        # torch sums integers into int64 and then refuses to multiply those with narrower ones.
        return _pair_by_pair(equation, [x.long() for x in operands]).to(first.dtype)
    if first.is_mps and not all(0 < x.numel() < LONG_SUM for x in operands):
        return _pair_by_pair(equation, operands)
    return torch.einsum(equation, *operands)


def _pair_by_pair(equation: str, operands: Sequence[Tensor]) -> Tensor:
    terms, output = _spell_out(equation, operands)
    result, labels = operands[0], terms[0]
    for i in range(1, len(operands)):
        result, labels = _contract(result, labels, operands[i], terms[i], needed="".join(terms[i + 1 :]) + output)
    return torch.einsum(f"{labels}->{output}", result)


def _spell_out(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """One letter for each axis of each operand and of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    terms = inputs.split(",")
    covered = [x.dim() - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(covered)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, covered)]
    return terms, output.replace("...", spare)


def _contract(a: Tensor, left: str, b: Tensor, right: str, needed: str) -> tuple[Tensor, str]:
    batch = "".join(axis for axis in dict.fromkeys(left) if axis in right and axis in needed)
    summed = "".join(axis for axis in dict.fromkeys(left) if axis in right and axis not in needed)
    rows = "".join(axis for axis in dict.fromkeys(left) if axis not in right and axis in needed)
    columns = "".join(axis for axis in dict.fromkeys(right) if axis not in left and axis in needed)
    a, b = torch.einsum(f"{left}->{batch}{rows}{summed}", a), torch.einsum(f"{right}->{batch}{columns}{summed}", b)
    inner = torch.broadcast_shapes(a.shape[len(batch + rows) :], b.shape[len(batch + columns) :])
    outer, matrices = [], []
    for x, free in ((a, rows), (b, columns)):
        leading, sizes = x.shape[: len(batch)], x.shape[len(batch) : len(batch + free)]
        matrices.append(x.expand([*leading, *sizes, *inner]).reshape(*leading, math.prod(sizes), math.prod(inner)))
        outer += list(sizes)
    product = matmul(matrices[0], matrices[1].mT)
    return product.reshape([*product.shape[:-2], *outer]), batch + rows + columns
