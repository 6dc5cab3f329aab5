"""Running a batch through a model that was exported for one item."""

import math
from collections.abc import Mapping, Sequence

from dynfuse.ir.program import Port
from dynfuse.ir.types import MAX_RANK, Shape


def items_given(inputs: Sequence[Port], shapes: Mapping[str, Shape]) -> int:
    """The size that `shapes` gives to a leading axis that the file has as 1, or leaves open."""
    free = [x.name for x in inputs if x.shape and (x.shape[0] == 1 or isinstance(x.shape[0], str))]
    return max((size for name in free for size in shapes.get(name, ())[:1]), default=1)


def keeping_batch(shape: Sequence[int], source: Sequence[int], items: int) -> list[int]:
    """Exporters write the batch of 1 into a reshape. Where only `items` could fill it, that takes its place."""
    is_batched = len(shape) <= MAX_RANK and [*shape[:1], *source[:1]] == [1, items]
    return [items, *shape[1:]] if is_batched and math.prod(shape) * items == math.prod(source) else list(shape)
