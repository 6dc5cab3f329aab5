"""Every row of the portable OpenCL table, at each kind of width, against its plain meaning in NumPy."""

from contextlib import nullcontext
from dataclasses import replace

import extensions
import numpy as np
import pytest
import test_instructions as cpu
from test_instructions import FILLER, SLOT, f32, i32, i64

import dynfuse as df
from dynfuse import backends
from dynfuse.codegen.drafts import outline
from dynfuse.codegen.isa import instruction_set
from dynfuse.codegen.printer import Printer
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.targets import named
from dynfuse.ir.kernel import Kind
from dynfuse.ir.program import Port

ELSEWHERE = {"barrier", "read_image:float32", "write_image", *cpu.UNSEEN}  # which only whole kernels can show


class Checks(cpu.Checks):
    def __init__(self, lanes, isa=None):
        super().__init__(isa or instruction_set(named("opencl:generic")))
        self.lanes, self.table = lanes, self.isa.table(lanes)

    def has(self, op, variant=""):
        key = next((key for key in (f"{op}:{variant}", op) if key in self.table), None)
        self.seen.add(key)
        return key is not None and (self.lanes == 1 or variant != "int64")

    def pointer(self, dtype, offset, written=False):
        kind = Kind(dtype, 1, "global", written)
        return self.b.declare("pointer", self.b.name("y" if written else "x", kind), kind=kind, n=offset, label="at")

    def results(self, changed=lambda text: text, adapted=lambda kernel: kernel, threads=1):
        """`changed` rewrites each helper, and `adapted` the whole kernel. Several threads share the slots."""
        g, size = df.Graph(), len(self.expected) * SLOT * threads
        g.output(g.activation(g.input("x", (4,)), "relu"))
        program, printer = df.generate(g, "opencl:generic"), Printer(self.isa, [*self.b.declarations, *self.b.body])
        head = "kernel void rows(global const uchar *x, global uchar *y, global const uchar *weights) {"
        fill = f"for (int n = 0; n < {size}; n++) y[n] = {FILLER};" * (threads == 1)
        kernel = replace(
            program.kernels[0],
            symbol="rows",
            prelude=(outline("prelude.cl.j2").render(isa=self.isa), *map(changed, printer.helpers.values())),
            function="\n".join((head, fill, *printer.lines, "}")),
            global_size=threads,
            local_size=threads,
        )
        ports = {"inputs": (Port("x", (len(self.data),), "uint8"),), "outputs": (Port("y", (size,), "uint8"),)}
        results = np.zeros((len(self.expected), SLOT * threads), np.uint8)
        executable = backends.start(replace(program, kernels=(adapted(kernel),), **ports), 1)
        executable.run([np.frombuffer(self.data, np.uint8), results.reshape(-1)])
        return results


def byte_rows(c):
    x, w, sums = c.words(np.int8), c.words(np.int8), c.integers(low=-(2**30), high=2**30)
    c.gives("dot_bytes", (x, w, sums), (sums + (x.astype(i64) * w).reshape(-1, 4).sum(1)).astype(i32))
    both = np.hstack([x.reshape(-1, 4), w.reshape(-1, 4)])
    for places in (0x5140, 0x7362, 0x0176):
        c.gives("pick_bytes", (x, w), both[:, [places >> 4 * n & 15 for n in range(4)]].ravel(), n=places)


def half_rows(c):
    def shows(value, expected):
        c.stores("store", "float32", c.b.op("convert", value, kind=Kind("float32", c.lanes)), expected.astype(f32))

    def held(op, *operands, variant=""):
        return c.has(op, variant) and c.b.op(op, *operands, kind=Kind("float16", c.lanes), variant=variant)

    ends = np.resize(f32([1 + 2**-11, 65520, 1 + 3 * 2**-11, -65519, 3e-6, np.nan]), c.lanes)
    for wide in (c.random.normal(0, 9, c.lanes).astype(f32), ends):
        narrow = wide.astype("float16")
        shows(held("to_half", c.value(wide), variant="float32"), narrow)
        c.gives("round_to_half", (wide,), narrow.astype(f32))
        for suffix in ("", "_aligned") if c.lanes != 3 else ("",):
            shows(held(f"load{suffix}", c.placed(narrow), variant="half"), narrow)
            c.gives(f"load{suffix}", (c.placed(narrow),), narrow.astype(f32), "float16")
            c.stores(f"store{suffix}", "float16", c.value(wide), narrow)
    x, y, z = (c.random.integers(-n, n, c.lanes).astype("float16") for n in (45, 45, 60000))  # only the sum rounds
    for op in ("fma", "mad", "mul_add"):
        shows(held(op, *(held("load", c.placed(v), variant="half") for v in (x, y, z)), variant="float16"), x * y + z)


def own_rows(c):
    for dtype in ("uint8", "int8", "uint16", "int16", "int32", "word", "float32", "float16"):
        stored = c.floats().astype(dtype) if "float" in dtype else c.integers(i32 if dtype == "word" else dtype)
        held = stored.astype(f32 if "float" in dtype else i32)
        c.gives("load_aligned", (c.placed(stored),), held, dtype)
        c.stores("store_aligned", dtype, c.value(held), stored)
        for is_inside in (0, 1):
            fill = c.b.literal(Encoding(stored.dtype.name).word(5), "int32")
            operands = c.placed(stored), c.b.literal(is_inside, "int32") != 0, fill
            c.gives("load_where", operands, held if is_inside else held * 0 + 5, dtype)
    a, b, high = c.integers(), c.integers(), c.integers(low=0, high=2**29)
    c.gives(
        "high_word", (a, b, high), (a.astype(i64) * b + (high.astype(i64) << 32) + 2**30 >> 32).astype(i32), n=2**30
    )
    x, y, z = c.floats(10), c.floats(10), c.floats(10)
    c.gives("mad", (x, y, z), x * y + z)
    c.gives("divide", (a, high + 1), np.trunc(a / (high + 1)).astype(i32))
    byte_rows(c)
    x, w = c.words(np.int8), c.words(np.int8)
    c.gives("dot_bytes", (x, w, a), (a + (x.astype(i64) * w).reshape(-1, 4).sum(1)).astype(i32))  # which may wrap
    if c.lanes == 1:
        long = c.integers(i64), c.integers(i64)
        for op in ("add", "sub", "mul"):
            c.gives(op, long, cpu.PLAIN[op](*long), "int64")
        c.gives("load_aligned", (c.placed(long[0]),), long[0], "int64")
        c.stores("store_aligned", "int64", c.value(long[0]), long[0])
    elif c.has("element"):
        c.gives("splat", (c.b.op("element", c.value(a), kind=Kind("int32"), n=1),), a * 0 + a[1])


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_every_row_does_what_it_means(lanes):
    c = Checks(lanes)
    with np.errstate(all="ignore"):
        for group in (cpu.arithmetic, cpu.choices, cpu.conversions, cpu.loads_and_stores, own_rows):
            group(c)
    typed = {key.partition(":")[0] for key in c.table if key.endswith(":int32")}
    scalar_only = {key for key in c.table if lanes > 1 and key.endswith(("int64", "index"))}
    assert c.table.keys() - c.seen <= ELSEWHERE | typed | scalar_only | {"element"}
    c.compare(c.results())


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("lanes", [1, 3, 4, 16])
def test_both_forms_of_a_mobile_gpus_rows(lanes, is_native):
    c, plain = Checks(lanes, instruction_set(named("opencl:mali-g78"))), Checks(lanes).table
    with np.errstate(all="ignore"):
        half_rows(c)
    byte_rows(c)
    assert {key for key, row in c.table.items() if row != plain.get(key)} - c.seen == {"read_image:half"}
    with extensions.extended(extensions.HALF) if is_native else nullcontext():
        demand = "#ifndef DF_HAS_HALF\n#error\n#endif\n" * is_native
        c.compare(c.results(lambda helper: demand + helper))


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("macro", extensions.DOTS)
def test_each_dot_product_extension_is_used(macro):
    c = Checks(2)
    byte_rows(c)
    with extensions.extended(extensions.DOTS[macro]):
        c.compare(c.results())
    with extensions.extended(extensions.DOTS[macro].replace("a.s3 * b.s3", "1")), pytest.raises(AssertionError):
        c.compare(c.results())


@pytest.mark.needs("opencl")
@pytest.mark.parametrize("ulps", [-2, 2])
def test_a_quotient_that_the_device_gets_slightly_wrong_is_corrected(ulps):
    def sloppy(helper):
        helper = helper.replace("q = a / b", f"q = as_float16(as_int16(a / b) + {ulps})")
        return helper.replace("DF_ROUNDS_QUOTIENTS", "0")

    c = Checks(16)
    for _ in range(20):
        a, b = (c.random.normal(0, 50, 16).astype(f32) for _ in "ab")
        c.gives("divide", (a, b), a / b)
    c.compare(c.results(sloppy))
