"""A rewrite for GPUs, where no work-group sees a whole image."""

from dataclasses import replace

from dynfuse.ir.components.stencils import Pool
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.window import Window

SMALLEST_SPLIT = 150  # pixels
SIDES = (7, 8, 6, 5, 4, 9, 10, 3, 11, 13, 2, 1)  # of a block, the best first


def pool_in_blocks(graph: Graph, old: Tensor, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """pool(x) over a whole image -> pool(pool(x) over blocks). The first fuses with x's producer, or at least shares
    the image among many work-groups. Only float32 can hold the blocks' results without a further rounding.
    """
    pool = old.component
    if not isinstance(pool, Pool) or old.dtype != "float32" or pool.size[0] * pool.size[1] < SMALLEST_SPLIT:
        return None
    if not all(
        slide.is_partition and slide.output == 1 and slide.dilation == 1 for slide in pool.slides(*old.input_types)
    ):
        return None
    block = tuple(next(side for side in SIDES if length % side == 0) for length in pool.size)
    if block in ((1, 1), pool.size):
        return None
    blocks = graph.apply(
        replace(pool, size=block, window=Window(block)), *inputs, name=graph.free_name(f"{old.name}/blocks")
    )
    return graph.apply(
        replace(pool, size=blocks.type.shape[1:3], window=Window()), blocks, name=graph.free_name(old.name)
    )
