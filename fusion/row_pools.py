"""A rewrite for CPUs, whose threads each keep a band of an image's rows."""

from dataclasses import replace

from dynfuse.ir.components.stencils import Pool
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.window import Window

SMALLEST_SPLIT = 400  # pixels; threads share a smaller image by its channels, and each pools the whole of its own
_UNROUNDED = {("float32", "average"), ("int32", "sum"), *((dtype, "max") for dtype in ("float32", "uint8", "int8"))}


def pool_by_rows(graph: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """pool(x) over a whole image -> pool(pool(x) over each row). The first streams on from x's producer, so that no
    thread reads the others' rows back.
    """
    pool = old.component
    if not isinstance(pool, Pool) or min(pool.size) == 1 or pool.size[0] * pool.size[1] < SMALLEST_SPLIT:
        return None
    is_whole = all(x.is_partition and x.size == x.input for x in pool.slides(*old.input_types))
    if not is_whole or (old.dtype, pool.function) not in _UNROUNDED:
        return None
    rows = graph.apply(
        replace(pool, size=(1, pool.size[1]), window=Window()), *inputs, name=graph.free_name(f"{old.name}/rows")
    )
    if old.dtype == "int32":
        return graph.reduce(rows, "sum", (1, 2), keepdims=True, name=graph.free_name(old.name))
    return graph.apply(replace(pool, size=(pool.size[0], 1), window=Window()), rows, name=graph.free_name(old.name))
