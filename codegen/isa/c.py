"""Portable C, which is also every operation's plain meaning, and the operators that vectors share with it."""

from dynfuse.codegen.isa.table import InstructionSet, rows

OPERATORS = rows(
    {
        "add": "{a} + {b}",
        "sub": "{a} - {b}",
        "mul": "{a} * {b}",
        "divide": "{a} / {b}",
        "negate": "-{a}",
        "and": "{a} & {b}",
        "or": "{a} | {b}",
        "xor": "{a} ^ {b}",
        "not": "~{a}",
        "shift_left": "{a} << {b}",
        "shift_right": "{a} >> {b}",
        "less": "{a} < {b}",
        "at_most": "{a} <= {b}",
        "equal": "{a} == {b}",
        "unequal": "{a} != {b}",
        "choose": "{a} ? {b} : {c}",
        "offset": "{a} + {b}",
        "pointer": "({T})({a} + {n})",
    }
)

# To GCC, an intrinsic's vector and an operator's result are of different types, which `?:` does not reconcile.
VECTOR_OPERATORS = OPERATORS | rows(
    {
        "reinterpret": "({T}){a}",
        "element": "{a}[{n}]",
        "choose": "{a} ? ({T}){b} : ({T}){c}",
        "shuffle": "DF_SHUFFLE(i32x{N}, ({T}){a}, ({T}){b}, {n})",
    }
)

# `raise_to` and `lower_to` keep a NaN in their first operand.
COMPARING = {
    "select": "{a} ? {b} : {c}",
    "raise_to": "{a} < {b} ? {b} : {a}",
    "lower_to": "{a} > {b} ? {b} : {a}",
}
INTEGER_TYPES = ("int32", "int64", "index")

SCALARS = OPERATORS | rows(
    {
        **COMPARING,
        **{f"maximum:{dtype}": COMPARING["raise_to"] for dtype in INTEGER_TYPES},
        **{f"minimum:{dtype}": COMPARING["lower_to"] for dtype in INTEGER_TYPES},
        **{f"load:{dtype}": "{a}[0]" for dtype in ("uint8", "int8", "uint16", "int16", "int32", "int64", "float32")},
        **{
            f"store:{dtype}": "{a}[0] = {b}"
            for dtype in ("uint8", "int8", "uint16", "int16", "int32", "int64", "float32")
        },
        "load:word": "int32_t word; memcpy(&word, {a}, 4); word",
        "store:word": "int32_t word = {b}; memcpy({a}, &word, 4)",
        "lookup": "{a}[{b}]",
        "not": "!{a}",
        "unequal:float32": "!({a} == {b})",
        "shift_left:int32": "(int32_t)((uint32_t){a} << {b})",
        "shift_left:int64": "(int64_t)((uint64_t){a} << {b})",
        "shift_right_zeros": "(int32_t)((uint32_t){a} >> {b})",
        "floor_divide": "{a} / {b}",
        "quotient": "{b} == 0 ? 0 : {b} == -1 ? -{a} : {a} / {b}",
        "convert": "({T}){a}",
        "reinterpret": "{T} result; memcpy(&result, &{a}, 4); result",
        "nearest_int": "(int32_t)lrintf({a})",
        "abs:float32": "fabsf({a})",
        "library_fma": "fmaf({a}, {b}, {c})",  # only on request, since it may be emulated
        "floor": "floorf({a})",
        "sqrt": "sqrtf({a})",
        "pow": "powf({a}, {b})",
        "high_product": "(int32_t)(((int64_t){a} * {b} + (1 << 30)) >> 31)",
        "high_product_down": "(int32_t)(((int64_t){a} * {b}) >> 31)",
        "argument": "tensors[{n}]",
        "prefetch": "__builtin_prefetch({a}, 0, 2)",
    }
)

FUSED_SCALARS = SCALARS | rows({"fma:float32": "fmaf({a}, {b}, {c})"})

PORTABLE = InstructionSet("portable C", lanes=1, registers=16, scalar_rows=SCALARS, preamble="#define DF_TARGET")
