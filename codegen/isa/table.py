"""What an instruction set is: rows that spell operations, multiply atoms, and the few ways its language differs.

A row's key is "operation" or "operation:variant". Its text has {a}, {b}... for the operands, {n} for the
instruction's number, {T} for the result's type and {N} for its lanes. docs/architecture.md lists the operations.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from dynfuse.ir.kernel import VOID, Kind, Node
from dynfuse.ir.types import item_size


@dataclass(frozen=True)
class Row:
    text: str
    is_function: bool  # printed once as a helper, and called
    tag: str = ""  # in the helper's name, where one file can hold two rows for an operation

    @cached_property
    def is_call(self) -> bool:
        return bool(re.fullmatch(r"[\w{}]+(\([^()]*(\([^()]*\)[^()]*)*\)|\[[^][]*\])", self.text))

    def encloses(self, parameter: str) -> bool:
        """Whether an operand needs no brackets of its own."""
        return bool(re.search(r"(\(|\[|, |= )\{" + parameter + r"\}(\)|\]|,|$)", self.text))


EACH_LANE = Row("", is_function=True)  # a vector operation that is the scalar one on each lane


def rows(texts: Mapping[str, str], functions: bool = False) -> dict[str, Row]:
    """A row with several statements, or that names an operand twice, is always a function."""
    return {
        key: Row(text, functions or ";" in text or any(text.count(f"{{{name}}}") > 1 for name in "abcd"))
        for key, text in texts.items()
    }


@dataclass(frozen=True)
class Atom:
    """A multiply instruction: `op(x, w, sum)` adds `k` products to each lane, from one 32-bit word of each operand.

    With a row for `op + "_lane"`, x can be lane `n` of a vector of words.
    """

    op: str
    instruction: str
    x: str
    w: str
    k: int = 1
    issue_slots: int = 1
    accumulates: bool = True  # or else it needs a spare register for the product
    planar: bool = False  # the weights' vector holds k runs of lanes, and not lanes of k

    def __post_init__(self) -> None:
        assert self.k == 1 or item_size(self.x) * self.k == item_size(self.w) * self.k == 4

    @property
    def sums(self) -> str:
        return "float32" if "float" in self.x else self.x if self.k == 1 else "int32"


def plain_atom(dtype: str, fused: bool = True) -> Atom:
    """What every target has: one product at a time, in a working type."""
    if dtype == "float32" and fused:
        return Atom("fma", "fma", dtype, dtype)
    return Atom("mul_add", "multiply, add", dtype, dtype, issue_slots=2, accumulates=False)


@dataclass(frozen=True, eq=False)
class InstructionSet:
    name: str
    lanes: int
    registers: int
    scalar_rows: Mapping[str, Row]
    vector_rows: Mapping[str, Row] = field(default_factory=dict)
    preamble: str = ""
    byte_atom: Atom | None = None
    bfloat16_atom: Atom | None = None
    tile_atoms: tuple[Atom, ...] = ()  # whose operands are whole tile registers
    words_per_load: int = 1  # of x, where the multiply takes a lane of it
    multiplies_per_cycle: int = 2
    operations_per_cycle: float = 2.5
    integer_vector: str = ""  # what intrinsics take in place of a vector of int32
    flags: tuple[str, ...] = ()
    features: frozenset[str] = frozenset()

    is_opencl: ClassVar[bool] = False
    unroll: ClassVar[str] = "#pragma GCC unroll {n}"
    long_suffix: ClassVar[str] = "LL"
    scalar_types: ClassVar[Mapping[str, str]] = {
        **{dtype: f"{dtype}_t" for dtype in ("uint8", "int8", "uint16", "int16", "int32", "int64")},
        "float16": "uint16_t",
        "bfloat16": "uint16_t",
        "float32": "float",
        "index": "ptrdiff_t",
        "bool": "int",
        "void": "void",
    }

    def row(self, op: str, variant: str, lanes: int) -> Row | None:
        table = self.vector_rows if lanes > 1 else self.scalar_rows
        return table.get(f"{op}:{variant}") or table.get(op)

    def type_name(self, kind: Kind) -> str:
        if kind.space:
            return f"{'' if kind.writable else 'const '}{self.scalar_types[kind.dtype]} *"
        if kind.lanes == 1:
            return self.scalar_types[kind.dtype]
        return {"float32": "f32", "int32": "i32", "bool": "mask"}[kind.dtype] + f"x{kind.lanes}"

    def fields(self, node: Node) -> dict[str, str]:
        lanes = max(x.kind.lanes for x in (node, *node.operands))
        return {"T": self.type_name(node.kind), "N": str(lanes) if lanes > 1 else ""}

    def array(self, kind: Kind, name: str, length: int) -> str:
        return f"{self.scalar_types[kind.dtype]} {name}[{length}] = {{0}};"

    def element(self, name: str, lane: int) -> str:
        return f"{name}[{lane}]"

    def vector(self, kind: Kind, elements: Sequence[str]) -> str:
        return f"({self.type_name(kind)}){{{', '.join(elements)}}}"

    def parameter(self, kind: Kind, name: str, writes: bool, typed: bool) -> str:
        if kind.space and not typed:
            return f"{'' if writes else 'const '}void *{name}"
        return f"{self.type_name(kind)} {name}".replace("* ", "*")

    def passed(self, kind: Kind, name: str) -> str:
        """A helper's parameter as its row uses it."""
        wrapped = self.integer_vector and kind.lanes > 1 and kind.dtype == "int32"
        return f"({self.integer_vector}){name}" if wrapped else name

    def function(self, result: Kind, name: str, parameters: Sequence[str], body: str) -> str:
        """The body's last statement is an expression, which gives the result."""
        *statements, last = re.split(r";\s+", body)
        kind = self.type_name(result)
        is_cast = result.lanes > 1 and not self.is_opencl
        last = last if result == VOID else f"return ({kind})({last})" if is_cast else f"return {last}"
        head = f"DF_INLINE {kind} {name}({', '.join(parameters) or 'void'})"
        if not statements and len(head) + len(last) < 114:
            return f"{head} {{ {last}; }}"
        return "\n".join((f"{head} {{", *(f"    {line};" for line in (*statements, last)), "}"))
