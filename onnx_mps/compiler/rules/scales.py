"""Rules for floats that a graph computes from sizes, such as `sqrt(3 * size)` or the ratio of two lengths.

The plain path computes them with small tensors on the host. Here that becomes one function of the sizes, which is
called before a program starts, and whose result is an argument of the shaders.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from onnx_mps.compiler.graph import Node, found_in, mapped
from onnx_mps.compiler.symbols import Polynomial, Scale, Unsupported
from onnx_mps.compiler.translation import Translation, is_formula, rule
from onnx_mps.compiler.values import HostCall, Opaque, Value
from onnx_mps.ops import runtime


def deferred(t: Translation, arguments: Any, keywords: Any) -> HostCall | None:
    """The present node as a call that is not made yet, if it reads no tensor of the program and ends in a number."""
    if any(found_in((arguments, keywords), Value | Opaque)) or not _ends_in_number(t.node):
        return None
    assert t.node.function
    return HostCall(t.node.function, arguments, keywords)


def _ends_in_number(node: Node) -> bool:
    is_arithmetic = node.function is runtime.fill or is_formula(node)
    return node.function is runtime.host_operand or (is_arithmetic and all(map(_ends_in_number, node.users)))


@rule(runtime.fill)
def _fill(t: Translation, items: Any, shape: Any, device: Any, dtype: Any) -> HostCall:
    if str(device) != "cpu" or not (call := deferred(t, (t.sizes(items), shape, device, dtype), {})):
        raise Unsupported
    return call


@rule(runtime.host_operand)
def _number(t: Translation, call: Any, device: Any, dtype: torch.dtype) -> float | Scale:
    if not (isinstance(call, HostCall) and dtype.is_floating_point):
        raise Unsupported
    sizes = list(dict.fromkeys(_sizes_in(call)))

    def scale(*values: int) -> float:
        return float(_evaluated(call, dict(zip(sizes, values))))

    scale.__name__ = f"scale_{t.node.slot}"
    found = t.symbols.compute(lru_cache(1024)(scale), *sizes)
    return Scale(found) if type(found) is Polynomial else found


def _sizes_in(call: HostCall) -> list[Polynomial]:
    inner = [size for each in found_in(call.arguments, HostCall) for size in _sizes_in(each)]
    return [*found_in(call.arguments, Polynomial), *inner]


def _evaluated(x: Any, sizes: dict[Polynomial, int]) -> Any:
    if isinstance(x, HostCall):
        return x.function(*mapped(x.arguments, lambda each: _evaluated(each, sizes)), **x.keywords)
    return sizes[x] if type(x) is Polynomial else x
