"""Writes a schedule as a Python function: allocations, launches and calls of torch, with nothing left to decide."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from onnx_mps.compiler.launches import Arguments, Launch
from onnx_mps.compiler.memory import plan_reuse
from onnx_mps.compiler.schedule import Call, Schedule
from onnx_mps.compiler.source import Source
from onnx_mps.compiler.symbols import Polynomial, Scale, Symbols, Unsupported, example
from onnx_mps.compiler.values import Buffer, HostCall, Opaque, Stored, dense_strides
from onnx_mps.mps.kernels.generated.checking import checked_function
from onnx_mps.mps.kernels.generated.shader import GROUP
from onnx_mps.torch_internals import below_autograd

Variable = Buffer | Opaque


class PassWriter(Source):
    """The source of one pass. Each variable is deleted after its last use, which frees its memory.

    free: the buffers that may be used for others once they are dead. reused: for each of those others, which one.
    """

    def __init__(self, schedule: Schedule, device: torch.device, free: Collection[Buffer]) -> None:
        super().__init__()
        self.reused = plan_reuse(schedule.steps, free, schedule.symbols)
        self.schedule, self.symbols, self.device = schedule, schedule.symbols, device
        self.lines: list[str] = []
        self._variables: dict[Variable, str] = {}
        self._last_lines: dict[str, int] = {}
        self._hoisted: dict[str, str] = {}
        self._models: dict[torch.dtype, Callable[..., torch.Tensor]] = {}

    def name(self, variable: Variable) -> str:
        """The variable's name, for the line that is being written."""
        if isinstance(variable, Buffer) and variable.source and self.schedule.saved is None:
            variable = variable.source
        if isinstance(variable, Opaque) and variable.weight is not None:
            return f"weights[{variable.weight}]"
        name = self._variables.setdefault(variable, f"t{len(self._variables)}")
        self._last_lines[name] = len(self.lines)
        return name

    def given(self) -> dict[int, str]:
        """The names of the results of earlier segments that have been used, by slot."""
        return {x.slot: name for x, name in self._variables.items() if isinstance(x, Opaque) and x.slot is not None}

    def leaf(self, value: Any) -> str:
        if isinstance(value, Stored):
            return self._view(value)
        if isinstance(value, Opaque):
            return self.name(value)
        if isinstance(value, HostCall):
            return self.call(value.function, value.arguments, value.keywords)
        value = value.symbol if isinstance(value, Scale) else value
        return self._numbers([value], "{}") if type(value) is Polynomial else super().leaf(value)

    def _numbers(self, sizes: Iterable[Any], form: str = "({},)") -> str:
        """The source of a list of sizes.

        They are worked out once, at the top of the function, however many layers use them.
        """
        sizes = [self.symbols.resolve(size) for size in sizes]
        is_late = any(map(self.symbols.is_late, sizes))
        items = [self._hoist(repr(size)) if type(size) is Polynomial and not is_late else repr(size) for size in sizes]
        text = form.format(", ".join(items)) if sizes else "()"
        return self._hoist(text) if Polynomial in map(type, sizes) and not is_late else text

    def _hoist(self, text: str) -> str:
        return text if text.isidentifier() else self._hoisted.setdefault(text, f"m{len(self._hoisted)}")

    def is_plain(self, x: Stored) -> bool:
        """Whether a view is just what its buffer's variable holds."""
        assert x.buffer
        shape, strides = x.buffer.shape, x.buffer.strides or dense_strides(x.buffer.shape)
        if x.offset != 0 or len(shape) != len(x.shape) or not all(map(self.symbols.same, shape, x.shape)):
            return False
        return all(size == 1 or self.symbols.same(a, b) for size, a, b in zip(shape, strides, x.strides))

    def _view(self, x: Stored) -> str:
        assert x.buffer
        name = self.name(x.buffer)
        if self.is_plain(x):
            return name
        # Some kernels look at the strides of axes of size 1 too.
        strides = [*x.strides, 1]
        for axis in reversed(range(len(x.shape))):
            strides[axis] = strides[axis + 1] * (*x.shape, 1)[axis + 1] if x.shape[axis] == 1 else strides[axis]
        arguments = [self._numbers(x.shape), self._numbers(strides[:-1])]
        if x.offset != 0:
            offset = self._numbers([x.offset], "{}")
            arguments.append(f"{name}.storage_offset() + {offset}" if x.buffer.is_given else offset)
        return f"{name}.as_strided({', '.join(arguments)})"

    def result(self, x: Any) -> str:
        """The source of a value that leaves the pass.

        A view is detached, since autograd forbids editing one in place that it has not seen being made.
        """
        is_view = isinstance(x, Stored) and not self.is_plain(x)
        return f"{self.text(x)}.detach()" if is_view else self.text(x)

    def write_steps(self, *, is_all_known: bool = True) -> None:
        """Write the schedule's steps.

        They skip autograd's bookkeeping, unless one is a call without a rule, which might give a view of an input.
        """
        first = len(self.lines)
        for step in self.schedule.steps:
            if isinstance(step, Launch):
                self._launch(step)
            else:
                self._call(step)
        if is_all_known and self.schedule.steps:
            self.lines[first:] = [f"    {line}" for line in self.lines[first:]]
            self.lines[first] = f"with {self.constant(below_autograd, 'below_autograd')}():\n    {self.lines[first]}"

    def _allocate(self, buffer: Buffer) -> None:
        if buffer not in self._variables and buffer in self.reused:
            self.lines.append(f"{self.name(buffer)} = {self.name(self.reused[buffer])}")
        elif buffer not in self._variables:
            # Of all the ways to ask for a tensor, this costs the host least.
            if buffer.dtype not in self._models:
                self._models[buffer.dtype] = torch.empty(0, dtype=buffer.dtype, device=self.device).new_empty
            allocate = self.constant(self._models[buffer.dtype], f"new_{str(buffer.dtype).removeprefix('torch.')}")
            self.lines.append(f"{self.name(buffer)} = {allocate}({self._numbers(buffer.shape)})")

    def _launch(self, launch: Launch) -> None:
        arguments = Arguments(launch, self.symbols, self.reused)
        function = checked_function(arguments.shader, list(map(example, arguments.numbers)), self.device)
        if function is None:
            raise Unsupported
        for buffer in arguments.bound:
            if buffer in launch.written and not buffer.is_given:
                self._allocate(buffer)
        tensors = [self.name(x) if isinstance(x, Buffer) else self._table(x) for x in arguments.bound]
        numbers = tuple(arguments.numbers)
        varies = Polynomial in map(type, numbers)
        lists = [self._numbers(arguments.layout), self.text(numbers) if varies else self.constant(numbers, "numbers")]
        threads = f"threads={self._numbers([arguments.threads], '{}')}, group_size={GROUP}"
        self.lines.append(f"{self.constant(function, 'shader')}({', '.join([*lists, *tensors, threads])})")

    def _table(self, x: Stored) -> str:
        """The source of a table for a shader, which sees only where a tensor starts."""
        assert x.buffer
        return self.name(x.buffer) if x.offset == 0 else self._view(x)

    def _call(self, call: Call) -> None:
        for buffer in call.fills:
            self._allocate(buffer)
        line = self.call(call.function, call.arguments, call.keywords)
        if call.is_made_dense:
            line += ".contiguous()"
        if isinstance(call.results, list):
            results = call.results
            line = f"[{', '.join(map(self.name, results))}] = {line}"
        elif call.results:
            results = [call.results]
            line = f"{self.name(call.results)} = {line}"
        else:
            results = []
        self.lines.append(line)
        for result in results:
            if isinstance(result, Buffer) and result.strides and self.symbols.is_late(result.strides[0]):
                self.lines.append(f"{', '.join(map(repr, result.strides))}, = {self.name(result)}.stride()")

    def finish(self, name: str, parameters: str, head: Sequence[str]) -> Callable[..., Any]:
        """Define the pass's function. The last line that was written is the one that returns."""
        dead: dict[int, list[str]] = {}
        for variable, line in self._last_lines.items():
            dead.setdefault(line, []).append(variable)
        body = [line + (f"; del {', '.join(dead[i])}" if i in dead else "") for i, line in enumerate(self.lines[:-1])]
        hoisted = [f"{variable} = {text}" for text, variable in self._hoisted.items()]
        self.globals |= self.symbols.functions
        return self.function(name, parameters, [*head, *hoisted, *body, self.lines[-1]])


def early_symbols(symbols: Symbols) -> str:
    """The symbols that have values before a pass starts, as the source of a list."""
    return f"[{', '.join(repr(symbol) for i, symbol in enumerate(symbols.all) if i not in symbols.late)}]"
