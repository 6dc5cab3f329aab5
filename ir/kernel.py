"""The kernel IR: typed operations in nested loops. An instruction set's table says how each operation is spelt."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Kind(NamedTuple):
    """A value's type. Besides the tensors' dtypes there are "bool" and "index". With a `space` it is a pointer."""

    dtype: str
    lanes: int = 1
    space: str = ""  # "global", "local" or "private"
    writable: bool = False


INDEX = Kind("index")
VOID = Kind("void")


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One operation, and as a statement the place where it is computed. A `VOID` one is there for its effect.

    `variant` chooses among an operation's rows, and is usually its operands' dtype. `n` is a number that is part of
    the instruction, or the value of a "literal", or the text of a "name" that the kernel's outline declares.
    """

    op: str
    operands: tuple["Node", ...]
    kind: Kind
    variant: str = ""
    n: int | float | str = 0
    label: str = ""


@dataclass(eq=False)
class Assign:
    variable: Node
    value: Node


@dataclass(eq=False)
class Loop:
    counter: Node
    start: Node
    stop: Node
    step: int
    unroll: int | None  # None leaves it to the compiler
    body: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class If:
    condition: Node
    body: list["Statement"] = field(default_factory=list)


@dataclass(eq=False)
class Comment:
    text: str


Statement = Node | Assign | Loop | If | Comment


def inputs_of(statement: Statement) -> tuple[Node, ...]:
    match statement:
        case Node():
            return statement.operands
        case Assign():
            return (statement.value,)
        case Loop():
            return statement.start, statement.stop
        case If():
            return (statement.condition,)
    return ()
