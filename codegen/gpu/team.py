"""A work-group's threads, and what they do together."""

from collections.abc import Iterator, Sequence
from itertools import chain

from dynfuse.codegen import storage
from dynfuse.codegen.bodies.mma import WARP
from dynfuse.codegen.builder import Builder
from dynfuse.codegen.storage import Encoding, Piece
from dynfuse.codegen.values import Value, combine
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import INDEX, Kind
from dynfuse.ir.types import ceil_div, item_size, round_up

GROUP_NUMBER = "get_group_id(0)"


def tile_at(b: Builder, number: Index, total: int, size: int) -> Iterator[tuple[Index, int]]:
    """(start, size) of one tile, under a condition for a whole one and another for the partial one."""
    whole, rest = divmod(total, size)
    for _ in b.provided(whole - 1 - number):
        yield b.let("tile", number.within(0, whole - 1)) * size, size
    for _ in b.provided(number - whole, whole - number) if rest else ():
        yield Index(whole * size), rest


class Team:
    def __init__(self, b: Builder, threads: int, groups: int) -> None:
        self.b, self.threads, self.groups = b, threads, groups
        self.local_bytes = 0
        self.thread = self._number("get_local_id(0)", threads, "thread")
        self.group = self._number(GROUP_NUMBER, groups, "group")
        self._arrays: dict[int, Value] = {}  # by their places in local memory
        self.in_warp = b.let("in_warp", self.thread % WARP)

    def _number(self, text: str, count: int, label: str) -> Index:
        return self.b.index(self.b.declare("convert", self.b.name(text, INDEX), kind=INDEX, label=label), 0, count - 1)

    def local(self, dtype: str, length: int, label: str) -> Value:
        array = self.b.declare("array", kind=Kind(dtype, 1, "local", True), n=length, label=label)
        self._arrays[self.local_bytes] = array
        self.local_bytes += round_up(length * item_size(dtype), 64)
        return array

    def join_relay(self, group: str, pool: str) -> None:
        """From now on the group's number and its local memory are the parameters with these names."""
        self.b.name(GROUP_NUMBER, INDEX).n = group
        for offset, array in self._arrays.items():
            array.op, array.operands, array.n = "pointer", (self.b.name(pool, Kind("uint8")),), offset

    def barrier(self) -> None:
        self.b.effect("barrier")

    def share(self, count: int, together: int = 1, unroll: int = 1) -> Iterator[Index]:
        """Deals out `count` items in rounds, each to `together` threads."""
        workers = self.threads // together
        # With no condition, the rounds' loads all start at once. A warp's rounds would keep their weights, and spill.
        whole = count // workers if unroll > 1 and together == 1 else 0
        rounds = (
            self.b.loop("round", *span, unroll=unroll) for span in ((0, whole), (whole, ceil_div(count, workers)))
        )
        for turn in chain(*rounds):
            item = turn * workers + self.thread // together
            for _ in self.b.provided(count - 1 - item):
                yield item.within(0, count - 1)

    def gathered(self, op: str, values: Sequence[Value], first: Index, step: int, count: int, *when: Index) -> None:
        """Each variable becomes the "sum", "maximum" or "minimum" of its values in `count` threads, `step` apart from
        the thread `first`. Every thread must come here, and those where no margin in `when` is negative get the result.
        """
        b, lanes, encoding = self.b, values[0].lanes, Encoding(values[0].dtype)
        shared = self.local(encoding.dtype, len(values) * self.threads * lanes, "partials")
        for number, value in enumerate(values):
            storage.store(shared, encoding, [Piece((number * self.threads + self.thread) * lanes, value, lanes)])
        self.barrier()

        def partial(number: int, other: Index) -> Value:
            return storage.load(shared, (number * self.threads + first + other * step) * lanes, encoding, lanes, lanes)

        for _ in b.provided(*when):
            for number, value in enumerate(values):
                b.assign(value, partial(number, Index()))
            for other in b.loop("other", 1, count, unroll=max(1, min(count - 1, 16 // len(values)))):
                for number, value in enumerate(values):
                    b.assign(value, combine(op, value, partial(number, other)))
