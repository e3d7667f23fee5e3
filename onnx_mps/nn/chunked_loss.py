"""A language model's head and its loss together, a chunk of tokens at a time.

The logits of all tokens are the largest tensor of a training step, and the loss would hold them several times over.
Here they exist only for one chunk. The whole of them is computed only if somebody reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_mps import torch_internals
from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.kernels.cross_entropy import cross_entropy
from onnx_mps.mps.kernels.watching import is_watched
from onnx_mps.mps.workarounds.matmul import linear, matmul
from onnx_mps.mps.workarounds.threads import using_device
from onnx_mps.nn.layers import dispatch
from onnx_mps.nn.layers.quantized import QuantizedLinear
from onnx_mps.ops.helpers.quantized_products import float_weight

IGNORED = -100
_WIDE = torch.float32
# The settings of `F.cross_entropy` that the chunks follow.
_PLAIN = {"weight": None, "size_average": None, "ignore_index": IGNORED, "reduce": None, "label_smoothing": 0.0}
_KEEPING_ROWS = (Tensor.float, Tensor.to, Tensor.contiguous, Tensor.view, Tensor.reshape, Tensor.flatten)
# A chunk's logits take about this much. Its rows come in steps, so that MPSGraph meets few shapes.
_CHUNK_BYTES, _ROW_STEP, _FEWEST_ROWS, _MOST_ROWS = 32 << 20, 64, 128, 512

# Gives the head's matrix in a dtype.
Matrix = Callable[[torch.dtype], Tensor]
# Makes the logits of the head's result.
Tail = Callable[[Tensor], Tensor]


class Ending(NamedTuple):
    """What makes logits of a token's last state: a head, and perhaps an elementwise tail, such as Gemma 2's cap.

    tail: takes `tensors`, and then the head's result.
    """

    head: Any
    tail: Callable[..., Tensor] | None
    tensors: Sequence[Tensor]

    def __call__(self, states: Tensor) -> Tensor:
        result = dispatch.call_layer(self.head, states)
        return result if self.tail is None else self.tail(*self.tensors, result)


@contextmanager
def logits_for_loss(ending: Ending, states: Tensor) -> Iterator[Tensor]:
    """Give `ending(states)`. Inside the context, a plain cross-entropy of those logits runs in chunks if that pays.

    So a model's own code for its loss runs as it is, and whatever else it does with the logits computes them whole.
    """
    if not _takes_chunks(ending.head, states) or any(x.requires_grad or x.dim() > states.dim() for x in ending.tensors):
        yield ending(states)
        return
    operands = *_operands(ending.head, states), _tail_as_now(ending, states.device.type)
    logits = _Logits.apply(*operands, ending.head.weight.shape[0])
    with _Chunking(logits, operands):
        yield logits


def _tail_as_now(ending: Ending, kind: str) -> Tail | None:
    """The tail as a function for later, with the present setting of autocast."""
    if (function := ending.tail) is None:
        return None
    setting = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def tail(*tensors: Tensor) -> Tensor:
        with torch.autocast(kind, *setting):
            return function(*tensors).view(tensors[-1].shape)

    return _unchanged(tail, *ending.tensors)


def _takes_chunks(head: Any, states: Tensor) -> bool:
    """Whether chunks can stand in for this head, and save memory."""
    if type(head) not in (nn.Linear, QuantizedLinear) or dispatch.needs_real_call(head) or is_watched((states,)):
        return False
    if torch_internals.make_wrapper_subclass is None:
        return False
    is_plain = head.is_linear_with_float_bias if type(head) is QuantizedLinear else type(head.weight) is nn.Parameter
    tokens, width = states.shape[:-1].numel(), states.shape[-1]
    # Without gradients the logits are usually wanted. A head that learns is copied, which must be the smaller.
    is_smaller = tokens > (width if head.weight.requires_grad else 0)
    return is_plain and is_smaller and torch.is_grad_enabled() and width == head.weight.shape[1]


def _operands(head: Any, states: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, Matrix]:
    """The states, the weight if it learns, the bias and the matrix, in the dtype that the head computes in."""
    kind = states.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
    with using_device(states.is_mps), torch.autocast(kind, enabled=False):
        states, bias = states.to(dtype), None if head.bias is None else head.bias.to(dtype, copy=True)
        if isinstance(head, QuantizedLinear):
            stored = head.weight_quantized, head.weight_scale, head.weight_zero_point, head.weight_groups
            weight, matrix = None, _unchanged(partial(_unpacked, head.product.format), *stored)
        elif head.weight.requires_grad:
            # The logits may be read after the optimizer's step.
            weight = head.weight.to(dtype, copy=True)
            matrix = weight.detach().to
        else:
            weight, matrix = None, _unchanged(Tensor.to, head.weight.detach())
        return states, weight, bias, matrix


class _Chunking(TorchFunctionMode):
    """Follows lazy logits through casts and views, and takes over `F.cross_entropy` when that gets them."""

    def __init__(self, logits: LazyTensor, operands: tuple[Any, ...]) -> None:
        super().__init__()
        self._forms, self._operands = [logits], operands

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, is_logits = keywords or {}, bool(arguments) and any(arguments[0] is x for x in self._forms)
        if is_logits and function is F.cross_entropy and (loss := self._loss(*arguments, **keywords)) is not None:
            return loss
        result = function(*arguments, **keywords)
        if is_logits and function in _KEEPING_ROWS and isinstance(result, LazyTensor):
            is_alike = result.shape[-1:] == arguments[0].shape[-1:] and result.dtype in (arguments[0].dtype, _WIDE)
            self._forms += [result] * (is_alike and result.requires_grad == arguments[0].requires_grad)
        return result

    def _loss(self, logits: Tensor, target: Tensor, reduction: str = "mean", **settings: Any) -> Tensor | None:
        """The loss, or None if it is no plain one or the logits have been read, and so perhaps edited."""
        is_plain = reduction in ("mean", "sum") and settings.get("weight") is None and settings == _PLAIN
        has_rows = logits.dim() == 2 and logits.dtype == _WIDE and target.shape == logits.shape[:1]
        is_unread = not any(x.is_computed for x in self._forms)
        if not (is_plain and has_rows and is_unread and target.dtype == torch.int64 and torch.is_grad_enabled()):
            return None
        with using_device(logits.is_mps), torch.autocast(logits.device.type, enabled=False):
            total = _Loss.apply(*self._operands, target)
            return total if reduction == "sum" else total / (target != IGNORED).sum()


def _unpacked(format: Any, codes: Tensor, scale: Tensor, zero_point: Any, groups: Any, dtype: torch.dtype) -> Tensor:
    return float_weight(format, scale.new_empty(0, dtype=dtype), codes, scale, zero_point, groups)


def _unchanged(function: Callable[..., Tensor], *tensors: Tensor | None) -> Callable[[Any], Tensor]:
    """Bind the first arguments of `function`, for as long as nobody edits those."""

    def versions() -> list[object]:
        return [torch_internals.version_of(x) for x in tensors if x is not None and not x.is_inference()]

    def bound(last: Any) -> Tensor:
        if versions() != before:
            raise OnnxMpsError("The head's weights were changed after the call. Read `logits` before changing them.")
        return function(*tensors, last)

    before = versions()
    return bound


class _Loss(torch.autograd.Function):
    """The summed cross-entropy of a head's logits, a chunk at a time.

    It computes the gradients too while it has a chunk's logits, so backward only scales them.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Any, bias: Any, matrix: Matrix, tail: Any, labels: Tensor) -> Tensor:
        ctx.matrix, ctx.tail, full = matrix, tail, matrix(states.dtype)
        rows, flat = states.flatten(0, -2), labels.flatten().long()
        # It reports a label that is out of range, as torch's loss does and a shader cannot.
        full[:, 0].gather(0, flat.masked_fill(flat == IGNORED, 0))
        padding = -len(rows) % _ROW_STEP
        rows, flat = F.pad(rows, (0, 0, 0, padding)), F.pad(flat, (0, padding), value=IGNORED)
        height = _CHUNK_BYTES // (len(full) * full.itemsize) // _ROW_STEP * _ROW_STEP
        height = min(max(height, _FEWEST_ROWS), _MOST_ROWS)
        wanted, wide = ctx.needs_input_grad, torch.promote_types(full.dtype, torch.float32)
        losses, of_rows = [], []
        of_weight = torch.zeros_like(full, dtype=wide) if wanted[1] else None
        of_bias = torch.zeros_like(bias, dtype=wide) if wanted[2] else None
        for chunk, chosen in zip(rows.split(height), flat.split(height)):
            loss, gradient = _loss_and_gradient(linear(chunk, full, bias), tail, chosen)
            losses.append(loss)
            of_rows += [matmul(gradient, full)] if wanted[0] else []
            if of_weight is not None and wide == full.dtype:
                of_weight.addmm_(gradient.T, chunk)
            elif of_weight is not None:
                of_weight.add_(gradient.T @ chunk)
            if of_bias is not None:
                of_bias.add_(gradient.sum(0, dtype=wide))
            del gradient
        of_states = torch.cat(of_rows)[: labels.numel()].view(states.shape) if of_rows else None
        ctx.save_for_backward(of_states, of_weight, of_bias, states, weight, bias, labels)
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, states, weight, bias, labels = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *(x if x is None else x * upstream for x in gradients), None, None, None
        # A second derivative needs torch's own operators.
        logits = _whole(states, ctx.matrix(states.dtype) if weight is None else weight, bias, ctx.tail)
        loss = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED, reduction="sum")
        inputs = [x for x, is_wanted in zip((states, weight, bias), ctx.needs_input_grad) if is_wanted]
        found = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=True))
        return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)


def _loss_and_gradient(result: Tensor, tail: Tail | None, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient with respect to the head's result."""
    if tail is None:
        return cross_entropy.run((result, labels, True))
    with torch.enable_grad():
        logits = tail(result.requires_grad_())
    loss, gradient = cross_entropy.run((logits.detach(), labels))
    return loss, torch.autograd.grad(logits, result, gradient)[0]


def _whole(states: Tensor, matrix: Tensor, bias: Tensor | None, tail: Tail | None) -> Tensor:
    result = linear(states, matrix, bias)
    return result if tail is None else tail(result)


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Any, bias: Any, matrix: Matrix, tail: Any, classes: int) -> Tensor:
        ctx.matrix, ctx.tail = matrix, tail
        ctx.save_for_backward(states, weight, bias)
        rows, offsets = states.detach(), bias if bias is None else bias.detach()
        shape = (*states.shape[:-1], classes)
        dtype = states.dtype if tail is None else tail(states.new_empty(0, classes)).dtype
        return LazyTensor(lambda: _whole(rows, matrix(rows.dtype), offsets, tail), shape, dtype, states.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight, bias), wanted, again = ctx.saved_tensors, ctx.needs_input_grad, torch.is_grad_enabled()
        matrix = ctx.matrix(states.dtype) if weight is None else weight
        if ctx.tail is not None:
            with torch.enable_grad():
                result = linear(states, matrix, bias)
                (upstream,) = torch.autograd.grad(ctx.tail(result), result, upstream, create_graph=again)
        rows = upstream.flatten(0, -2)
        of_states = matmul(upstream, matrix) if wanted[0] else None
        of_weight = matmul(rows.T, states.flatten(0, -2)) if wanted[1] else None
        return of_states, of_weight, rows.sum(0) if wanted[2] else None, None, None, None


class LazyTensor(Tensor):
    """A tensor that is computed when an operator first reads it.

    Casts and views stay lazy: accelerate casts all outputs, and a loss views its logits as a matrix.
    """

    __torch_function__ = torch_internals.plain_torch_function

    def __new__(cls, compute: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> LazyTensor:
        return torch_internals.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __init__(self, compute: Callable[[], Tensor], *description: Any) -> None:
        self._compute, self._value = compute, list[Tensor]()  # views share the list

    @property
    def is_computed(self) -> bool:
        return bool(self._value)

    def value(self) -> Tensor:
        """The ordinary tensor that it stands for."""
        if not self._value:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False), using_device(self.is_mps):
                self._value.append(self._compute())
        return self._value[0].view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        first, keywords = arguments[0], keywords or {}
        is_cast = function is torch.ops.aten._to_copy.default and keywords.get("device", first.device) == first.device
        if is_cast and not first._value:
            dtype, compute = keywords.get("dtype") or first.dtype, first._compute
            return LazyTensor(lambda: compute().to(dtype), first.shape, dtype, first.device)
        if function is torch.ops.aten.view.default and not first._value:
            shape = torch.empty(first.shape, device="meta").view(arguments[1]).shape
            view = LazyTensor(first._compute, shape, first.dtype, first.device)
            view._value = first._value
            return view
        arguments, keywords = torch_internals.pytree.tree_map_only(LazyTensor, LazyTensor.value, (arguments, keywords))
        return function(*arguments, **keywords)

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.value().detach().requires_grad_(self.requires_grad).numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.value())
