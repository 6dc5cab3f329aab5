"""Integer index expressions with known ranges.

An index is a sum of terms. `a % n` is kept as `a - n * (a // n)`, so a position that is split into coordinates and
joined again cancels back to what it was. That is what makes views free.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dynfuse.ir.types import Shape, dense_strides


class Term(NamedTuple):
    """A variable, or a quotient, minimum or maximum of two indices. `low` and `high` are inclusive."""

    operator: str
    name: str
    operands: tuple["Index", ...]
    low: int
    high: int


class Index:
    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: dict[Term, int] | None = None) -> None:
        self.constant = self.low = self.high = constant
        self.terms = {term: factor for term, factor in terms.items() if factor} if terms else {}
        for term, factor in self.terms.items():
            self.low += factor * (term.low if factor > 0 else term.high)
            self.high += factor * (term.high if factor > 0 else term.low)
        self._hash = hash((constant, frozenset(self.terms.items())))

    @staticmethod
    def variable(name: str, low: int, high: int) -> "Index":
        return Index(low) if low == high else Index(0, {Term("variable", name, (), low, high): 1})

    def within(self, low: int, high: int) -> "Index":
        """The same index, known to lie in this range too."""
        if low <= self.low and self.high <= high:
            return self
        narrowed = Index(self.constant, self.terms)
        narrowed.low, narrowed.high = max(self.low, low), min(self.high, high)
        return Index(narrowed.low) if narrowed.low == narrowed.high else narrowed

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            return not self.terms and self.constant == other
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        terms = (f"{k}*{t.name or t.operator + repr(t.operands)}" for t, k in self.terms.items())
        return " + ".join([*terms, str(self.constant)])

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return self + Index(other) if other else self
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Index(self.constant + other.constant, terms).within(self.low + other.low, self.high + other.high)

    __radd__ = __add__

    def __mul__(self, factor: int) -> "Index":
        if factor == 1:
            return self
        product = Index(self.constant * factor, {term: own * factor for term, own in self.terms.items()})
        return product.within(*sorted((self.low * factor, self.high * factor)))

    __rmul__ = __mul__

    def __neg__(self) -> "Index":
        return self * -1

    def __sub__(self, other: "Index | int") -> "Index":
        return self + -other

    def __rsub__(self, other: int) -> "Index":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Index":
        return self._quotient(divisor).within(self.low // divisor, self.high // divisor)

    def _quotient(self, divisor: int) -> "Index":
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        # (g * a + r) // (g * n) is a // n when 0 <= r < g.
        for common in sorted({math.gcd(factor, divisor) for factor in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._split(common)
            if fine.low >= 0 and fine.high < common:
                return whole + coarse // (divisor // common)
        lift = min(rest.low // divisor, 0)  # C's division is a floor only from zero up
        rest -= lift * divisor
        quotient = Term("quotient", "", (rest, Index(divisor)), rest.low // divisor, rest.high // divisor)
        return whole + Index(lift, {quotient: 1})

    def __mod__(self, divisor: int) -> "Index":
        return (self - self // divisor * divisor).within(0, divisor - 1)

    def _split(self, divisor: int) -> tuple["Index", "Index"]:
        """(a, r) with self = divisor * a + r, where `a` takes every term that it can."""
        whole = {term: factor // divisor for term, factor in self.terms.items() if factor % divisor == 0}
        rest = {term: factor for term, factor in self.terms.items() if term not in whole}
        return Index(self.constant // divisor, whole), Index(self.constant % divisor, rest)

    def is_multiple_of(self, divisor: int) -> bool:
        return self._split(divisor)[1] == 0

    def mentions(self, name: str) -> bool:
        return any(term.name == name or any(x.mentions(name) for x in term.operands) for term in self.terms)

    def substituted(self, name: str, value: "Index | int") -> "Index":
        """With `value`, which lies in its range, in place of a variable."""
        total = Index(self.constant)
        for term, factor in self.terms.items():
            if term.name == name:
                own = as_index(value)
            elif any(x.mentions(name) for x in term.operands):
                a, b = (x.substituted(name, value) for x in term.operands)
                extreme = minimum if term.operator == "minimum" else maximum
                own = a // b.constant if term.operator == "quotient" else extreme(a, b)
            else:
                own = Index(0, {term: 1})
            total += own * factor
        return total

    def linear_in(self, name: str) -> tuple["Index", int] | None:
        """(base, step) with self = base + step * name, if there are such."""
        step = sum(factor for term, factor in self.terms.items() if term.name == name)
        base = Index(self.constant, {term: factor for term, factor in self.terms.items() if term.name != name})
        return None if base.mentions(name) else (base, step)


Position = tuple[Index, ...]


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index(value)


def minimum(a: Index | int, b: Index | int) -> Index:
    a, b = as_index(a), as_index(b)
    gap = a - b
    if gap.high <= 0 or gap.low >= 0:
        return a if gap.high <= 0 else b
    return Index(0, {Term("minimum", "", (a, b), min(a.low, b.low), min(a.high, b.high)): 1})


def maximum(a: Index | int, b: Index | int) -> Index:
    a, b = as_index(a), as_index(b)
    gap = a - b
    if gap.high <= 0 or gap.low >= 0:
        return b if gap.high <= 0 else a
    return Index(0, {Term("maximum", "", (a, b), max(a.low, b.low), max(a.high, b.high)): 1})


def clamp(x: Index, low: int, high: int) -> Index:
    return minimum(maximum(x, low), high)


def dot(position: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum((at * stride for at, stride in zip(position, strides, strict=True)), Index())


def ravel(position: Sequence[Index], shape: Sequence[int]) -> Index:
    return dot(position, dense_strides(shape))


def unravel(offset: Index, shape: Sequence[int]) -> Position:
    """An offset past the end shows in the outermost axis that is longer than 1."""
    position = []
    for axis in reversed(range(len(shape))):
        outermost = shape[axis] > 1 and math.prod(shape[:axis]) == 1
        position.append(offset if outermost else offset % shape[axis])
        offset //= shape[axis]
    return tuple(reversed(position))


def broadcast_position(position: Position, shape: Shape) -> Position:
    """The position in a tensor of `shape` that broadcasts to `position`."""
    own = position[len(position) - len(shape) :]
    return tuple(Index() if size == 1 else at for at, size in zip(own, shape, strict=True))
