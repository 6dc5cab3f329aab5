"""OpenCL C 1.2. Vectors have any of its widths, so the rows are made for each width."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from dynfuse.codegen.gpu.configuration import Traits, traits
from dynfuse.codegen.isa import halves, ptx
from dynfuse.codegen.isa.c import COMPARING, INTEGER_TYPES, OPERATORS
from dynfuse.codegen.isa.table import EACH_LANE, Atom, InstructionSet, Row, plain_atom, rows
from dynfuse.ir.kernel import Kind, Node
from dynfuse.ir.machine import Gpu
from dynfuse.ir.types import BYTES, is_float, item_size, working_dtype

_TYPES = {
    "uint8": "uchar",
    "int8": "char",
    "uint16": "ushort",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "float16": "ushort",
    "bfloat16": "ushort",
    "float32": "float",
    "word": "int",
    "index": "int",
    "bool": "int",
    "void": "void",
}
_PLAIN = ("uint8", "int8", "uint16", "int16", "int32", "int64", "float32", "word")

# A named GPU's kernels run on whichever device is present, so the device's compiler chooses the instruction.
_PORTABLE_PREAMBLE = """
#ifndef DF_ROUNDS_QUOTIENTS
#define DF_ROUNDS_QUOTIENTS 0
#endif
#if !defined(DF_NO_DOT) && defined(cl_arm_integer_dot_product_accumulate_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_accumulate_int8 : enable
#define DF_DOT(x, w, sum) arm_dot_acc(x, w, sum)
#elif !defined(DF_NO_DOT) && defined(cl_arm_integer_dot_product_int8)
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#define DF_DOT(x, w, sum) ((sum) + arm_dot(x, w))
#elif !defined(DF_NO_DOT) && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
#define DF_DOT(x, w, sum) ((sum) + dot_4x8packed_ss_int(as_uint(x), as_uint(w)))
#else
#define DF_DOT(x, w, sum) as_int(as_uint(sum) + as_uint(x.s0 * w.s0 + x.s1 * w.s1 + x.s2 * w.s2 + x.s3 * w.s3))
#endif"""


def _wrapping(operator: str, unsigned: str) -> str:
    """Signed overflow is undefined here, and there is no flag that defines it."""
    return f"as_{{T}}(as_{unsigned}({{a}}) {operator} as_{unsigned}({{b}}))"


# OpenCL lets a quotient be 2.5 ulps off, and many mobile GPUs have no option that forbids it.
_QUOTIENT = (
    "const {T} q = {a} / {b}, rest = fma(-q, {b}, {a}), nearer = q + rest / {b}; "
    "DF_ROUNDS_QUOTIENTS ? q : rest != 0 && isfinite(nearer) ? nearer : q"
)
# A swizzle names the lowest byte first, and {n} names it last.
_PICKED_BYTES = "as_int(as_char8((int2)({a}, {b})).s{n:04x}.s3210)"


def _arithmetic(lanes: int) -> dict[str, Row]:
    unsigned = {"int32": "uint{N}", "int64": "ulong{N}"}
    operators = {"add": "+", "sub": "-", "mul": "*", "shift_left": "<<"}
    functions = {f"{op}:{t}": _wrapping(sign, own) for op, sign in operators.items() for t, own in unsigned.items()}
    functions |= {
        "shift_right_zeros": _wrapping(">>", "uint{N}"),
        "high_product": "convert_{T}((convert_long{N}({a}) * convert_long{N}({b}) + (1 << 30)) >> 31)",
        "high_word": "convert_{T}((convert_long{N}({a}) * convert_long{N}({b}) + upsample({c}, (uint{N})({n}))) >> 32)",
        "high_product_down": "convert_{T}((convert_long{N}({a}) * convert_long{N}({b})) >> 31)",
        "round_to_half": "ushort16 bits; vstore_half{N}_rte({a}, 0, (half *)&bits); vload_half{N}(0, (half *)&bits)",
    }
    scalar = rows(
        {
            "lookup": "{a}[{b}]",
            "floor_divide": "(int)((uint){a} / {b})",
            "quotient": "{b} == 0 ? 0 : {b} == -1 ? ({T})(0 - (ulong){a}) : {a} / {b}",
            "dot_bytes": "const char4 x = as_char4({a}), w = as_char4({b}); DF_DOT(x, w, {c})",
        }
    )
    inline = {
        **COMPARING,
        **{f"{op}imum:{dtype}": f"{op}({{a}}, {{b}})" for op in ("max", "min") for dtype in INTEGER_TYPES},
        **{name: f"{name}({{a}})" for name in ("floor", "sqrt")},
        "not": "!{a}",
        "splat": "({T})({a})",
        "element": "{a}.s{n:x}",
        "convert": "convert_{T}({a})",
        "reinterpret": "as_{T}({a})",
        "nearest_int": "convert_{T}_rte({a})",
        "abs:float32": "fabs({a})",
        "pow": "pow({a}, {b})",
        **{f"{op}:float32": "fma({a}, {b}, {c})" for op in ("fma", "library_fma")},
        "mad:float32": "mad({a}, {b}, {c})",
        "add_saturating": "add_sat({a}, {b})",
        "barrier": "barrier(CLK_LOCAL_MEM_FENCE)",
        "read_image:float32": "read_imagef({a}, (int2)({b}, {c}))",
        "write_image": "write_imagef({a}, (int2)({b}, {c}), {d})",
    }
    return (
        OPERATORS
        | rows(inline)
        | rows(functions, functions=True)
        | (scalar if lanes == 1 else dict.fromkeys(scalar, EACH_LANE))
    )


def _moves(lanes: int) -> dict[str, Row]:
    """`load_where` reads only if {b} holds. If not, it decodes the word {c}."""
    texts = {
        "load:float16": "vload_half{N}(0, ({S} const half *){a})",
        "store:float16": "vstore_half{N}_rte({b}, 0, ({S} half *){a})",
    }
    if lanes >= 8:  # PoCL's forms of these need a whole vector's alignment
        texts = {
            **{key.replace(":", "_aligned:"): text for key, text in texts.items()},
            "load:float16": "const ushort{N} bits = vload{N}(0, ({S} const ushort *){a}); "
            "vload_half{N}(0, (const half *)&bits)",
            "store:float16": "ushort{N} bits; vstore_half{N}_rte({b}, 0, (half *)&bits); "
            "vstore{N}(bits, 0, ({S} ushort *){a})",
        }
    for dtype in _PLAIN:
        own = _TYPES[dtype]
        is_narrow = dtype != "word" and dtype != working_dtype(dtype)
        widened = "convert_{{T}}({})" if is_narrow else "{}"
        narrowed = f"convert_{own}{{N}}({{b}})" if is_narrow else "{b}"
        whole = f"*({{S}} const {own}{{N}} *){{a}}"
        texts[f"load_aligned:{dtype}"] = widened.format(whole)
        texts[f"store_aligned:{dtype}"] = f"*({{S}} {own}{{N}} *){{a}} = {narrowed}"
        if dtype != "int64":
            fill = "as_float({c})" if dtype == "float32" else f"({own}){{c}}"
            texts[f"load_where:{dtype}"] = widened.format(f"{{b}} ? {whole} : ({own}{{N}})({fill})")
        if lanes > 1:
            texts[f"load:{dtype}"] = widened.format(f"vload{{N}}(0, ({{S}} const {own} *){{a}})")
            texts[f"store:{dtype}"] = f"vstore{{N}}({narrowed}, 0, ({{S}} {own} *){{a}})"
        else:
            texts |= {f"{op}:{dtype}": texts[f"{op}_aligned:{dtype}"] for op in ("load", "store")}
    return rows(texts, functions=lanes > 1)


@dataclass(frozen=True, eq=False)
class OpenCL(InstructionSet):
    """With `is_approximate`, division and exp may be off by a few ulps. That is for results kept in 16 bits."""

    capability: frozenset[str] = frozenset()
    traits: Traits = field(default_factory=Traits)
    is_portable: bool = True  # its kernels may run on any device
    is_approximate: bool = False
    matrix_atoms: Mapping[str, Atom] = field(default_factory=dict)  # by the dtype of their operands

    is_opencl: ClassVar[bool] = True
    unroll: ClassVar[str] = "#pragma unroll {n}"
    long_suffix: ClassVar[str] = "L"
    scalar_types: ClassVar[Mapping[str, str]] = _TYPES

    @functools.cached_property
    def approximate(self) -> "OpenCL":
        return replace(self, is_approximate=True)

    def table(self, lanes: int) -> Mapping[str, Row]:
        return _table(lanes, self.capability, self.is_approximate, self.traits)

    def row(self, op: str, variant: str, lanes: int) -> Row | None:
        table = self.table(lanes)
        return table.get(f"{op}:{variant}") or table.get(op)

    def multiply_atom(self, dtype: str, fused: bool | None, in_half: bool) -> Atom:
        """One product at a time, for tensors of `dtype`. `fused` is what the settings state, if they do."""
        if not is_float(dtype):
            atom = plain_atom(working_dtype(dtype))
            return replace(atom, w="int16") if dtype in BYTES else atom  # which holds a weight less its zero point
        atom = plain_atom("float32", self.traits.fma if fused is None else fused)
        if atom.op != "fma" and self.traits.mad:
            atom = Atom("mad", "mad", "float32", "float32")
        if in_half and self.traits.half:
            return replace(atom, instruction=f"{atom.instruction} in half", x="float16", w="float16")
        return replace(atom, op="library_fma") if fused and not self.traits.fma else atom

    def type_name(self, kind: Kind) -> str:
        if kind.space == "image":
            return f"{'write' if kind.writable else 'read'}_only image2d_t "
        if kind.space:
            return f"{kind.space} {super().type_name(kind)}"
        lanes = str(kind.lanes) if kind.lanes > 1 else ""
        return f"DF_HALF({lanes})" if kind.dtype == "float16" else _TYPES[kind.dtype] + lanes

    def fields(self, node: Node) -> dict[str, str]:
        return super().fields(node) | {"S": node.operands[0].kind.space if node.operands else ""}

    def array(self, kind: Kind, name: str, length: int) -> str:
        alignment = min(64, 1 << (length * item_size(kind.dtype) - 1).bit_length())
        declared = f"{_TYPES[kind.dtype]} {name}[{length}] __attribute__((aligned({alignment})))"
        return f"local {declared};" if kind.space == "local" else f"{declared} = {{0}};"

    def element(self, name: str, lane: int) -> str:
        return f"{name}.s{lane:x}"

    def vector(self, kind: Kind, elements: Sequence[str]) -> str:
        return f"({self.type_name(kind)})({', '.join(elements)})"

    def parameter(self, kind: Kind, name: str, writes: bool, typed: bool) -> str:
        return (f"{kind.space} " if kind.space and not typed else "") + super().parameter(kind, name, writes, typed)

    def function(self, result: Kind, name: str, parameters: Sequence[str], body: str) -> str:
        forms = [InstructionSet.function(self, result, name, parameters, x) for x in body.split(halves.OTHERWISE)]
        return f"#ifdef DF_HAS_HALF\n{halves.OTHERWISE.join(forms)}\n#endif" if forms[1:] else forms[0]


@functools.cache
def _table(lanes: int, capability: frozenset[str], is_approximate: bool, traits: Traits) -> dict[str, Row]:
    table = _arithmetic(lanes) | _moves(lanes)
    if traits.half:
        table |= halves.table(lanes, table)
    if traits.dot and lanes == 1:  # with no dot product, turning a depthwise filter's pixels into words does not pay
        table |= rows({"pick_bytes": _PICKED_BYTES})
    if not traits.fma:
        del table["fma:float32"]
    table |= ptx.table(lanes, capability)
    table |= {} if capability else rows({"divide:float32": _QUOTIENT})
    return table | ptx.approximations(lanes, capability) if is_approximate and capability else table


def opencl(gpu: Gpu) -> OpenCL:
    capability = frozenset(feature for feature in gpu.features if feature.startswith("sm_"))
    own = traits(gpu)
    return OpenCL(
        name="OpenCL C with inline PTX" if capability else "OpenCL C",
        lanes=4,
        registers=64,
        scalar_rows={},
        preamble="" if capability else _PORTABLE_PREAMBLE + halves.PREAMBLE * own.half,
        byte_atom=Atom("dot_bytes", "dp4a" if capability else "dot product", "int8", "int8", k=4),
        features=capability & {"sm_61", "sm_75", "sm_80"},
        capability=capability,
        traits=own,
        is_portable=not capability,
        matrix_atoms=ptx.MATRIX_ATOMS if "sm_80" in capability else {},
    )
