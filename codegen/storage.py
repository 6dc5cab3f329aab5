"""Loads and stores: between how numbers are kept in memory and the working types that they have in registers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dynfuse.codegen.builder import Builder
from dynfuse.codegen.isa.table import Atom
from dynfuse.codegen.values import Value, as_bits, as_float, clip, convert, splat, unclipped, where
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import BYTES, QUANTIZED, Array, integer_range, is_float, item_size, working_dtype

CACHE_LINE = 64  # bytes


class Encoding(NamedTuple):
    """Memory holds `value + offset` as `dtype`."""

    dtype: str
    offset: int = 0

    @property
    def size(self) -> int:
        return item_size(self.dtype)

    def encoded(self, values: Array) -> Array:
        if self.dtype == "bfloat16":
            bits = np.asarray(values, np.float32).view(np.uint32).astype(np.uint64)
            return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        with np.errstate(over="ignore"):
            return np.asarray(values + self.offset if self.offset else values).astype(self.dtype)

    def word(self, value: float) -> int:
        """32 bits of this value, repeated if it is narrower."""
        return int(np.tile(self.encoded(np.asarray([value])), 4).view(np.int32)[0])


def operand_encoding(atom: Atom, dtype: str) -> Encoding:
    """How the atom wants a tensor of `dtype` to be kept. Bytes of the other sign are moved by 128."""
    moved = atom.x in BYTES and atom.x != dtype
    return Encoding(atom.x, integer_range(atom.x)[0] - integer_range(dtype)[0] if moved else 0)


class Piece(NamedTuple):
    """The first `count` lanes of a value, and where they go."""

    offset: Index
    value: Value
    count: int  # type: ignore[assignment]


def _access(b: Builder, op: str, dtype: str, offset: Index, lanes: int, count: int) -> str | None:
    """The best row that can move `count` of `lanes` elements."""
    aligned = [f"{op}_aligned"] if offset.is_multiple_of(lanes) and lanes != 3 else []
    options = [f"{op}_part"] if count < lanes else [*aligned, op]
    return next((option for option in options if b.has(option, Kind(dtype, lanes))), None)


def load(pointer: Value, offset: Index, encoding: Encoding, lanes: int, count: int, label: str = "") -> Value:
    b, dtype = pointer.builder, encoding.dtype
    kind = Kind(working_dtype(dtype), lanes)
    if op := _access(b, "load", dtype, offset, lanes, count):
        value = b.op(op, b.address(pointer, offset), kind=kind, variant=dtype, n=count, label=label)
    elif dtype in ("float16", "bfloat16") and _access(b, "load", "uint16", offset, lanes, count):
        bits = load(pointer, offset, Encoding("uint16"), lanes, count)
        return as_float(bits << 16) if dtype == "bfloat16" else _from_half(bits)
    else:
        value = assembled([load(pointer, offset + lane, Encoding(dtype), 1, 1) for lane in range(count)], lanes)
    if dtype in QUANTIZED:
        value.within(*integer_range(dtype))
    return value - encoding.offset if encoding.offset else value


def load_words(pointer: Value, offset: Index, lanes: int, count: int, label: str = "") -> Value:
    """32-bit words just as they are stored. `offset` counts the pointer's elements."""
    b, per_word = pointer.builder, 4 // item_size(pointer.dtype)
    if count < lanes:
        return assembled([load_words(pointer, offset + lane * per_word, 1, 1) for lane in range(count)], lanes)
    aligned = offset.is_multiple_of(lanes * per_word) and lanes != 3 and b.has("load_aligned", Kind("word", lanes))
    address = b.address(pointer, offset)
    return b.op("load_aligned" if aligned else "load", address, kind=Kind("int32", lanes), variant="word", label=label)


def assembled(elements: Sequence[Value], lanes: int) -> Value:
    b, dtype = elements[0].builder, elements[0].dtype
    filled = [*elements, *[b.literal(0, dtype)] * (lanes - len(elements))]
    return b.op("assemble", *filled, kind=Kind(dtype, lanes))


def element(x: Value, lane: int) -> Value:
    if x.lanes == 1 or x.op in ("splat", "assemble"):
        return x if x.lanes == 1 else x.inputs[lane if x.op == "assemble" else 0]
    return x.builder.op("element", x, kind=Kind(x.dtype), n=lane)


def store(pointer: Value, encoding: Encoding, pieces: Sequence[Piece]) -> None:
    pieces = [piece._replace(value=piece.value + encoding.offset) if encoding.offset else piece for piece in pieces]
    if pointer.builder.has("pack", pieces[0].value, encoding.dtype):
        for first in range(0, len(pieces), 4):
            _store_packed(pointer, encoding.dtype, pieces[first : first + 4])
        return
    if encoding.dtype == "bfloat16" and pointer.builder.has("pack_bfloat16", pieces[0].value):
        pieces = _store_pairs(pointer, pieces)
    for piece in pieces:
        _store_piece(pointer, encoding.dtype, piece)


def _store_pairs(pointer: Value, pieces: Sequence[Piece]) -> list[Piece]:
    """Whole vectors are narrowed to bfloat16 two at a time. It returns the rest."""
    b, lanes = pointer.builder, pieces[0].value.lanes
    whole = [piece for piece in pieces if piece.count == lanes]
    for pair in zip(whole[::2], whole[1::2], strict=False):
        packed = b.op("pack_bfloat16", *(piece.value for piece in pair), kind=Kind("int32", lanes))
        if pair[1].offset == pair[0].offset + lanes:
            b.effect("store", b.address(pointer, pair[0].offset), packed, variant="word")
            continue
        for half, piece in enumerate(pair):
            b.effect("store_half", b.address(pointer, piece.offset), packed, n=half)
    return [*whole[len(whole) // 2 * 2 :], *(piece for piece in pieces if piece.count < lanes)]


def _store_piece(pointer: Value, dtype: str, piece: Piece) -> None:
    b, (offset, value, count) = pointer.builder, piece
    if op := _access(b, "store", dtype, offset, value.lanes, count):
        b.effect(op, b.address(pointer, offset), value, variant=dtype, n=count)
    elif dtype in ("float16", "bfloat16") and value.dtype == "float32":
        _store_piece(pointer, "uint16", piece._replace(value=narrow_bits(value, dtype)))
    else:
        for lane in range(count):
            _store_piece(pointer, dtype, Piece(offset + lane, element(value, lane), 1))


def _store_packed(pointer: Value, dtype: str, pieces: Sequence[Piece]) -> None:
    """Up to four vectors are narrowed together, and neighbours in memory leave in one store."""
    b, lanes = pointer.builder, pieces[0].value.lanes
    packed = packed_bytes([piece.value for piece in pieces], dtype)
    if b.has("order_bytes", packed):
        packed = b.op("order_bytes", packed)
    at = 0
    while at < len(pieces):
        start, run = pieces[at].offset, 0
        while at + run < len(pieces) and pieces[at + run][::2] == (start + run * lanes, lanes):
            run += 1
        run = 4 if run == 4 else 2 if run >= 2 and at % 2 == 0 else min(run, 1)
        address = b.address(pointer, start)
        if run == 4:
            b.effect("store", address, packed, variant="word")
        elif run:
            b.effect("store_half" if run == 2 else "store_quarter", address, packed, n=at // run)
        elif b.has("store_bytes", packed):
            b.effect("store_bytes", address, packed, n=at * lanes + pieces[at].count)
        else:
            _store_piece(pointer, dtype, pieces[at])
        at += max(run, 1)


def packed_bytes(values: Sequence[Value], dtype: str) -> Value:
    """Four vectors as bytes. Packing saturates, so it stands in for the values' own clipping."""
    b, (least, most) = values[0].builder, integer_range(dtype)
    if (found := _looked_up(values, dtype)) is not None:
        return found
    offset = _shared_offset(values) if b.has("pack_offset", values[0], dtype) else 0
    values, least, most = [x.inputs[0] for x in values] if offset else values, least - offset, most - offset
    parts = [unclipped(value) for value in values]
    low, high = max(least, min(part[1] for part in parts)), min(most, max(part[2] for part in parts))
    if all(max(low, x.limits[0]) >= floor and min(high, x.limits[1]) <= ceiling for x, floor, ceiling in parts):
        values = [part[0] for part in parts]
    four = [*values, *[values[-1]] * (4 - len(values))]
    offsets = [splat(b.literal(Encoding("int16").word(offset), "int32"), four[0].lanes)] if offset else []
    packed = b.op("pack_offset" if offset else "pack", *four, *offsets, variant=dtype)
    if all(low <= max(least, x.limits[0]) and min(most, x.limits[1]) <= high for x in values):
        return packed
    bounds = (splat(b.literal(Encoding(dtype).word(bound + offset), "int32"), packed.lanes) for bound in (low, high))
    return b.op("clip_bytes", packed, *bounds, variant=dtype)


def _looked_up(values: Sequence[Value], dtype: str) -> Value | None:
    """Where each value comes straight from one table of bytes, the indices are packed, and looked up together."""
    b, least = values[0].builder, integer_range(dtype)[0]
    if _shared_offset(values) != least:
        return None
    entries = [x.inputs[0] for x in values] if least else values
    if any((x.op, x.variant) != ("lookup", "uint8") for x in entries):
        return None
    table = entries[0].inputs[0]
    if not b.has("lookup_bytes", values[0]) or any(x.inputs[0] is not table for x in entries):
        return None
    found = b.op("lookup_bytes", table, packed_bytes([x.inputs[1] for x in entries], "uint8"))
    return found ^ Encoding(dtype).word(least)


def _shared_offset(values: Sequence[Value]) -> int:
    """A small number that was last added to each of them, and can as well be added halfway through packing."""
    numbers = {x.inputs[1].number if x.op == "add" and x.span else None for x in values}
    number = numbers.pop()
    return int(number) if number and not numbers and abs(number) < 2**14 else 0


def interleaved(values: Sequence[Value], encoding: Encoding) -> Value:
    """Words that hold one element of each value, the first lowest."""
    b, bits = values[0].builder, 8 * encoding.size
    if encoding.dtype == "bfloat16" and b.has("interleave_bfloat16", values[0]):
        return b.op("interleave_bfloat16", *values, kind=Kind("int32", values[0].lanes))
    if is_float(encoding.dtype):
        values = [narrow_bits(value, encoding.dtype) for value in values]
    else:
        values = [value + encoding.offset for value in values]
    if b.has("pack", values[0], encoding.dtype):
        return b.op("interleave_bytes", packed_bytes(values, encoding.dtype))
    word = values[-1] << 32 - bits
    for place, value in enumerate(values[:-1]):
        word |= (value if value.limits[0] >= 0 else value & 2**bits - 1) << place * bits
    return word


def straddle(first: Value, second: Value) -> Value:
    """The upper half of each word of `first`, followed by the lower half of `second`'s."""
    b = first.builder
    return b.op("straddle", first, second) if b.has("straddle", first) else _logical_shift(first, 16) | second << 16


def _logical_shift(x: Value, bits: int) -> Value:
    shifted = x.builder.op("shift_right_zeros", x, splat(x.builder.literal(bits, "int32"), x.lanes))
    return shifted.within(0, 2 ** (32 - bits) - 1)


def narrow_bits(x: Value, dtype: str) -> Value:
    """The nearest float16 or bfloat16, as 16 bits."""
    bits = as_bits(x)
    if dtype == "bfloat16":
        return where(x != x, 0x7FC0, _logical_shift(bits + (bits >> 16 & 1) + 0x7FFF, 16))
    size = bits & 2**31 - 1
    normal = clip((size + (size >> 13 & 1) + (0xFFF - (112 << 23))) >> 13, None, 0x7C00)
    subnormal = as_bits(abs(x) + 0.5) - (126 << 23)  # the sum's last place is a half's smallest step
    half = where(x != x, 0x7E00, where(size < 113 << 23, subnormal, normal))
    return (half | bits >> 16 & 0x8000).within(0, 0xFFFF)


def _from_half(bits: Value) -> Value:
    size = bits & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, 224 << 23, 112 << 23)
    subnormal = as_bits(convert(size, "float32") * 2.0**-24)
    return as_float(where(size < 0x400, subnormal, normal) | (bits & 0x8000) << 16)


def rounded_to_half(x: Value) -> Value:
    b = x.builder
    return b.op("round_to_half", x) if b.has("round_to_half", x) else _from_half(narrow_bits(x, "float16"))
