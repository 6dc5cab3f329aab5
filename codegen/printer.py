"""Prints a kernel's IR as C or OpenCL C. Dead code is left out, and a value that is used once goes where it is used."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from dynfuse.codegen.isa.table import InstructionSet, Row
from dynfuse.ir.kernel import VOID, Assign, Comment, If, Kind, Loop, Node, Statement, inputs_of

LONGEST_INLINED = 64  # characters
_PARAMETERS = "abcdefghijklm"
_ATOM, _PRODUCT, _SUM, _OTHER = range(4)
_LEVELS = {"{a} * {b}": _PRODUCT, "{a} / {b}": _PRODUCT, "{a} + {b}": _SUM, "{a} - {b}": _SUM}
_SHORT = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32", "int64": "i64", "bool": "mask"}


def _walk(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, Loop | If):
            yield from _walk(statement.body)


def _live(block: Sequence[Statement]) -> set[Statement]:
    """The effects, and all that they depend on."""
    assignments: dict[Node, list[Statement]] = {}
    pending: list[Statement] = []
    for statement in _walk(block):
        if isinstance(statement, Assign):
            assignments.setdefault(statement.variable, []).append(statement)
        elif not isinstance(statement, Node) or statement.kind == VOID or statement.op == "parameter":
            pending.append(statement)
    live = set(pending)
    while pending:
        statement = pending.pop()
        for needed in (*inputs_of(statement), *(assignments.get(statement, ()) if isinstance(statement, Node) else ())):
            if needed not in live:
                live.add(needed)
                pending.append(needed)
    return live


class Printer:
    """`lines` is the kernel's body, and `helpers` the functions that it calls, by name."""

    def __init__(self, isa: InstructionSet, block: Sequence[Statement]) -> None:
        self.isa = isa
        self.helpers: dict[str, str] = {}
        self.lines: list[str] = []
        self.parameters: dict[int, str] = {}  # where tensors are the kernel's own parameters
        self._live = _live(block)
        self._uses = Counter(x for statement in self._live for x in inputs_of(statement))
        self._texts: dict[Node, tuple[str, int]] = {}
        self._labels = Counter[str]()
        self._print(block, 1)

    def _print(self, block: Sequence[Statement], depth: int) -> None:
        block, indent = [statement for statement in block if statement in self._live], "    " * depth
        labels, movable = self._labels.copy(), self._movable(block)
        for statement in block:
            match statement:
                case Comment():
                    self.lines += ["", f"{indent}// {statement.text}"]
                case Assign():
                    self.lines.append(f"{indent}{self._text(statement.variable)} = {self._text(statement.value)};")
                case Node():
                    if line := self._node(statement, statement in movable):
                        self.lines.append(indent + line)
                case _:
                    outer = self._labels.copy()
                    self.lines += [indent + line for line in self._opening(statement)]
                    self._print(statement.body, depth + 1)
                    self.lines.append(indent + "}")
                    self._labels = outer
        self._labels = labels

    def _movable(self, block: Sequence[Statement]) -> set[Node]:
        """Values whose one use comes before anything is changed."""
        movable, fresh = set[Node](), set[Node]()
        for statement in block:
            movable.update(x for x in inputs_of(statement) if x in fresh and self._uses[x] == 1)
            if isinstance(statement, Node) and statement.kind != VOID:
                fresh.add(statement)
            else:
                fresh = set()
        return movable

    def _opening(self, statement: Loop | If) -> list[str]:
        if isinstance(statement, If):
            return [f"if ({self._text(statement.condition)}) {{"]
        start, stop = self._text(statement.start), self._operand(statement.stop, _SUM)
        name, counter = self._name(statement.counter), self.isa.type_name(statement.counter.kind)
        step = f"{name}++" if statement.step == 1 else f"{name} += {statement.step}"
        pragma = [] if statement.unroll is None else [self.isa.unroll.format(n=statement.unroll)]
        return [*pragma, f"for ({counter} {name} = {start}; {name} < {stop}; {step}) {{"]

    def _node(self, node: Node, movable: bool) -> str | None:
        if node.op == "array":
            return self.isa.array(node.kind, self._name(node), int(node.n))
        if node.op == "parameter":
            qualifier = "restrict " * (node.kind.space == "global")
            self.parameters[int(node.n)] = f"{self.isa.type_name(node.kind)}{qualifier}{self._name(node)}"
            return None
        if node.op == "variable":
            initial = self._text(node.operands[0])
            return f"{self.isa.type_name(node.kind)} {self._name(node)} = {initial};"
        text, level = self._expression(node)
        if node.kind == VOID:
            return text + ";"
        trivial = node.op in ("offset", "splat") and node.operands[-1].op == "literal"
        if not node.label and (trivial or (movable and len(text) <= LONGEST_INLINED)):
            self._texts[node] = text, level
            return None
        kind = self.isa.type_name(node.kind)
        return (
            f"{kind}{self._name(node)} = {text};" if node.kind.space else f"const {kind} {self._name(node)} = {text};"
        )

    def _name(self, node: Node) -> str:
        label = node.label or "t"
        count = self._labels[label]
        self._labels[label] += 1
        self._texts[node] = (f"{label}_{count}" if count or not node.label else label), _ATOM
        return self._texts[node][0]

    def _text(self, node: Node) -> str:
        return self._operand(node, _OTHER)

    def _operand(self, node: Node, loosest: int) -> str:
        if node.op in ("name", "literal"):
            text = str(node.n) if node.op == "name" else self._literal(node)
            return f"({text})" if text[0] == "-" and loosest == _ATOM else text
        text, level = self._texts[node]
        return text if level <= loosest else f"({text})"

    def _literal(self, node: Node) -> str:
        number = node.n
        if isinstance(number, float):
            sign = "-" * (number < 0)
            return (
                "NAN" if math.isnan(number) else f"{sign}INFINITY" if math.isinf(number) else f"{np.float32(number)!s}f"
            )
        suffix = self.isa.long_suffix if node.kind.dtype == "int64" else ""
        return f"({int(number) + 1}{suffix} - 1)" if number in (-(2**31), -(2**63)) else f"{number}{suffix}"

    def _expression(self, node: Node) -> tuple[str, int]:
        if node.op == "assemble":
            return self.isa.vector(node.kind, [self._text(x) for x in node.operands]), _OTHER
        lanes = max(x.kind.lanes for x in (node, *node.operands))
        row = self.isa.row(node.op, node.variant, lanes)
        is_sum = row and row.text == "{a} + {b}" and node.op == "add"
        if is_sum and isinstance(step := node.operands[1].n, int) and -(2**31) < step < 0:
            return f"{self._operand(node.operands[0], _SUM)} - {-step}", _SUM
        if row is None or row.is_function:
            helper = self._helper(node, row, lanes)
            return f"{helper}({', '.join(map(self._text, node.operands))})", _ATOM
        level = _LEVELS.get(row.text, _ATOM if row.is_call else _OTHER)
        if level in (_PRODUCT, _SUM):
            operands = [self._operand(node.operands[0], level), self._operand(node.operands[1], level - 1)]
        else:
            operands = [
                self._operand(x, _OTHER if row.encloses(name) else _ATOM)
                for name, x in zip(_PARAMETERS, node.operands, strict=False)
            ]
        return self._filled(row, node, operands), level

    def _filled(self, row: Row, node: Node, operands: Sequence[str]) -> str:
        return row.text.format(n=node.n, **self.isa.fields(node), **dict(zip(_PARAMETERS, operands, strict=False)))

    def _helper(self, node: Node, row: Row | None, lanes: int) -> str:
        """A row as a function of its own. With no row, the scalar operation is applied to each lane."""
        variant = _SHORT.get(node.variant, node.variant)
        spelling = row if row and row.text else self.isa.row(node.op, node.variant, 1)
        parts = [
            row.tag if row else "",
            node.op,
            variant + (f"x{lanes}" if lanes > 1 else ""),
            *([str(node.n)] if spelling and "{n" in spelling.text else []),
        ]
        if node.op in ("convert", "reinterpret"):
            parts += ["to", _SHORT.get(node.kind.dtype, node.kind.dtype)]
        parts += [x.kind.space for x in node.operands if x.kind.space and self.isa.is_opencl]
        name = "_".join(filter(None, parts))
        if name not in self.helpers:
            parameters = list(zip(_PARAMETERS, node.operands, strict=False))
            if row and row.text:
                body = self._filled(row, node, [self.isa.passed(x.kind, name) for name, x in parameters])
            else:
                body = self._lane_by_lane(node, lanes)
            typed = not (row and row.text)
            listed = [self.isa.parameter(x.kind, name, node.kind == VOID, typed) for name, x in parameters]
            self.helpers[name] = self.isa.function(node.kind, name, listed, body)
        return name

    def _lane_by_lane(self, node: Node, lanes: int) -> str:
        elements = []
        for lane in range(lanes):
            operands = tuple(
                Node("name", (), x.kind._replace(lanes=1), n=self.isa.element(name, lane) if x.kind.lanes > 1 else name)
                for name, x in zip(_PARAMETERS, node.operands, strict=False)
            )
            scalar = Node(node.op, operands, Kind(node.kind.dtype), node.variant, node.n)
            assert self.isa.row(node.op, node.variant, 1), f"{self.isa.name} has no row for {node.op}:{node.variant}"
            elements.append(self._expression(scalar)[0])
        return self.isa.vector(node.kind, elements)
