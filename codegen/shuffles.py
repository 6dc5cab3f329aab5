"""Vectors whose lanes are not neighbours in memory, moved as whole vectors and rearranged in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from dynfuse.codegen import storage
from dynfuse.codegen.builder import LANE
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.values import Value
from dynfuse.ir.index import Index

Element = tuple[Value, int]  # a vector and one of its lanes


class Pattern(NamedTuple):
    """Lane `n` lies at `base + steps[n]`."""

    base: Index
    steps: tuple[int, ...]


def pattern_of(offset: Index, count: int) -> Pattern | None:
    """None if the lanes' distances are not known until run time."""
    base, steps = offset.substituted(LANE, 0), []
    for lane in range(count):
        step = offset.substituted(LANE, lane) - base
        if step.terms:
            return None
        steps.append(step.constant)
    return Pattern(base, tuple(steps))


def picked(elements: Sequence[Element], lanes: int) -> Value:
    """A vector that starts with these elements, in one shuffle for each further vector that they come from."""
    first = elements[0][0]
    b, sources = first.builder, list({id(x): x for x, _ in elements}.values())
    if not b.has("shuffle", first):
        return storage.assembled([storage.element(x, lane) for x, lane in elements], lanes)
    result, order = first, [lane if x is first else 0 for x, lane in elements]
    order += range(len(order), lanes)
    for other in sources[1:] or [first] * (order != list(range(lanes))):
        for at, (x, lane) in enumerate(elements if other is not first else ()):
            order[at] = lanes + lane if x is other else order[at]
        result, order = b.op("shuffle", result, other, n=", ".join(map(str, order))), list(range(lanes))
    spans = [x.span for x in sources if x.span]
    if len(spans) == len(sources):
        result.within(min(low for low, _ in spans), max(high for _, high in spans))
    return result


def transposed(rows: Sequence[Value]) -> list[list[Element]]:
    """For each lane, that lane of every row, side by side in one vector. It takes log2(rows) shuffles for each."""
    lanes, vectors = rows[0].lanes, list(rows)
    if not rows[0].builder.has("shuffle", rows[0]):
        return [[(row, lane) for row in rows] for lane in range(lanes)]
    rounds = (len(rows) - 1).bit_length()
    vectors += [rows[-1]] * (2**rounds - len(rows))
    for _ in range(rounds):
        pairs = zip(vectors, vectors[len(vectors) // 2 :], strict=False)
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vectors = [picked([(x, lane) for lane in half for x in pair], lanes) for pair in pairs for half in halves]
    places = ([divmod((lane << rounds) + row, lanes) for row in range(len(rows))] for lane in range(lanes))
    return [[(vectors[vector], lane) for vector, lane in column] for column in places]


def load(pointer: Value, pattern: Pattern, encoding: Encoding, lanes: int) -> tuple[Value, int]:
    """The vector, and how many loads it took. They stay between the first and the last element that is needed."""
    base, steps = pattern
    width, starts = min(lanes, max(steps) - min(steps) + 1), list[int]()
    for step in sorted(steps):
        if not starts or step >= starts[-1] + width:
            starts.append(min(step, max(steps) + 1 - width))
    if 2 * len(starts) > len(steps) or encoding.dtype == "int64" or not pointer.builder.isa.row("shuffle", "", lanes):
        return storage.assembled([storage.load(pointer, base + at, encoding, 1, 1) for at in steps], lanes), len(steps)
    windows = {start: storage.load(pointer, base + start, encoding, lanes, width) for start in starts}
    holders = [max(start for start in starts if start <= step) for step in steps]
    elements = [(windows[start], step - start) for start, step in zip(holders, steps, strict=True)]
    return picked(elements, lanes), len(starts)


def as_pieces(pattern: Pattern, rows: Sequence[Value]) -> list[Piece]:
    """Runs that are whole in memory. The first row lies at `pattern`, and each other one element past the last."""
    (base, steps), lanes = pattern, rows[0].lanes
    runs: list[tuple[int, list[Element]]] = []
    for step, column in sorted(zip(steps, transposed(rows), strict=False), key=lambda pair: pair[0]):
        for at, element in enumerate(column, step):
            if not runs or at != runs[-1][0] + len(runs[-1][1]) or len(runs[-1][1]) == lanes:
                runs.append((at, []))
            runs[-1][1].append(element)
    return [Piece(base + start, picked(elements, lanes), len(elements)) for start, elements in runs]
