"""AMX: eight tile registers of up to 16 rows of 64 bytes, and the instructions that multiply them.

The rows are assembly, since GCC 12's intrinsics do not tell the compiler what memory they read and write.
"""

from collections.abc import Mapping

import numpy as np

from dynfuse.codegen.isa.table import Atom, rows
from dynfuse.ir.types import Array

FEATURES = frozenset({"amx_tile", "amx_int8", "amx_bf16"})
TILE_ROWS, TILE_WORDS = 16, 16

# Cycles on Sapphire Rapids, as Intel publishes them for whole tiles.
MULTIPLY_CYCLES, MULTIPLY_LATENCY = 16, 52
LOAD_LATENCY, STORE_CYCLES = 45, 16
CONFIGURE_LATENCY = 204

ATOMS = (
    Atom("dot_tiles_bytes", "tdpbusd", "uint8", "int8", k=4),
    Atom("dot_tiles_signed_bytes", "tdpbssd", "int8", "int8", k=4),
    Atom("dot_tiles_bfloat16", "tdpbf16ps", "bfloat16", "bfloat16", k=2),
)

ROWS = rows(
    {
        "configure_tiles": '__asm__ volatile("ldtilecfg (%0)" :: "r"({a}) : "memory")',
        "release_tiles": '__asm__ volatile("tilerelease" ::)',
        "zero_tile": '__asm__ volatile("tilezero %%tmm{n}" ::)',
        "load_tile": '__asm__ volatile("tileloadd (%0,%1), %%tmm{n}" :: "r"({a}), "r"({b}) : "memory")',
        "store_tile": '__asm__ volatile("tilestored %%tmm{n}, (%0,%1)" :: "r"({a}), "r"({b}) : "memory")',
        **{atom.op: f'__asm__ volatile("{atom.instruction} %%tmm{{b}}, %%tmm{{a}}, %%tmm{{n}}" ::)' for atom in ATOMS},
    }
)


def configuration(shapes: Mapping[int, tuple[int, int]]) -> Array:
    """What `ldtilecfg` reads, from each tile's rows and words: the palette, and tables of row bytes and of rows."""
    record = np.zeros(64, np.uint8)
    record[0] = 1
    for tile, (height, words) in shapes.items():
        record[16 + 2 * tile], record[48 + tile] = 4 * words, height
    return record
