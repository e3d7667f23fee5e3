"""Goes through the nodes of a segment, and has each one's rule put its work on a tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from onnx_mps.compiler.graph import Node, Weight, found_in, mapped
from onnx_mps.compiler.symbols import Polynomial, Scale, Size, Symbols, Unsupported, example
from onnx_mps.compiler.tape import Tape
from onnx_mps.compiler.values import Buffer, Opaque, Stored, Value
from onnx_mps.ir.operators import Operator, operators
from onnx_mps.mps.kernels.generated.shader import ELEMENT_TYPES
from onnx_mps.ops.runtime import without_autocast

_STAND_INS: dict[type, float] = {Polynomial: 2, Scale: 2.0}

Rule = TypeVar("Rule", bound=Callable[..., Any])

#: By a node's function: a function of the translation and the node's arguments, which gives the node's result.
RULES: dict[Callable[..., Any], Callable[..., Any]] = {}


class NotKnownYet(Exception):
    """A rule needs to know a tensor that an opaque call gives. The segment ends, and the next one will see it."""


def rule(*functions: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Register the rule for calls of these functions. It may raise `Unsupported` before it has drawn random numbers."""

    def register(translate: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, translate))
        return translate

    return register


@cache
def operators_by_function() -> dict[Callable[..., Any], Operator]:
    return {each.function: each for each in operators()}


def is_formula(node: Node) -> bool:
    """Whether a node's operator declares a formula, so that a shader will compute it."""
    operator = operators_by_function().get(node.function) if node.function else None
    return bool(operator and operator.expression)


def any_needs_gradient(value: Any) -> bool:
    return any(x.requires_grad for x in found_in(value, Tensor))


class Translation(Tape):
    """One segment's work, for inputs like those of the present call.

    results: what each node gave: a value, a size, something opaque, a constant, or a list of those.
    work: how many nodes have had work on the device translated. Rules count it up.
    autocast: the dtype that products are cast to, or None.
    """

    def __init__(self, values: Mapping[int, Any], weights: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(Symbols())
        self.values, self.weights, self.device = values, weights, device
        self.learns = torch.is_grad_enabled()
        self.autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self.results: dict[Node | Weight, Any] = {}
        self.work, self.is_random, self.has_plain_calls = 0, False, False
        self.node = Node()
        self._memo: dict[Hashable, Any] = {}
        self.symbols.functions |= {"Tensor": Tensor, "torch": torch, "any_needs_gradient": any_needs_gradient}

    def translate(self, nodes: Sequence[Node]) -> int:
        """Take as many of the nodes as can be one segment, and give their number."""
        for count, node in enumerate(nodes):
            assert node.function
            arguments, keywords = mapped((node.arguments, node.keywords), self._result_of)
            self.node, leaves = node, len(self.leaves)
            try:
                if node.function not in RULES:
                    raise Unsupported
                self.results[node] = RULES[node.function](self, *arguments, **keywords)
            except NotKnownYet:
                del self.leaves[leaves:]  # only the next segment reads them
                return count
            except Unsupported:
                # Without a gradient to follow, a call can stay as it is. The first node has no segment to stay in.
                if count == 0 or self.any_needs_gradient((arguments, keywords)):
                    del self.leaves[leaves:]
                    return count
                wrapped = (without_autocast, node.function) if node.keeps_precision else (node.function,)
                self.results[node] = self.forward.call(*wrapped, *arguments, gives=Opaque(), **keywords)
                self.has_plain_calls = True
        return len(nodes)

    def _result_of(self, argument: Any) -> Any:
        if isinstance(argument, Node | Weight):
            if argument not in self.results:
                opaque = Opaque(slot=argument.slot) if isinstance(argument, Node) else Opaque(weight=argument.index)
                self.results[argument] = opaque
            return self.results[argument]
        return argument

    def any_needs_gradient(self, arguments: Any) -> bool:
        if not self.learns:
            return False
        given = [x for x in found_in(arguments, Opaque) if x.is_given]
        for x in (x for x in given if x.slot is not None):
            self.symbols.check(f"any_needs_gradient(values[{x.slot}]) is {any_needs_gradient(self.example(x))}")
        return self.needs_gradient(*found_in(arguments, Value)) or any_needs_gradient(list(map(self.example, given)))

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Call `make` once for each key, and keep its result.

        So all layers that read a mask share what is made of it.
        """
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def example(self, x: Opaque) -> Any:
        """What a given variable holds in the present call."""
        if not x.is_given:
            raise NotKnownYet
        return self.weights[x.weight] if x.weight is not None else self.values[x.slot]  # type: ignore[index]

    # A rule asks for each argument in the form that it needs. What it learns becomes a condition of the program.

    def known(self, x: Any) -> Any:
        """An argument as a value, a size or None, if it is one of those."""
        return self.once(x, lambda: self._inspect(x)) if isinstance(x, Opaque) else x

    def tensor(self, x: Any, *, may_be_empty: bool = False) -> Value:
        x = self.known(x)
        if not isinstance(x, Value) or (0 in x.shape and not may_be_empty):
            raise Unsupported
        return x

    def floats(self, x: Any) -> Value:
        if not (x := self.tensor(x)).dtype.is_floating_point:
            raise Unsupported
        return x

    def optional(self, x: Any) -> Value | None:
        return None if self.known(x) is None else self.tensor(x)

    def size(self, x: Any) -> Size:
        if type(x := self.known(x)) not in (int, Polynomial):
            raise Unsupported
        return self.symbols.resolve(x)

    def sizes(self, items: Any) -> list[Size]:
        if not isinstance(items, list | tuple):
            raise Unsupported
        return [self.size(item) for item in items]

    def fixed(self, size: Any) -> int:
        """A size as an int. The program is then compiled for that size alone."""
        size = self.size(size)
        self.symbols.require(size, example(size))
        return example(size)

    def integer(self, text: str, value: int) -> Size:
        """The size that an expression of the given variables has."""
        self.symbols.check(f"type({text}) is int")
        return self.symbols.define(text, value)

    def _inspect(self, x: Opaque) -> Any:
        found, text = self.example(x), f"values[{x.slot}]"
        is_usable = isinstance(found, Tensor) and found.is_mps and found.dtype in ELEMENT_TYPES and not found.is_neg()
        if x.weight is not None:
            strides = None if found.is_contiguous() else found.stride()
            return self._leaf(Buffer(found.dtype, tuple(found.shape), strides, x), found) if is_usable else x
        if type(found) is int:
            return self.integer(text, found)
        if not isinstance(found, Tensor):
            self.symbols.functions[name := f"kind_{x.slot}"] = type(found)
            self.symbols.check(f"type({text}) is {name}")
            return None if found is None else x
        self.symbols.statements.append(f"x = {text}")
        facts = [f"x.dtype is {found.dtype}", f"x.is_mps is {found.is_mps}", f"x.is_neg() is {found.is_neg()}"]
        if self.learns:
            facts.append(f"x.requires_grad is {found.requires_grad}")
        if is_usable:
            facts += [f"x.ndim == {found.ndim}", f"x.is_contiguous() is {found.is_contiguous()}"]
        self.symbols.statements.append(f"if not (isinstance(x, Tensor) and {' and '.join(facts)}): return None")
        if not is_usable:
            return x
        shape = tuple(map(self.symbols.settle, self._unpack("x.shape", found.shape)))
        steps = None if found.is_contiguous() else self._strides(found, shape)
        return self._leaf(Buffer(found.dtype, shape, steps, x), found)

    def _unpack(self, text: str, examples: Sequence[int]) -> list[Size]:
        sizes = [self.symbols.new(each) for each in examples]
        self.symbols.statements.append(f"[{', '.join(map(repr, sizes))}] = {text}")
        return sizes

    def _strides(self, found: Tensor, shape: Sequence[Size]) -> tuple[Size, ...]:
        """A given tensor's strides as sizes.

        Where it is a permutation of a contiguous one, that is noted, so that it can be viewed as such.
        """
        strides, inner = self._unpack("x.stride()", found.stride()), 1
        for axis in sorted(range(found.ndim), key=found.stride):
            if shape[axis] != 1 and not self.symbols.agree(strides[axis], 0):
                self.symbols.agree(strides[axis], inner)
                inner = strides[axis] * shape[axis]
        return tuple(map(self.symbols.resolve, strides))

    def _leaf(self, buffer: Buffer, found: Tensor) -> Stored:
        leaf = self.forward.receive(buffer)
        if self.learns and found.requires_grad:
            self.watch(leaf)
        return leaf

    def result_dtype(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> torch.dtype:
        """The dtype of a call's result. The call decides it, on one element, so promotion and autocast are torch's."""

        def describe(x: Any) -> Any:
            return (x.dtype, min(len(x.shape), 1)) if isinstance(x, Value) else _STAND_INS.get(type(x), x)

        def sample(x: Any) -> Any:
            if isinstance(x, Value):
                return torch.ones([1] * min(len(x.shape), 1), dtype=x.dtype, device=self.device if autocasts else "cpu")
            return describe(x)

        def call() -> torch.dtype:
            return function(*mapped(arguments, sample), **mapped(keywords, sample)).dtype

        autocasts = self.autocast is not None and not self.node.keeps_precision
        return self.once((function, autocasts, repr(mapped((arguments, keywords), describe))), call)
