"""Symbolic sizes, so that one program serves every length.

A size is an int or a polynomial of symbols. Each also has the value that it had in the call being compiled, its
*example*. The compiler decides by examples, and notes as a condition whatever must stay true for a decision to hold.
"""

from __future__ import annotations

import copy
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

# A product of symbols, by their numbers in order.
Monomial = tuple[int, ...]

_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">=": operator.ge, ">": operator.gt}
_OPPOSITES = {"<": ">=", "<=": ">", "==": "!=", ">=": "<", ">": "<="}


class Unsupported(Exception):
    """The compiler has no way to do this, so the node runs as it does on the plain path."""


class Polynomial:
    """A size that is not known until the program runs. `==` compares forms; see `Symbols.same` for values."""

    __slots__ = ("_hash", "example", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...], example: int) -> None:
        self.terms, self.example, self._hash = terms, example, hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _collected([*self.terms, *_terms(other)], self.example + example(other))

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        products = [(tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other)]
        return _collected(products, self.example * example(other))

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        products = ([str(n)] * (n != 1 or not symbols) + [f"n{i}" for i in symbols] for symbols, n in self.terms)
        return " + ".join(map("*".join, products))


@dataclass(frozen=True)
class Scale:
    """A float that is not known until the program runs. A symbol holds it, which takes part in no arithmetic."""

    symbol: Polynomial


Size = Any  # int | Polynomial
Shape = tuple[Size, ...]


def example(size: Size) -> int:
    return size.example if type(size) is Polynomial else size


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if type(size) is Polynomial else (((), size),)


def _collected(terms: Iterable[tuple[Monomial, int]], value: int) -> Size:
    sums: dict[Monomial, int] = {}
    for symbols, factor in terms:
        sums[symbols] = sums.get(symbols, 0) + factor
    kept = tuple(sorted(term for term in sums.items() if term[1]))
    return Polynomial(kept, value) if kept and kept[-1][0] else value


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """The quotient, if the form of the sizes shows that there is no remainder."""
    if size == divisor:
        return 1
    if len(_terms(divisor)) > 1 or example(divisor) == 0:
        return None
    ((symbols, factor),), quotients = _terms(divisor), []
    for own, own_factor in _terms(size):
        if own_factor % factor or Counter(symbols) - Counter(own):
            return None
        quotients.append((tuple(sorted((Counter(own) - Counter(symbols)).elements())), own_factor // factor))
    return _collected(quotients, example(size) // example(divisor))


class Symbols:
    """The symbols of one program, and the Python statements that find their values before anything is launched.

    statements: they define the symbols `n0`, `n1` and so on, and return None if a condition fails.
    functions: the globals that those statements use.
    late: the symbols that get their values only while the program runs. Nothing may be decided by them.
    is_final: the forward pass has run by now, so it is too late for a condition.
    """

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.functions: dict[str, Any] = {}
        self.all: list[Polynomial] = []
        self.late: set[int] = set()
        self.is_final = False
        self._defined: dict[str, Size] = {}
        self._conditions: set[str] = set()
        self._equals: dict[Polynomial, Size] = {}
        self._resolved: dict[Polynomial, Size] = {}

    def for_backward(self) -> Symbols:
        """A copy for a backward pass, which is handed the values of the symbols so far."""
        later = copy.copy(self)
        later.statements, later.all, later._defined, later.is_final = [], list(self.all), dict(self._defined), True
        return later

    def new(self, value: int, *, is_late: bool = False) -> Polynomial:
        """Make a symbol whose value the caller defines."""
        if is_late:
            self.late.add(len(self.all))
        self.all.append(Polynomial((((len(self.all),), 1),), value))
        return self.all[-1]

    def define(self, text: str, value: int) -> Size:
        """The size that a Python expression gives."""
        if text not in self._defined:
            self._defined[text] = self.new(value)
            self.statements.append(f"{self._defined[text]} = {text}")
        return self._defined[text]

    def compute(self, function: Callable[..., Any], *sizes: Size, form: str | None = None) -> Size:
        """The size `function(*sizes)`. `form` is the same as an expression, with a pair of braces for each argument."""
        sizes = tuple(map(self.resolve, sizes))
        value = function(*map(example, sizes))
        if not any(type(size) is Polynomial for size in sizes):
            return value
        if form is None:
            self.functions[function.__name__] = function
            form = f"{function.__name__}({'{}, ' * len(sizes)})"
        return self.define(form.format(*(f"({size})" for size in sizes)), value)

    def divide_down(self, size: Size, divisor: Size) -> Size:
        quotient = exact_quotient(self.resolve(size), self.resolve(divisor))
        return self.compute(operator.floordiv, size, divisor, form="{} // {}") if quotient is None else quotient

    def divide_up(self, size: Size, divisor: Size) -> Size:
        if type(size) is type(divisor) is int:
            return -(-size // divisor)
        return size if divisor == 1 else self.compute(lambda a, b: -(-a // b), size, divisor, form="-(-{} // {})")

    def check(self, condition: str) -> None:
        """Make a Python expression a condition of the program."""
        assert not self.is_final
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.statements.append(f"if not ({condition}): return None")

    def holds(self, a: Size, comparison: str, b: Size) -> bool:
        """Whether the comparison holds for the present call.

        The program then only runs where its sizes compare alike.
        """
        a, b = self.resolve(a), self.resolve(b)
        outcome = _COMPARISONS[comparison](example(a), example(b))
        if type(a - b) is Polynomial:
            self.check(f"{a} {comparison if outcome else _OPPOSITES[comparison]} {b}")
        return outcome

    def same(self, a: Size, b: Size) -> bool:
        """Whether two sizes are known to be equal in every call."""
        return a == b or self.resolve(a) == self.resolve(b)

    def same_shape(self, a: Shape, b: Shape) -> bool:
        """Whether two shapes are known to be equal, apart from leading axes of size 1."""
        return all(self.same(x, y) for x, y in zip_longest(reversed(a), reversed(b), fillvalue=1))

    def agree(self, a: Size, b: Size) -> bool:
        """Whether two sizes are equal, which becomes a condition if only their examples show it."""
        if self.same(a, b):
            return True
        if self.is_final or example(a) != example(b):
            return False
        a, b = self.resolve(a), self.resolve(b)
        self.check(f"{a} == {b}")
        # Where the condition can be solved for a symbol, later comparisons need no condition of their own.
        for symbol in reversed(self.all):
            for one, other in ((a, b), (b, a)):
                rest = exact_quotient(one, symbol)
                solution = None if rest is None else exact_quotient(other, rest)
                if solution is not None and not _mentions(solution, symbol):
                    self._equals[symbol] = solution
                    self._resolved.clear()
                    return True
        if int in (type(a), type(b)):
            self._equals.update([(a, b) if type(b) is int else (b, a)])
            self._resolved.clear()
        return True

    def require(self, a: Size, b: Size) -> None:
        if not self.agree(a, b):
            raise Unsupported

    def settle(self, size: Size) -> Size:
        """The size of an axis, as an int if it is 0 or 1 now. Those broadcast and launch unlike any other."""
        if example(size) <= 1:
            self.require(size, example(size))
            return example(size)
        self.holds(size, ">", 0)
        return self.resolve(size)

    def resolve(self, size: Size) -> Size:
        """The simplest form of a size, given the equalities that are known."""
        if type(size) is not Polynomial or not self._equals:
            return size
        if size not in self._resolved:
            if size in self._equals:
                found = self.resolve(self._equals[size])
            elif any(self.all[i] in self._equals for symbols, _ in size.terms for i in symbols):
                terms = (n * math.prod(self.resolve(self.all[i]) for i in symbols) for symbols, n in size.terms)
                found = self.resolve(sum(terms))
            else:
                found = size
            self._resolved[size] = found
        return self._resolved[size]

    def is_late(self, size: Size) -> bool:
        return type(size) is Polynomial and any(i in self.late for symbols, _ in size.terms for i in symbols)


def _mentions(size: Size, symbol: Polynomial) -> bool:
    return any(symbol.terms[0][0][0] in symbols for symbols, _ in _terms(size))
