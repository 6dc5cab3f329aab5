"""Every row of the CPU instruction tables, run on the processor or under qemu, against its plain meaning in NumPy."""

import operator
from dataclasses import replace

import handmade
import numpy as np
import pytest
from comparison import check
from example import Example, integers

from dynfuse import backends
from dynfuse.backends import compiler
from dynfuse.codegen.builder import Builder
from dynfuse.codegen.drafts import outline
from dynfuse.codegen.isa import instruction_set
from dynfuse.codegen.isa.relaxed import relaxed
from dynfuse.codegen.printer import Printer
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.targets import named
from dynfuse.codegen.values import splat, where
from dynfuse.ir.kernel import Kind
from dynfuse.ir.program import Port, Program

TARGETS = ("c", "avx2", "avx2:alderlake", "avx512:skylake", "avx512:zen4", "neon", "neon:neoverse-n2")
SLOT = 256  # bytes, of each operand and result
FILLER = 0x5B
UNSEEN = {"pointer", "argument", "offset", "prefetch"}  # addresses, which every check goes through, and a hint
i32, i64, f32 = np.int32, np.int64, np.float32

PLAIN = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "negate": operator.neg,
    "abs": np.abs,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "raise_to": np.maximum,
    "lower_to": np.minimum,
    "less": operator.lt,
    "at_most": operator.le,
    "equal": operator.eq,
    "unequal": operator.ne,
    "divide": operator.truediv,
    "floor": np.floor,
    "sqrt": np.sqrt,
}
UNARY, COMPARING = ("negate", "abs", "floor", "sqrt"), ("less", "at_most", "equal", "unequal")
ONLY_FLOATS, ONLY_INTEGERS = ("divide", "floor", "sqrt", "raise_to", "lower_to"), ("and", "or", "xor")


class Checks:
    """One kernel that applies rows to data, with what each should give. A row that the table lacks is passed over."""

    def __init__(self, isa):
        self.isa, self.b, self.random = isa, Builder(isa), np.random.default_rng(0)
        self.data, self.expected, self.seen, self.lanes = bytearray(), [], set(), 1

    def has(self, op, variant=""):
        table = self.isa.vector_rows if self.lanes > 1 else self.isa.scalar_rows
        key = next((key for key in (f"{op}:{variant}", op) if key in table), None)
        self.seen.add((self.lanes > 1, key))
        return key is not None

    def pointer(self, dtype, offset, written=False):
        kind = Kind(dtype, 1, "global", written)
        return self.b.declare(
            "pointer", self.b.name(f"(char *)tensors[{int(written)}]", kind), kind=kind, n=offset, label="at"
        )

    def placed(self, array, dtype=None):
        self.data += array.tobytes().ljust(-(-array.nbytes // SLOT) * SLOT, b"\0")
        return self.pointer(dtype or array.dtype.name, len(self.data) - -(-array.nbytes // SLOT) * SLOT)

    def value(self, array):
        """Narrow elements are taken as words."""
        dtype = array.dtype.name if array.itemsize >= 4 else "int32"
        return self.b.op("load", self.placed(array, dtype), kind=Kind(dtype, self.lanes), variant=dtype)

    def stores(self, op, variant, operand, expected, n=0, tolerance=0):
        if self.has(op, variant):
            pointer = self.pointer(expected.dtype.name, len(self.expected) * SLOT, written=True)
            self.b.effect(op, pointer, operand, variant=variant, n=n)
            self.expected.append((f"{op}:{variant} of {operand.op}:{operand.variant} {operand.n}", expected, tolerance))

    def gives(self, op, operands, expected, variant=None, n=0, tolerance=0):
        variant = variant or ("float32" if getattr(operands[-1], "dtype", None) == "float32" else "int32")
        if not self.has(op, variant):
            return
        expected = np.asarray(expected)
        values = [self.value(x) if isinstance(x, np.ndarray) else x for x in operands]
        dtype = expected.dtype.name if expected.itemsize >= 4 or expected.dtype == bool else "int32"
        result = self.b.op(op, *values, kind=Kind(dtype, self.lanes), variant=variant, n=n)
        if dtype == "bool":
            result, expected, dtype = where(result, 1, 0), expected.astype(i32), "int32"
        self.stores("store", dtype, result, expected.view(dtype), tolerance=tolerance)

    def integers(self, dtype=i32, count=None, low=None, high=None):
        limits = np.iinfo(dtype)
        low, high = limits.min if low is None else low, limits.max if high is None else high
        values = self.random.integers(low, high, count or self.lanes, dtype, endpoint=True)
        return np.where(
            self.random.random(values.size) < 0.2, self.random.choice([low, high], values.size), values
        ).astype(dtype)

    def words(self, dtype):
        return self.integers(dtype, self.lanes * 4 // np.dtype(dtype).itemsize)

    def floats(self, scale=100, count=None):
        """Halves and quarters, so that sums are exact and ties are common."""
        return (np.rint(self.random.normal(0, scale, count or self.lanes) * 4) / 4).astype(f32)

    def run(self, machine):
        printer = Printer(self.isa, [*self.b.declarations, *self.b.body])
        sizes = len(self.data), len(self.expected) * SLOT
        kernel = handmade.kernel(machine, "rows", "", (handmade.read("input"), handmade.written("output")))
        kernel = replace(
            kernel,
            prelude=(outline("prelude.c.j2").render(isa=self.isa), *printer.helpers.values()),
            function=outline("kernel.c.j2").render(symbol="rows", printer=printer),
        )
        ports = [(Port(name, (size,), "uint8"),) for name, size in zip("xy", sizes, strict=True)]
        program = Program(machine, *ports, (kernel,), np.zeros(64, np.uint8), 0, (), self.isa.flags, self.isa.features)
        results = np.full((len(self.expected), SLOT), FILLER, np.uint8)
        backends.start(program, 1).run([aligned(self.data), results.reshape(-1)])
        self.compare(results)

    def compare(self, results):
        for (name, expected, tolerance), result in zip(self.expected, results, strict=True):
            actual = result[: expected.nbytes].view(expected.dtype)
            np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=name)
            assert tolerance or np.array_equal(actual, expected, equal_nan=True), name
            assert (result[expected.nbytes :] == FILLER).all(), f"{name} stores too much"


def aligned(data):
    memory = np.zeros(len(data) + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :][: len(data)]
    memory[:] = np.frombuffer(data, np.uint8)
    return memory


def arithmetic(c):
    for op, meaning in PLAIN.items():
        floats, integers = (np.abs(c.floats()) + 1, c.floats()), (c.integers(), c.integers())
        for a, b in [floats] * (op not in ONLY_INTEGERS) + [integers] * (op not in ONLY_FLOATS):
            b = np.where(c.random.random(c.lanes) < 0.3, a, b) if op in COMPARING else b
            operands = (a,) if op == "sqrt" else (b,) if op in UNARY else (b, a)
            c.gives(op, operands, meaning(*operands))
    x, y, z, nan = c.floats(9), c.floats(9), c.floats(9), np.full(c.lanes, np.nan, f32)
    for op in ("maximum", "minimum", "raise_to", "lower_to", *COMPARING):
        c.gives(op, (nan, x), PLAIN[op](nan, x))
    c.gives("fma", (x, y, z), x * y + z)
    c.gives("library_fma", (x, y, z), x * y + z)
    c.gives("pow", (np.abs(x) + 1, y), (np.abs(x) + 1) ** y, tolerance=1e-6)
    c.gives("scale_by_power", (x, np.floor(y)), x * 2 ** np.floor(y))
    a, b, bits = c.integers(), c.integers(low=-(2**31) + 1), c.integers(low=0, high=31)
    wide = a.astype(i64)
    c.gives("shift_left", (a, bits), a << bits)
    c.gives("shift_right", (a, bits), a >> bits)
    c.gives("shift_right_zeros", (a, bits), (a.view(np.uint32) >> bits).astype(i32))
    c.gives("shift_rounding", (a, -bits), ((wide + (1 << bits.astype(i64) >> 1)) >> bits).astype(i32))
    c.gives("add_saturating", (a, b), np.clip(wide + b, -(2**31), 2**31 - 1).astype(i32))
    c.gives("high_product", (a, b), ((wide * b + 2**30) >> 31).astype(i32))
    c.gives("high_product_down", (a, b), (wide * b >> 31).astype(i32))
    c.gives("floor_divide", (np.abs(b), bits + 1), np.abs(b) // (bits + 1))
    for divisor in (-7, -1, 0):
        c.gives("quotient", (b, np.full_like(b, divisor)), np.trunc(b / divisor).astype(i32) if divisor else b * 0)
    for dtype in ("int64", "index") if c.lanes == 1 else ():
        long = [c.integers(i64), c.integers(i64)]
        for op in ("maximum", "minimum"):
            c.gives(op, long, PLAIN[op](*long), dtype)
        c.gives("shift_left", (long[0], bits.astype(i64)), long[0] << bits, dtype)


def choices(c):
    a, b = c.integers(), c.integers()
    is_less = c.value(a) < c.value(b)
    c.gives("not", (is_less,), a >= b, "bool")
    for x, y in ((a, b), (c.floats(), c.floats())):
        c.gives("select", (is_less, x, y), np.where(a < b, x, y))
        for number in (0, 1):
            c.gives("choose", (c.b.literal(number, "int32") != 0, x, y), x if number else y)
        c.gives("splat", (c.b.literal(x[0], x.dtype.name),), np.full_like(x, x[0]), x.dtype.name)


def conversions(c):
    a, x, fine = c.integers(), c.floats(), c.floats() * f32(1.001)
    c.gives("convert", (a,), a.astype(f32))
    c.gives("convert", (x,), x.astype(i32))
    c.gives("nearest_int", (x,), np.rint(x).astype(i32))
    c.gives("reinterpret", (x,), x.view(i32))
    c.gives("round_to_half", (fine,), fine.astype(np.float16).astype(f32))
    just_under = np.full(c.lanes, -(2.0**-30), f32)  # which rounding to the nearest would lose
    c.gives("pack_bfloat16", (fine, x), Encoding("bfloat16").encoded(np.concatenate([fine, x])))
    c.gives("interleave_bfloat16", (fine, x), Encoding("bfloat16").encoded(np.stack([fine, x], 1).ravel()))
    c.gives("floor_of_fma", (x, x * 0 + 4, just_under), (x * 4 - 1).astype(i32))


def loads_and_stores(c):
    bfloat16 = Encoding("bfloat16")
    for op, count in (("", c.lanes), ("_part", c.lanes // 2 + 1)):
        for dtype in ("uint8", "int8", "uint16", "int16", "int32", "int64", "word", "float16", "float32", "bfloat16"):
            if "float" in dtype:
                held = c.floats() * f32(1.001)
                stored = bfloat16.encoded(held) if dtype == "bfloat16" else held.astype(dtype)
            else:
                stored = c.integers(i32 if dtype == "word" else dtype)
                held = stored if dtype == "int64" else stored.astype(i32)
            loaded = np.where(np.arange(c.lanes) < count, stored, 0).astype(held.dtype)
            c.gives(f"load{op}", (c.placed(stored),), loaded, dtype, count)
            if c.has(f"store{op}", dtype):
                c.stores(f"store{op}", dtype, c.value(held), stored[:count], count)
    table, indices = c.integers(np.uint8, 256), c.integers(low=0, high=255)
    for entries in (table.astype(i32), table.astype(f32), table):
        found = entries[indices]
        c.gives(
            "lookup", (c.placed(entries), indices), found.astype(i32) if entries is table else found, entries.dtype.name
        )
    for _ in range(8):
        indices = c.words(np.uint8)
        c.gives("lookup_bytes", (c.placed(table), indices), table[indices])


def rearranging(c):
    a, b, lanes, places = c.integers(), c.integers(), c.lanes, c.integers(low=0, high=2 * c.lanes - 1)
    c.gives("lane_numbers", (), np.arange(lanes, dtype=i32), "int32")
    c.gives("load_pair", (c.placed(a),), np.resize(a[:2], lanes))
    c.gives("rotate", (a,), np.roll(a, -1), n=1)
    c.gives("permute", (a, places), a[places % lanes])
    c.gives("shuffle", (a, b), np.concatenate([a, b])[places], n=", ".join(map(str, places)))
    c.gives("straddle", (a, b), np.stack([a.view(np.int16)[1::2], b.view(np.int16)[::2]], 1).ravel())
    for half in (1, 2):
        c.gives("join_halves", (a, b), np.concatenate([np.split(x, 2)[half - 1] for x in (a, b)]), n=half)
    if c.has("element"):
        c.stores("store", "int32", splat(c.b.op("element", c.value(a), kind=Kind("int32"), n=2), lanes), a * 0 + a[2])


def bytes_(c):
    """Packing works within each 16 bytes, so four values' lanes come out in fours."""
    four, lanes = [c.integers(low=-bound, high=bound) for bound in (100, 300, 40000, 2**31 - 1)], c.lanes
    in_fours = np.reshape(four, (4, -1, 4)).swapaxes(0, 1).ravel().astype(i64)
    for dtype in ("uint8", "int8"):
        limits, x = (np.iinfo(dtype).min, np.iinfo(dtype).max), c.words(dtype)
        c.gives("pack", four, np.clip(in_fours, *limits).astype(dtype), dtype)
        c.gives(
            "pack_offset",
            [*four, np.full(2 * lanes, -77, np.int16)],
            np.clip(in_fours - 77, *limits).astype(dtype),
            dtype,
        )
        c.gives("clip_bytes", (x, x * 0 + 9, x * 0 + 99), np.clip(x, 9, 99), dtype)
    c.gives("order_bytes", (x,), x.reshape(-1, 4, 4).swapaxes(0, 1).ravel())
    c.gives("interleave_bytes", (x,), x.reshape(-1, 4, 4).swapaxes(1, 2).ravel())
    for op, parts in (("store_half", 2), ("store_quarter", 4)):
        for n, part in enumerate(np.split(x, parts)):
            c.stores(op, "", c.value(x), part, n)
    c.stores("store_bytes", "", c.value(x), x[2 * lanes :][:3], 2 * lanes + 3)


def multiplies(c):
    """Each atom as its own record describes it."""
    for atom in filter(None, (c.isa.byte_atom, c.isa.bfloat16_atom)):
        if atom.sums == "float32":
            plain, sums = [c.floats(3, c.lanes * atom.k) for _ in "xw"], c.floats()
            x, w = map(Encoding(atom.x).encoded, plain)
        else:
            x, w, sums = c.words(atom.x), c.words(atom.w), c.integers()
            plain = x.astype(i64), w.astype(i64)
        words = plain[0].reshape(-1, atom.k)
        weights = plain[1].reshape(atom.k, -1).T if atom.planar else plain[1].reshape(-1, atom.k)
        c.gives(atom.op, (x, w, sums), (sums + (words * weights).sum(1)).astype(sums.dtype))
        c.gives(f"{atom.op}_lane", (x, w, sums), (sums + (words[3] * weights).sum(1)).astype(sums.dtype), n=3)
    x, w, sums = c.floats(9), c.floats(9), c.floats()
    c.gives("fma_lane", (x, w, sums), sums + x[1] * w, n=1)
    x, w, sums = c.integers(np.int8, 16), c.integers(np.int8, 16), c.integers(count=4)
    c.gives("dot_pixel_pairs", (x, w, sums), sums + (x.reshape(2, 8).astype(i32) @ w.reshape(2, 8).T).ravel())
    x, w, sums = (c.floats(2, 8).astype(np.float16) for _ in range(3))
    c.gives("dot_halves", (x, w, sums), sums + x * w)
    c.gives("add_halves", (sums,), sums.astype(f32).reshape(-1, 2).sum(1))
    if c.isa.byte_atom.op != "dot_pairs":
        x, w, sums = c.words(np.int16), c.words(np.int16), c.integers()
        products = x.astype(i64) * w
        c.gives("dot_pairs", (x, w, sums), (sums + products.reshape(-1, 2).sum(1)).astype(i32))
        by_lane = x[2:4].astype(i64) @ w.reshape(2, -1)
        c.gives("dot_pairs_lane", (x, w, sums), (sums + by_lane).astype(i32), n=1)


@pytest.fixture(params=TARGETS)
def machine(request, need):
    machine = named(request.param)
    need(*(["qemu"] if machine.architecture == "aarch64" else (f"cpu:{x}" for x in machine.features)))
    return machine


def check_every_row(machine):
    c = Checks(isa := instruction_set(machine))
    with np.errstate(all="ignore"):
        for c.lanes in {1, isa.lanes}:
            for group in (arithmetic, choices, conversions, loads_and_stores) * (1 if c.lanes > 1 else 3):
                group(c)
            for group in (rearranging, bytes_, multiplies) if c.lanes > 1 else ():
                group(c)
    for is_vector, table in enumerate((isa.scalar_rows, isa.vector_rows)):
        hidden = {key for key in table if {f"{key}:int32", f"{key}:float32"} <= table.keys()}
        assert {key for key in table if (is_vector, key) not in c.seen} <= UNSEEN | hidden
    c.run(machine)


def test_a_partial_load_stays_partial(need):
    """Every array touches a guard page here."""
    need("cpu:avx512bw", "cpu:avx512_vnni")
    g = Example()
    g.output(g.given(integers(0, (8, 4), "int32")) + g.given(integers(1, 4, "int32")))
    check(g, "avx512", fuse=True, threads=())


def test_every_row_does_what_it_means(machine):
    check_every_row(machine)


@pytest.mark.needs("clang", "aarch64-linux-gnu-gcc")
@pytest.mark.parametrize("machine", ["avx512:zen4", "neon:neoverse-n2"], indirect=True)
def test_and_under_clang(machine, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    clang = compiler.native()
    cross = replace(clang, command=(*clang.command, "--target=aarch64-linux-gnu"))
    monkeypatch.setattr(compiler, "for_aarch64", lambda: cross)
    check_every_row(machine)


@pytest.mark.parametrize("machine", ["avx2", "avx512", "neon"], indirect=True)
def test_relaxed_rows_are_near(machine):
    c = Checks(relaxed(instruction_set(machine)))
    c.lanes = c.isa.lanes
    for x in np.linspace(-80, 80, 8 * c.lanes, dtype=f32).reshape(8, -1):
        c.gives("exp", (x,), np.exp(x), tolerance=1e-4)
    special = np.resize(f32([np.nan, np.inf, -np.inf, 0]), c.lanes)
    c.gives("exp", (special,), np.exp(special))
    assert len(c.expected) == 9
    c.run(machine)
