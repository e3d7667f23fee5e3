"""A stretch of a graph's nodes as one function, with its place in autograd."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_mps import torch_internals
from onnx_mps.compiler.graph import Node, Weight, found_in, mapped
from onnx_mps.compiler.memory import private_buffers
from onnx_mps.compiler.source import Source
from onnx_mps.compiler.symbols import Symbols, Unsupported
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation
from onnx_mps.compiler.values import Buffer, Opaque, Stored, Value
from onnx_mps.compiler.writing import PassWriter, early_symbols
from onnx_mps.errors import OnnxMpsError
from onnx_mps.mps.kernels.kernel import ShaderFallbackWarning
from onnx_mps.ops.runtime import without_autocast

#: The results of nodes by slot. A segment takes what it reads from there, and leaves what later nodes read.
Values = dict[int, Any]
#: What a fault in the compiler would raise. The plain path then takes over.
ORDINARY_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def describe_failure(error: Exception) -> str:
    """The warning for a fault in the compiler."""
    where = "".join(traceback.format_exception(error, limit=-6))
    return f"Compiling a block failed, so it runs more slowly, with the same results. Please report this.\n{where}"


class Segment(NamedTuple):
    """A stretch of a graph's nodes, compiled for one kind of input.

    fits: from the values, the sizes to run with, or None if the segment was compiled for other kinds of input.
    run: takes the values, the weights and those sizes. end: the slot of the node after its last.
    """

    fits: Callable[[Values], list[int] | None]
    run: Callable[[Values, list[Tensor], list[int]], None]
    end: int


def conditions_of(symbols: Symbols) -> Callable[[Values], list[int] | None]:
    source = Source()
    source.globals |= symbols.functions
    return source.function("fits", "values", [*symbols.statements, f"return {early_symbols(symbols)}"])


def _is_read_later(node: Node, end: int) -> bool:
    return not node.users or node.users[-1].slot >= end


def _is_returned(node: Node) -> bool:
    """Whether the graph's last node, which alone has no users, is this one or reads it."""
    return not node.users or not node.users[-1].users


class _PlainWriter(Source):
    def leaf(self, value: Any) -> str:
        if isinstance(value, Node):
            return f"values[{value.slot}]"
        return f"weights[{value.index}]" if isinstance(value, Weight) else super().leaf(value)


def plain_function(nodes: Sequence[Node]) -> Callable[..., None]:
    """A segment's `run` that makes the nodes' own calls. Autograd follows them as it would on the plain path."""
    source, lines = _PlainWriter(), []
    for node in nodes:
        assert node.function
        function, *first = (without_autocast, node.function) if node.keeps_precision else (node.function,)
        lines.append(f"values[{node.slot}] = {source.call(function, (*first, *node.arguments), node.keywords)}")
        lines += [f"del values[{each.slot}]" for each in node.inputs if each.users[-1] is node]
    return source.function("plain", "values, weights, sizes", lines)


class Compiled:
    """The forward and backward programs of a translation. `run` is the function of its `Segment`.

    read: the earlier nodes that it reads. results: the values that it gives and that need gradients.
    indices: by a node's slot, which of those results it is. saved: the buffers that the backward pass gets.
    strided: which of those are not contiguous.
    """

    def __init__(self, translation: Translation, nodes: Sequence[Node]) -> None:
        self.tape, self.nodes, self.device = translation, nodes, translation.device
        self._end = nodes[-1].slot + 1
        earlier = (each for node in nodes for each in node.inputs if each.slot < nodes[0].slot)
        self.read = list(dict.fromkeys(earlier))
        live = {node: translation.results[node] for node in nodes if _is_read_later(node, self._end)}
        stored = {x: translation.forward.in_memory(x) for x in found_in(list(live.values()), Value)}
        # Only these go through autograd. A leaf that is passed on as it came is no result of ours.
        self.results = [x for x in stored if x in translation.tracked and x not in translation.leaves]
        tensors = {node.slot: x for node, x in live.items() if isinstance(x, Value)}
        self.indices = {slot: self.results.index(x) for slot, x in tensors.items() if x in self.results}
        self.saved = translation.saved() if self.results else []
        self.strided = [index for index, buffer in enumerate(self.saved) if buffer.strides]

        # The block's caller may view or edit what it gets. An edit must reach neither the backward pass nor the
        # results of the layers that share a product.
        returned = [result for node, result in live.items() if _is_returned(node)]
        for x in dict.fromkeys(found_in(returned, Value)):
            if x not in translation.leaves and (stored[x].buffer in self.saved or stored[x].is_part):
                stored[x] = translation.forward.copy(x)

        private = private_buffers(translation.forward.steps) - {x.buffer for x in stored.values()}
        self._only_saved = private.intersection(self.saved)
        self.forward = self._write_forward(live, stored, private - self._only_saved)
        self._backwards: dict[tuple[bool, ...], Callable[..., Any] | None] = {}
        self._sources = [leaf.buffer.source for leaf in translation.leaves if leaf.buffer and leaf.buffer.source]
        self.run = self.forward
        if translation.leaves:
            self.run = self._run_with_gradients if self.results else self._run_without
        # Only the description of the work is needed from here on, and no tensor of the call that was compiled.
        translation.values, translation.weights = {}, []

    def _write_forward(
        self, live: dict[Node, Any], stored: dict[Value, Stored], free: set[Buffer]
    ) -> Callable[..., Any]:
        """The forward pass. It returns the results and what is saved, and leaves all else among the values."""
        writer = PassWriter(self.tape.forward, self.device, free)
        writer.write_steps(is_all_known=not self.tape.has_plain_calls)
        for node, result in live.items():
            if node.slot not in self.indices:
                text = writer.result(mapped(result, lambda x: stored[x] if isinstance(x, Value) else x))
                writer.lines.append(f"values[{node.slot}] = {text}")
        results = ", ".join(writer.result(stored[x]) for x in self.results)
        writer.lines.append(f"return [{results}], [{', '.join(map(writer.name, self.saved))}]")
        head = [f"{early_symbols(self.tape.symbols)} = sizes"]
        head += [f"{name} = values[{slot}]" for slot, name in writer.given().items()]
        head += [f"del values[{node.slot}]" for node in self.read if not _is_read_later(node, self._end)]
        return writer.finish("forward", "values, weights, sizes", head)

    def _run_without(self, values: Values, weights: list[Tensor], sizes: list[int]) -> None:
        with torch.no_grad():
            self.forward(values, weights, sizes)

    def _run_with_gradients(self, values: Values, weights: list[Tensor], sizes: list[int]) -> None:
        results = _Function.apply(_Invocation(self, values, weights, sizes), *self.leaves(values, weights))
        for slot, index in self.indices.items():
            values[slot] = results[index]

    def leaves(self, values: Values, weights: list[Tensor]) -> list[Tensor]:
        return [values[x.slot] if x.weight is None else weights[x.weight] for x in self._sources]  # type: ignore[index]

    def backward(self, has_gradient: tuple[bool, ...]) -> Callable[..., Any] | None:
        """The backward pass for gradients of these results, compiled when it is first needed. None if it cannot be."""
        if has_gradient not in self._backwards:
            try:
                self._backwards[has_gradient] = self._write_backward(has_gradient)
            except Unsupported:  # a shader has failed its probe, or is beyond Metal's limits
                self._backwards[has_gradient] = None
            except ORDINARY_ERRORS as error:
                self._backwards[has_gradient] = None
                warnings.warn(describe_failure(error), ShaderFallbackWarning, stacklevel=2)
        return self._backwards[has_gradient]

    def _write_backward(self, has_gradient: tuple[bool, ...]) -> Callable[..., Any]:
        schedule = Backward(self.tape, self.saved)
        upstream = {}
        for index, result in enumerate(self.results):
            if has_gradient[index]:
                upstream[index] = Buffer(result.dtype, result.shape, source=Opaque())
                schedule.send(result, schedule.receive(upstream[index]))
        schedule.run()
        free = private_buffers(schedule.steps, self._only_saved) - {x.buffer for x in schedule.gradients.values()}
        writer = PassWriter(schedule, self.device, free)
        writer.lines.append(f"[{', '.join(map(writer.name, self.saved))}] = saved; saved.clear()")
        for buffer in (x for x in writer.reused.values() if x in self._only_saved):
            writer.lines.append(f"if is_retained: {writer.name(buffer)} = {writer.name(buffer)}.clone()")
        for index, buffer in upstream.items():
            writer.lines.append(f"{writer.name(buffer)} = upstream[{index}].contiguous()")
        writer.write_steps()
        gradients: list[Stored | None] = [schedule.gradients.get(leaf) for leaf in self.tape.leaves]
        writer.lines.append(f"return {writer.text([None, *gradients])}")
        head = [f"{early_symbols(self.tape.symbols)} = sizes", *schedule.symbols.statements]
        return writer.finish("backward", "saved, upstream, sizes, is_retained", head)


class _Invocation:
    """One call of a compiled segment, with what it takes to make the call again on the plain path."""

    def __init__(self, compiled: Compiled, values: Values, weights: list[Tensor], sizes: list[int]) -> None:
        self.compiled, self.values, self.weights, self.sizes = compiled, values, weights, sizes
        self.inputs = {node.slot: values[node.slot] for node in compiled.read}
        self.versions = _versions(self.inputs)
        device = compiled.device
        self.random_state = torch.get_device_module(device).get_rng_state(device) if compiled.tape.is_random else None

    def plain_gradients(self, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients from torch's own operators, which can be differentiated again."""
        compiled, differentiates_again = self.compiled, torch.is_grad_enabled()
        if _versions(self.inputs) != self.versions:
            raise OnnxMpsError("An input was changed in place after the call, and this backward pass needs it.")
        with torch.enable_grad(), self._as_in_the_call():
            # Views tell apart the uses of a tensor that is given twice, as tied weights are.
            values, weights = mapped((self.inputs, self.weights), _own_view)
            # A weight may have been frozen since the call.
            leaves = [x.requires_grad_() for x in compiled.leaves(values, weights)]
            plain_function(compiled.nodes)(values, weights, [])
        results = {index: values[slot] for slot, index in compiled.indices.items() if upstream[index] is not None}
        gradients: Any = [upstream[index] for index in results]
        found = torch.autograd.grad(
            [*results.values()], leaves, gradients, True, differentiates_again, allow_unused=True
        )
        return list(found)

    @contextmanager
    def _as_in_the_call(self) -> Iterator[None]:
        device, dtype = self.compiled.device, self.compiled.tape.autocast
        with torch.random.fork_rng([device], self.random_state is not None, device_type=device.type):
            if self.random_state is not None:
                torch.get_device_module(device).set_rng_state(self.random_state, device)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                yield


def _own_view(x: Any) -> Any:
    """An input for repeating a call on the plain path.

    Vectors without gradients are copied, since the first call has updated running statistics already.
    """
    if not isinstance(x, Tensor):
        return x
    return x.view_as(x) if x.requires_grad or x.dim() > 1 else x.clone()


def _versions(values: Values) -> list[object]:
    return [torch_internals.version_of(x) for x in values.values() if isinstance(x, Tensor) and not x.is_inference()]


def _is_wrapper(x: Tensor) -> bool:
    return type(x) is not Tensor or torch_internals.is_transform_wrapper(x) or torch_internals.is_batched_gradient(x)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Invocation, *leaves: Tensor) -> tuple[Tensor, ...]:
        results, saved = call.compiled.forward(call.values, call.weights, call.sizes)
        ctx.call, call.values = call, {}
        ctx.strides = [saved[index].stride() for index in call.compiled.strided]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        call, saved = ctx.call, list(ctx.saved_tensors)
        is_followed = torch.is_grad_enabled() or torch_internals.are_transforms_active()
        # A hook for saved tensors, such as `save_on_cpu`, may give one back in another layout.
        is_rearranged = [saved[index].stride() for index in call.compiled.strided] != ctx.strides
        is_plain = is_followed or is_rearranged or any(_is_wrapper(x) for x in upstream if x is not None)
        if is_plain or (backward := call.compiled.backward(tuple(x is not None for x in upstream))) is None:
            return None, *call.plain_gradients(upstream)
        # Each saved tensor is freed after its last use, as it would be between torch's own operators.
        if is_released := torch_internals.release_saved_tensors(ctx):
            call.inputs, call.weights = {}, []
        with torch.autocast(call.compiled.device.type, enabled=False):
            return tuple(backward(saved, upstream, call.sizes, not is_released))
