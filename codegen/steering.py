"""What the user's settings and the tuner ask of one component."""

from dataclasses import dataclass

from dynfuse.codegen.isa.table import Atom
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.options import Options
from dynfuse.ir.types import is_float

LARGEST_TUNED_TILE = 32  # vectors


@dataclass(frozen=True)
class Wishes:
    """None leaves the choice to the scheduler."""

    pixels: int | None = None
    channels: int | None = None
    depth: int | None = None
    fma: bool | None = None
    relaxed: bool = False
    fast_mode: bool = False
    images: tuple[tuple[str, bool], ...] = ()  # of "input", "weights" and "output", those that were stated
    wide_loads: bool = False  # a thread is to load four weights or more at once, wherever the shapes allow it

    def notes(self, atom: Atom | None) -> list[str]:
        """What came of them, where the kernel's description does not show it."""
        if not self.fast_mode:
            return []
        is_used = atom and atom.x == "bfloat16"
        return ["fast_mode: operands are bf16" if is_used else "fast_mode: not used, as no bf16 multiply fits"]


def wishes(tensor: Tensor, options: Options, lanes: int) -> Wishes:
    settings = getattr(tensor.component, "settings", None)
    pixels, vectors = options.tiles.get(tensor.name, (None, None))
    require(
        pixels is None or (vectors and min(pixels, vectors) >= 1 and pixels * vectors <= LARGEST_TUNED_TILE),
        f"{tensor.name!r}: a tile of {pixels} x {vectors} must hold 1 to {LARGEST_TUNED_TILE} vectors",
    )
    flags = ((side, getattr(settings, f"export_{side}_to_cl_image", None)) for side in ("input", "weights", "output"))
    return Wishes(
        pixels=getattr(settings, "m0", None) or pixels,
        channels=getattr(settings, "n0", None) or (vectors and vectors * lanes),
        depth=getattr(settings, "k0", None),
        fma=getattr(settings, "is_fma_available", None),
        relaxed=getattr(settings, "fast_relaxed_math", False) or (options.is_relaxed and is_float(tensor.dtype)),
        fast_mode=getattr(settings, "fast_mode", False),
        images=tuple((side, flag) for side, flag in flags if flag is not None),
    )
