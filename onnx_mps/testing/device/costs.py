"""What one launch costs on a Mac: the bytes that it moves, its products' arithmetic, and its MPSGraph."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from onnx_mps.testing.counts import COUNTS
from onnx_mps.testing.device.call import OperatorCall

# In torch 2.16 nothing else reaches MPSGraph. `linear` arrives here as one of the products.
GRAPH_OPERATORS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "convolution", "convolution_backward"}
# These read only as much of their first operand as they return.
LOOKUPS = {"index_select", "embedding", "gather", "index", "take", "nll_loss_forward"}
# These do not read the operand that they write.
OVERWRITING = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_"}


class _Thread(threading.local):
    has_graphs = True


_THREAD = _Thread()


@contextlib.contextmanager
def without_graphs() -> Iterator[None]:
    """Count the products inside as MPS kernels that need no graph."""
    _THREAD.has_graphs = False
    try:
        yield
    finally:
        _THREAD.has_graphs = True


def count_costs(name: str, call: OperatorCall, results: list[Tensor]) -> None:
    """Add one launch of an operator to the counts."""
    read = operands = call.operands()
    if name in OVERWRITING:
        read = read[1:]
    elif name in LOOKUPS:
        read = [*results, *read[1:]]
    COUNTS.bytes_moved[name] += bytes_in(read) + bytes_in([*call.written(), *results])
    if name in _FLOPS:
        COUNTS.flops[name] += _FLOPS[name](call, results)
    if name in GRAPH_OPERATORS and _THREAD.has_graphs and call.x.is_floating_point():
        shapes = tuple(tuple(x.shape) for x in operands)
        settings = (call.stride, call.padding, call.dilation, call.groups, call.transposed, call.output_mask)
        COUNTS.graphs[name, call.x.dtype, shapes, repr(settings) if call.groups else ""] += 1


def bytes_in(tensors: Iterable[Any]) -> int:
    """The bytes of the distinct tensors on the device. An axis that is only expanded takes none."""
    total = 0
    for x in {id(x): x for x in tensors if isinstance(x, Tensor) and x.is_mps}.values():
        size = x.nbytes
        for length, stride in zip(x.shape, x.stride()):
            if stride == 0 and length:
                size //= length
        total += size
    return total


def _product(left: int) -> Callable[[OperatorCall, list[Tensor]], int]:
    """The function that counts the flops of a matrix product whose left factor is the tensor at this position."""
    return lambda call, results: 2 * results[0].numel() * call.tensors[left].shape[-1]


def _convolution(call: OperatorCall, result: Tensor) -> int:
    return 2 * (call.input if call.transposed else result).numel() * call.weight.shape[1:].numel()


def _attention(call: OperatorCall, results: list[Tensor]) -> int:
    """The flops of fused attention. The causal kernel skips the blocks that it hides."""
    flops = 2 * call.key.shape[-2] * (call.query.numel() + results[0].numel())
    return flops // 2 if call.is_causal else flops


_FLOPS: dict[str, Callable[[OperatorCall, list[Tensor]], int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm", "_weight_int4pack_mm", "_weight_int8pack_mm"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product(1)),
    "addbmm": lambda call, results: len(call.batch1) * _product(1)(call, results),
    "convolution": lambda call, results: _convolution(call, results[0]),
    "convolution_backward": lambda call, _: sum(call.output_mask[:2]) * _convolution(call, call.grad_output),
    "scaled_dot_product_attention": _attention,
}
