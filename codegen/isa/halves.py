"""Rows for GPUs with cl_khr_fp16. Each has a second form, for running such a GPU's kernels on a device without it.

A value of kind "float16" is a half in a register. In the second form it is a float that has been rounded to one.
"""

from collections.abc import Mapping

from dynfuse.codegen.isa.table import Row, rows

OTHERWISE = "\n#else\n"  # between the two forms in a row's text

PREAMBLE = """
#if !defined(DF_NO_HALF) && defined(cl_khr_fp16)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define DF_HAS_HALF
#define DF_HALF(lanes) half##lanes
#define DF_READ_HALVES read_imageh
#else
#define DF_HALF(lanes) float##lanes
#define DF_READ_HALVES read_imagef
#endif"""


def table(lanes: int, plain: Mapping[str, Row]) -> dict[str, Row]:
    """`plain` has the rows for devices with no half type. The variant "half" loads with no conversion."""

    def rounded(value: str) -> str:
        return plain["round_to_half"].text.format(a=value, N="{N}")

    forms = {
        "round_to_half": ("convert_{T}(convert_half{N}_rte({a}))", rounded("{a}")),
        "to_half": ("convert_half{N}_rte({a})", rounded("{a}")),
        "fma:float16": ("fma({a}, {b}, {c})", rounded("fma({a}, {b}, {c})")),
        "mad:float16": ("mad({a}, {b}, {c})", rounded("mad({a}, {b}, {c})")),
        "mul_add:float16": ("{a} * {b} + {c}", rounded("{a} * {b} + {c}")),
    }
    whole = "*({S} const half{N} *){a}", "*({S} half{N} *){a} = convert_half{N}_rte({b})"
    apart = "vload{N}(0, ({S} const half *){a})", "vstore{N}(convert_half{N}_rte({b}), 0, ({S} half *){a})"
    moves = {"": apart if lanes > 1 else whole} | ({"_aligned": whole} if lanes != 3 else {})  # a half3 has 8 bytes
    for suffix, texts in moves.items():
        load, store = (plain.get(f"{op}{suffix}:float16", plain[f"{op}:float16"]).text for op in ("load", "store"))
        forms[f"load{suffix}:half"] = texts[0], load
        forms[f"load{suffix}:float16"] = f"convert_{{T}}({texts[0]})", load
        forms[f"store{suffix}:float16"] = texts[1], store
    inline = rows({"read_image:half": "DF_READ_HALVES({a}, (int2)({b}, {c}))"})
    return inline | rows({key: OTHERWISE.join(pair) for key, pair in forms.items()}, functions=True)
