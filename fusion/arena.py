"""Plans one arena for the tensors between kernels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from dynfuse.ir.program import ALIGNMENT
from dynfuse.ir.types import round_up

Key = TypeVar("Key")


def plan_arena(sizes: Mapping[Key, int], launches: Sequence[Iterable[Key]]) -> tuple[dict[Key, int], int]:
    """Each tensor's offset, and the arena's size. Tensors that are never alive together may share bytes."""
    lives: dict[Key, range] = {}
    for launch, used in enumerate(launches):
        for key in used:
            if key in sizes:
                lives[key] = range(lives[key].start if key in lives else launch, launch + 1)
    offsets: dict[Key, int] = {}
    taken: list[set[tuple[int, int]]] = [set() for _ in launches]
    for key in sorted(lives, key=lambda key: -sizes[key]):  # large ones first leave the fewest gaps
        size, offset = round_up(sizes[key], ALIGNMENT), 0
        for start, end in sorted({span for launch in lives[key] for span in taken[launch]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        for launch in lives[key]:
            taken[launch].add((offset, offset + size))
    return offsets, max((end for spans in taken for _, end in spans), default=0)
