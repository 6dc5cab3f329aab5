"""Every row of NVIDIA's table against its plain meaning in NumPy: emulated, and on the real instruction."""

import numpy as np
import pytest
from ptx_emulation import _emulated
from test_instructions import SLOT, f32, i32, i64
from test_opencl_rows import Checks, byte_rows

from dynfuse.backends.opencl_device import chosen_device
from dynfuse.codegen.isa import instruction_set
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.targets import named
from dynfuse.ir.kernel import INDEX, Kind
from dynfuse.ir.types import integer_range

WARP = 32
BFLOAT16_NAN = 0x7FFF  # the one that the instructions give
# The operands' types: of the 16 rows, and of the 8 columns
MATRIX_ROWS = {
    "mma_f16": ("float16", "float16"),
    "mma_bf16": ("bfloat16", "bfloat16"),
    "mma_s8": ("int8", "int8"),
    "mma_u8": ("int8", "uint8"),
}

pytestmark = pytest.mark.needs("opencl")


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """(instruction set, what makes its kernels run here)."""
    if request.param == "emulated":
        return instruction_set(named("opencl:h100")), _emulated
    if not (isa := instruction_set(chosen_device().machine)).capability:
        pytest.skip("the GPU is not NVIDIA's")
    return isa, lambda kernel: kernel


def encoded(values, dtype):
    stored = Encoding(dtype).encoded(values)
    return np.where(np.isnan(values), BFLOAT16_NAN, stored).astype(np.uint16) if dtype == "bfloat16" else stored


def decoded(stored):
    return stored.astype(f32) if stored.dtype == np.float16 else (stored.astype(np.uint32) << 16).view(f32)


def awkward_floats(c, count):
    """Arrays that between them hold ties of both 16-bit types, a half's limits, infinities and NaN."""
    ends = [1 + 2**-11, -1 - 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65519, 65520, 3e-6, -np.inf, np.inf, np.nan]
    values = c.random.permutation(np.concatenate([ends, c.random.normal(0, 9, 2 * count + -len(ends) % count)]))
    return values.astype(f32).reshape(-1, count)


def gives_words(c, op, operands, expected, variant):
    """As `gives`, for a result with fewer lanes than its operands, or whose elements are narrower than a word."""
    if c.has(op, variant):
        words = c.b.op(op, *map(c.value, operands), kind=Kind("int32", expected.nbytes // 4), variant=variant)
        c.stores("store", "word", words, expected)


def integer_rows(c):
    byte_rows(c)
    x, w, sums = c.words(np.uint8), c.words(np.int8), c.integers()
    c.gives("dot_unsigned_bytes", (x, w, sums), (sums + (x.astype(i64) * w).reshape(-1, 4).sum(1)).astype(i32))
    a, b, high = c.integers(), c.integers(low=-(2**31) + 1), c.integers(low=0, high=2**29)
    product = a.astype(i64) * b
    c.gives("high_product", (a, b), (product + 2**30 >> 31).astype(i32))
    c.gives("high_product_down", (a, b), (product >> 31).astype(i32))
    for half in (0, 2**30):
        c.gives("high_word", (a, b, high), (product + (high.astype(i64) << 32) + half >> 32).astype(i32), n=half)
    if c.has("prefetch") and c.lanes == 1:  # a hint, which only has to compile
        c.b.effect("prefetch", c.placed(a))


def float_rows(c):
    for x, y in zip(awkward_floats(c, c.lanes), awkward_floats(c, c.lanes), strict=True):
        for op in ("maximum", "minimum"):
            c.gives(op, (x, y), getattr(np, op)(x, y))
    x, just_under = c.floats(), np.full(c.lanes, -(2.0**-30), f32)  # which rounding to the nearest would lose
    c.gives("floor_of_fma", (x, x * 0 + 4, just_under), (x * 4 - 1).astype(i32))
    c.gives("truncated_fma", (np.abs(x) + 1, x * 0 + 4, just_under), (np.abs(x) * 4 + 3).astype(i32))
    c.gives("truncated_fma", (-np.abs(x), x * 0 + 4, x * 0 - 0.5), (np.abs(x) * -4).astype(i32))


def pair_rows(c):
    for x, y in zip(awkward_floats(c, 2 * c.lanes), awkward_floats(c, 2 * c.lanes), strict=True):
        for dtype in ("float16", "bfloat16"):
            pairs = encoded(x, dtype), encoded(y, dtype)
            gives_words(c, "lower_pairs", pairs, encoded(np.minimum(*map(decoded, pairs)), dtype), dtype)
        halves = encoded(x, "float16"), encoded(y, "float16")
        gives_words(c, "multiply_pairs", halves, halves[0] * halves[1], "int32")


def sixteen_bit_rows(c):
    for dtype in ("float16", "bfloat16"):
        for x in awkward_floats(c, c.lanes):
            stored, fill = encoded(x, dtype), c.b.literal(Encoding(dtype).word(5), "int32")
            c.gives("load_aligned", (c.placed(stored),), decoded(stored), dtype)
            c.stores("store_aligned", dtype, c.value(x), stored)
            gives_words(c, "narrow", (x,), stored, dtype)
            gives_words(c, "narrow_positive", (x,), encoded(np.maximum(x, 0), dtype), dtype)
        for is_inside in (0, 1):
            operands = c.placed(stored), c.b.literal(is_inside, "int32") != 0, fill
            c.gives("load_where", operands, decoded(stored) if is_inside else np.full_like(x, 5), dtype)


def narrowed_bytes(c):
    for dtype in ("uint8", "int8"):
        for x in (c.integers(), *(c.integers(low=-300, high=300) for _ in range(4))):
            expected = np.clip(x, *integer_range(dtype)).astype(dtype)
            gives_words(c, "narrow", (x,), np.pad(expected, (0, -c.lanes % 4)), dtype)


def own_keys(isa, other, lanes):
    return {key for key, row in isa.table(lanes).items() if row != other.table(lanes).get(key)}


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_every_row_does_what_it_means(card, lanes):
    isa, adapted = card
    c = Checks(lanes, isa)
    with np.errstate(all="ignore"):
        for group in (integer_rows, float_rows, pair_rows, *([sixteen_bit_rows, narrowed_bytes] if lanes > 1 else [])):
            group(c)
    assert own_keys(isa, Checks(lanes).isa, lanes) - c.seen <= MATRIX_ROWS.keys()
    c.compare(c.results(adapted=adapted))


@pytest.mark.parametrize("lanes", [1, 4])
def test_approximate_rows_are_near(card, lanes):
    """The bounds follow from those of the PTX manual: 2 ulps for ex2, 1 for rcp and 2**-11 for tanh."""
    isa, adapted = card
    c = Checks(lanes, isa.approximate)
    for _ in range(4):
        x, y = (c.random.uniform(-8, 8, lanes).astype(f32) for _ in "xy")
        sigmoid = 1 / (1 + np.exp(-x.astype(np.float64)))
        c.gives("exp", (x,), np.exp(x), tolerance=2e-6)
        c.gives("divide", (x, y), x / y, tolerance=4e-7)
        c.gives("sigmoid", (x,), sigmoid.astype(f32), tolerance=2e-6)
        right = np.abs(x)  # on the left, tanh's error is a share of x and not of the result
        c.gives("swish", (right,), right / (1 + np.exp(-right)), tolerance=2**-11)
        c.gives("swish", (-right / 8,), -right / 8 / (1 + np.exp(right / 8)), tolerance=2**-10)
        x, y, z = (c.floats(0.7) for _ in "xyz")
        c.gives("saturated_fma", (x, y, z), np.clip(x * y + z, 0, 1))
    for x, power, sigmoid in ((-200, 0, 0), (200, np.inf, 1), (np.nan,) * 3):
        c.gives("exp", (np.full(lanes, x, f32),), np.full(lanes, power, f32))
        c.gives("sigmoid", (np.full(lanes, x, f32),), np.full(lanes, sigmoid, f32))
    assert own_keys(isa.approximate, isa, lanes) <= c.seen
    c.compare(c.results(adapted=adapted))


def test_a_warp_multiplies_matrices(card):
    """Thread 4g + t has rows g and g + 8 of A and of the sums, and column g of B. Its words are t and t + 4."""
    isa, adapted = card
    c = Checks(4, isa)
    thread = c.b.index(c.b.name("(int)get_local_id(0)", INDEX), 0, WARP - 1)

    def fragment(array, dtype):
        """`array` has a thread's part in each row."""
        lanes = array[0].nbytes // 4
        address = c.b.address(c.placed(np.ascontiguousarray(array), dtype), thread * lanes)
        return c.b.op("load", address, kind=Kind(dtype, lanes), variant=dtype)

    for op, dtypes in MATRIX_ROWS.items():
        if not c.has(op):
            continue
        sums, k = ("float32", 2) if "float" in dtypes[0] else ("int32", 4)
        limits = [(-16, 16) if k == 2 else integer_range(dtype) for dtype in dtypes]
        a, b = (c.random.integers(*ends, (n, 8 * k), endpoint=True) for n, ends in zip((16, 8), limits, strict=True))
        first = c.random.integers(-999, 999, (16, 8))
        a_words = Encoding(dtypes[0]).encoded(a).reshape(2, 8, 2, 4, k).transpose(1, 3, 2, 0, 4).reshape(WARP, -1)
        b_words = Encoding(dtypes[1]).encoded(b).reshape(8, 2, 4, k).transpose(0, 2, 1, 3).reshape(WARP, -1)
        before, after = (
            x.astype(sums).reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(WARP, 4) for x in (first, first + a @ b.T)
        )
        result = c.b.op(op, fragment(a_words, "int32"), fragment(b_words, "int32"), fragment(before, sums))
        output = c.pointer(sums, len(c.expected) * WARP * SLOT, written=True)
        c.b.effect("store", c.b.address(output, thread * 4), result, variant=sums)
        c.expected.append((op, after))
    if "sm_80" not in isa.capability:
        pytest.skip("mma.sync of these shapes needs sm_80")
    assert {atom.op for atom in isa.matrix_atoms.values()} <= {op for op, _ in c.expected}
    for (op, expected), result in zip(c.expected, c.results(adapted=adapted, threads=WARP), strict=True):
        np.testing.assert_array_equal(result[: expected.nbytes].view(expected.dtype), expected.ravel(), op)
