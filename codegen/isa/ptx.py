"""NVIDIA's instructions, as inline PTX: its OpenCL has no half type, dot product or matrix multiply of its own."""

from dataclasses import replace

from dynfuse.codegen.isa.table import EACH_LANE, Atom, Row, rows
from dynfuse.ir.types import BYTES

# `op(w, x, sums)`: a warp's product of 16 channels and 8 pixels. A thread gives 4 words of w and 2 of x.
MATRIX_ATOMS = {
    "float16": Atom("mma_f16", "mma.sync f16", "float16", "float16", k=2),
    "bfloat16": Atom("mma_bf16", "mma.sync bf16", "bfloat16", "bfloat16", k=2),
    "int8": Atom("mma_s8", "mma.sync s8", "int8", "int8", k=4),
}
UNSIGNED_ATOMS = {  # by the operation that takes signed x
    "mma_s8": Atom("mma_u8", "mma.sync u8", "uint8", "int8", k=4),
    "dot_bytes": Atom("dot_unsigned_bytes", "dp4a", "uint8", "int8", k=4),
}
_MATRIX_FORMS = {
    "mma_f16": "m16n8k16.row.col.f32.f16.f16.f32",
    "mma_bf16": "m16n8k16.row.col.f32.bf16.bf16.f32",
    "mma_s8": "m16n8k32.row.col.s32.s8.s8.s32",
    "mma_u8": "m16n8k32.row.col.s32.s8.u8.s32",
}
_PAIRS = {"float16": "f16x2", "bfloat16": "bf16x2"}
_CONSTRAINTS = {"float": "f", "int": "r", "long": "l"}


def _asm(result: str, instruction: str, *operands: tuple[str, str]) -> str:
    """Operands are (C type, text)."""
    places = ", ".join(f"%{n}" for n in range(len(operands) + 1))
    inputs = ", ".join(f'"{_CONSTRAINTS[kind]}"({text})' for kind, text in operands)
    return f'{result} r; __asm__("{instruction} {places};" : "={_CONSTRAINTS[result]}"(r) : {inputs}); r'


def _scalar(kind: str, instruction: str, count: int) -> str:
    return _asm(kind, instruction, *((kind, f"{{{name}}}") for name in "abc"[:count]))


def _matrix(op: str) -> str:
    sums = "int" if _MATRIX_FORMS[op].endswith("s32") else "float"
    outputs = ", ".join(f'"={_CONSTRAINTS[sums]}"(d{n})' for n in range(4))
    operands = (("r", "a", 4), ("r", "b", 2), (_CONSTRAINTS[sums], "c", 4))
    inputs = ", ".join(f'"{kind}"({{{name}}}.s{n})' for kind, name, count in operands for n in range(count))
    registers = "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%10,%11,%12,%13}}"
    # volatile, so that it is never moved into a branch that only some of the warp takes
    return (
        f"{sums} d0, d1, d2, d3; "
        f'__asm__ volatile("mma.sync.aligned.{_MATRIX_FORMS[op]} {registers};" : {outputs} : {inputs}); '
        "({T})(d0, d1, d2, d3)"
    )


def _sixteen_bits(lanes: int, dtype: str, can_narrow: bool) -> dict[str, str]:
    """Whole words are moved, where the driver's vload_half and vstore_half would move each element alone."""
    count = lanes // 2
    words, parts = f"int{count if count > 1 else ''}", [f"w.s{n:x}" for n in range(count)] if count > 1 else ["w"]
    if dtype == "float16":
        convert = '"{{.reg .f16 l,h;mov.b32 {{l,h}},%2;cvt.f32.f16 %0,l;cvt.f32.f16 %1,h;}}"'
        steps = [
            f'float l{n}, h{n}; __asm__({convert} : "=f"(l{n}), "=f"(h{n}) : "r"({w})); ' for n, w in enumerate(parts)
        ]
    else:
        steps = [f"float l{n} = as_float({w} << 16), h{n} = as_float({w} & -65536); " for n, w in enumerate(parts)]
    widened = "".join(steps) + f"({{T}})({', '.join(f'l{n}, h{n}' for n in range(count))})"
    whole = f"*({{S}} const {words} *){{a}}"
    texts = {
        f"load_aligned:{dtype}": f"const {words} w = {whole}; {widened}",
        f"load_where:{dtype}": f"const {words} w = {{b}} ? {whole} : ({words})({{c}}); {widened}",
    }

    def narrowed(value: str, modifier: str) -> str:
        pairs = (
            f'int w{n}; __asm__("cvt.rn{modifier}.{_PAIRS[dtype]}.f32 %0, %1, %2;" : "=r"(w{n}) '
            f': "f"({value}.s{2 * n + 1:x}), "f"({value}.s{2 * n:x})); '
            for n in range(count)
        )
        return "".join(pairs) + f"const {words} w = ({words})({', '.join(f'w{n}' for n in range(count))}); "

    if can_narrow:
        texts[f"store_aligned:{dtype}"] = narrowed("{b}", "") + f"*({{S}} {words} *){{a}} = w"
        texts[f"narrow:{dtype}"] = narrowed("{a}", "") + "w"
        texts[f"narrow_positive:{dtype}"] = narrowed("{a}", ".relu") + "w"
    return texts


def _saturated_bytes(lanes: int, dtype: str) -> str:
    instruction = f"cvt.pack.sat.{'s8' if dtype == 'int8' else 'u8'}.s32.b32 %0, %1, %2, %3;"

    def pair(result: str, high: int, above: str) -> str:
        inputs = f'"r"({{a}}.s{high:x}), "r"({{a}}.s{high - 1:x}), "r"({above})'
        return f'int {result}; __asm__("{instruction}" : "=r"({result}) : {inputs}); '

    if lanes == 2:
        return pair("w", 1, "0") + "w"
    count = lanes // 4
    steps = "".join(pair(f"h{n}", 4 * n + 3, "0") + pair(f"w{n}", 4 * n + 1, f"h{n}") for n in range(count))
    return steps + f"({{T}})({', '.join(f'w{n}' for n in range(count))})"


def _scaling() -> dict[str, str]:
    """The driver would make each 64-bit product from three narrow ones."""

    def wide(addend: str, bits: int) -> str:
        return _asm("long", "mad.wide.s32", ("int", "{a}"), ("int", "{b}"), ("long", addend)) + f" >> {bits}"

    def rounded(mode: str) -> str:
        line = _scalar("float", "fma.rm.f32", 3).removesuffix("r")
        return line + f'int n; __asm__("cvt.{mode}.s32.f32 %0, %1;" : "=r"(n) : "f"(r)); n'

    return {
        "high_product": wide("1L << 30", 31),
        "high_product_down": wide("0L", 31),
        "high_word": wide("(long){c} << 32 | {n}", 32),
        "floor_of_fma": rounded("rmi"),
        "truncated_fma": rounded("rzi"),
    }


def _on_any_lanes(scalars: dict[str, str], lanes: int, tag: str = "") -> dict[str, Row]:
    return {key: replace(row if lanes == 1 else EACH_LANE, tag=tag) for key, row in rows(scalars).items()}


def table(lanes: int, capability: frozenset[str]) -> dict[str, Row]:
    if not capability:
        return {}
    scalars, vectors = {"dot_bytes": _scalar("int", "dp4a.s32.s32", 3)}, dict[str, str]()
    scalars |= {"dot_unsigned_bytes": _scalar("int", "dp4a.u32.s32", 3), **_scaling()}
    scalars["pick_bytes"] = _asm("int", "prmt.b32", ("int", "{a}"), ("int", "{b}"), ("int", "{n}"))
    scalars["prefetch"] = '__asm__ volatile("prefetch.global.L2 [%0];" :: "l"((ulong){a}))'
    is_ampere = "sm_80" in capability
    if "sm_75" in capability and lanes % 2 == 0:
        vectors |= {f"narrow:{dtype}": _saturated_bytes(lanes, dtype) for dtype in BYTES}
    if is_ampere:
        scalars |= {f"{op}imum:float32": _scalar("float", f"{op}.NaN.f32", 2) for op in ("max", "min")}
        scalars |= {f"lower_pairs:{dtype}": _scalar("int", f"min.NaN.{pair}", 2) for dtype, pair in _PAIRS.items()}
        scalars["multiply_pairs"] = _scalar("int", "mul.rn.f16x2", 2)
        vectors |= {op: _matrix(op) for op in _MATRIX_FORMS}
    for dtype in _PAIRS if lanes % 2 == 0 else ():
        vectors |= _sixteen_bits(lanes, dtype, is_ampere)
    return _on_any_lanes(scalars, lanes) | rows(vectors)


def approximations(lanes: int, capability: frozenset[str]) -> dict[str, Row]:
    power = _asm("float", "ex2.approx.ftz.f32", ("float", "{a} * -M_LOG2E_F")).removesuffix("r")
    scalars = {
        "exp": _asm("float", "ex2.approx.ftz.f32", ("float", "{a} * M_LOG2E_F")),
        "divide:float32": _asm("float", "rcp.approx.ftz.f32", ("float", "{b}")) + " * {a}",
        "sigmoid": power + '__asm__("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(r + 1)); r',
        "saturated_fma": _scalar("float", "fma.rn.sat.f32", 3),
    }
    if "sm_75" in capability:
        tanh = _asm("float", "tanh.approx.f32", ("float", "h")).removesuffix("r")
        scalars["swish"] = f"const float h = {{a}} * 0.5f; {tanh}fma(h, r, h)"
    return _on_any_lanes(scalars, lanes, "fast")
