"""Builds one kernel's IR. An operation that was already computed in an enclosing scope is not computed again."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from dynfuse.codegen.isa.table import InstructionSet
from dynfuse.codegen.values import Value, convert, extreme
from dynfuse.ir.index import Index, Term, as_index, minimum
from dynfuse.ir.kernel import INDEX, VOID, Assign, Comment, If, Kind, Loop, Statement

LANE = "lane"  # the index variable that stands for every lane of a vector at once


class Builder:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self.declarations: list[Statement] = []
        self.body: list[Statement] = []
        self.ops_used: set[str] = set()
        self.slow_accesses = 0.0  # loads and stores that go lane by lane; one that shuffles counts in part
        self._barriers = 0
        self._block = self.body
        self._known: list[dict[Hashable, Value]] = [{}]
        self._loaded: dict[Hashable, Value] = {}  # from memory that this kernel writes
        self._variables: dict[str, Value] = {}

    # Values

    def _make(self, op: str, operands: tuple[Value, ...], kind: Kind, variant: str, n: Any, label: str) -> Value:
        value = Value(op, operands, kind, variant, n, label)
        value.builder, value.span, value.reach = self, None, None
        return value

    def _recall(self, key: Hashable) -> Value | None:
        for scope in reversed(self._known):
            if key in scope:
                return scope[key]
        return None

    def has(self, op: str, like: Value | Kind, variant: str = "") -> bool:
        kind = like.kind if isinstance(like, Value) else like
        return self.isa.row(op, variant or kind.dtype, kind.lanes) is not None

    def op(
        self, op: str, *operands: Value, kind: Kind | None = None, variant: str = "", n: Any = 0, label: str = ""
    ) -> Value:
        """The result's kind and the variant are those of the last operand, unless given."""
        kind, variant = kind or operands[-1].kind, variant or (operands[-1].dtype if operands else "")
        key = (op, kind, variant, n, *map(id, operands))
        changing = op.startswith("load") and operands[0].kind.writable
        if (known := self._loaded.get(key) if changing else self._recall(key)) is not None:
            return known
        value = self._make(op, operands, kind, variant, n, label)
        self._block.append(value)
        self.ops_used.add(op)
        if all(x.op != "variable" for x in operands):
            (self._loaded if changing else self._known[-1])[key] = value
        return value

    def literal(self, number: Any, dtype: str) -> Value:
        if dtype == "float32":
            with np.errstate(over="ignore"):
                number = float(np.float32(number))
        else:
            bits = 32 if dtype == "int32" else 64
            number = (int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        key = (repr(number), dtype)
        if key not in self._known[0]:
            value = self._known[0][key] = self._make("literal", (), Kind(dtype), dtype, number, "")
            value.span = None if dtype == "float32" else (number, number)
        return self._known[0][key]

    def name(self, text: str, kind: Kind) -> Value:
        """Something that the kernel's outline or its language declares."""
        return self._known[0].setdefault(("name", text), self._make("name", (), kind, "", text, ""))

    def declare(self, op: str, *operands: Value, kind: Kind, n: Any = 0, label: str) -> Value:
        """An operation at the top of the kernel."""
        self.declarations.append(value := self._make(op, operands, kind, "", n, label))
        return value

    def array(self, dtype: str, length: int, label: str) -> Value:
        """Private, and filled with zeros."""
        self._block.append(value := self._make("array", (), Kind(dtype, 1, "private", True), "", length, label))
        return value

    def variable(self, initial: Value, label: str) -> Value:
        self._block.append(value := self._make("variable", (initial,), initial.kind, "", 0, label))
        return value

    # Statements

    def assign(self, variable: Value, value: Value) -> None:
        self._block.append(Assign(variable, value))

    def effect(self, op: str, *operands: Value, variant: str = "", n: Any = 0) -> None:
        self._block.append(self._make(op, operands, VOID, variant, n, ""))
        self._barriers += op == "barrier"
        self._loaded.clear()

    def comment(self, text: str) -> None:
        self._block.append(Comment(text))

    @contextmanager
    def _inside(self, statement: Loop | If) -> Iterator[None]:
        outer = self._block
        outer.append(statement)
        self._block = statement.body
        self._known.append({})
        self._loaded.clear()
        yield
        self._loaded.clear()
        self._known.pop()
        self._block = outer

    def loop(
        self, label: str, start: Index | int, stop: Index | int, step: int = 1, unroll: int | None = None
    ) -> Iterator[Index]:
        """Yields the counter once, inside the loop; or not at all if the loop can never run."""
        start, stop = as_index(start), as_index(stop)
        trips = stop - start
        if trips.high <= 0:
            return
        if trips.high <= step and label != LANE:
            for _ in self.provided(trips - 1):
                yield start.within(start.low, stop.high - 1)
            return
        counter = self._make("counter", (), INDEX, "", 0, label)
        with self._inside(Loop(counter, self.scalar(start), self.scalar(stop), step, unroll)):
            yield self.index(counter, start.low, stop.high - 1, name=LANE if label == LANE else None)

    def provided(self, *margins: Index) -> Iterator[None]:
        """Yields once, where none of the margins is negative; or not at all if one always is."""
        if any(margin.high < 0 for margin in margins):
            return
        if (condition := self.all_hold(*margins)) is None:
            yield
            return
        barriers = self._barriers
        with self._inside(branch := If(condition)):
            yield
            # PoCL miscompiles a branch that holds a barrier, unless one stands on each side of its end.
            if self._barriers > barriers and getattr(branch.body[-1], "op", "") != "barrier":
                self.effect("barrier")
        if self._barriers > barriers:
            self.effect("barrier")

    def tiles(
        self, label: str, total: int, size: int, part: tuple[Index, Index] | None = None, unroll: int | None = 1
    ) -> Iterator[tuple[Index, int]]:
        """(start, size) in a loop over the whole tiles, and then for the partial one. `part` counts in tiles."""
        whole, rest = divmod(total, size)
        first, end = part or (Index(), Index(whole + 1))
        for tile in self.loop(label, first, minimum(end, whole), unroll=unroll):
            yield tile * size, size
        if rest:
            for _ in self.provided(end - whole - 1, whole - first):
                yield Index(whole * size), rest

    # Indices

    def index(self, value: Value, low: int, high: int, name: str | None = None) -> Index:
        """A value that is known at run time, as an index."""
        name = name or f"#{id(value)}"
        self._variables[name] = convert(value, "index")
        return Index.variable(name, low, high)

    def let(self, label: str, index: Index) -> Index:
        """The same index under a name, which later arithmetic treats as one number."""
        return self.index(self.scalar(index).named(label), index.low, index.high) if index.terms else index

    def all_hold(self, *margins: Index) -> Value | None:
        """Whether none of the margins is negative, or None if that is certain."""
        tests = [self._not_negative(margin) for margin in margins if margin.low < 0]
        return reduce(Value.__and__, tests) if tests else None

    def _not_negative(self, margin: Index) -> Value:
        varying = margin - margin.constant
        if all(factor < 0 for factor in margin.terms.values()):
            return self.scalar(-varying) <= margin.constant
        return self.scalar(varying) >= -margin.constant

    def scalar(self, index: Index | int) -> Value:
        index, total = as_index(index), None
        for term, factor in sorted(index.terms.items(), key=lambda item: item[1] < 0):
            if total is None:
                total = self._term(term) * factor
            else:
                total = total + self._term(term) * factor if factor > 0 else total - self._term(term) * -factor
        return self.literal(index.constant, "index") if total is None else total + index.constant

    def _term(self, term: Term) -> Value:
        if term.operator == "variable":
            return self._variables[term.name]
        a, b = map(self.scalar, term.operands)
        return self.op("floor_divide", a, b) if term.operator == "quotient" else extreme(term.operator, a, b)

    def address(self, pointer: Value, offset: Index, label: str = "") -> Value:
        """Accesses that differ by a constant share one pointer."""
        if offset.terms:
            varying = self.scalar(Index(0, offset.terms))
            pointer = self.op("offset", pointer, varying, kind=pointer.kind, label=label or f"{pointer.label}_at")
        if not offset.constant:
            return pointer
        return self.op("offset", pointer, self.literal(offset.constant, "index"), kind=pointer.kind)
