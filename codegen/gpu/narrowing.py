"""From a vector in registers to the words that memory holds, in the fewest instructions."""

from dynfuse.codegen import storage
from dynfuse.codegen.storage import Encoding, Piece, assembled, element
from dynfuse.codegen.values import Value, splat, unclipped
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import BYTES, ceil_div, integer_range

SIGN_BITS = Encoding("uint8").word(128)  # which turn each byte from one signedness into the other


def zero_filled(value: Value, count: int, lanes: int) -> Value:
    if count == lanes:
        return splat(value, lanes)
    return assembled([element(value, n) for n in range(count)], lanes)


def whole_words(piece: Piece, encoding: Encoding) -> Value | None:
    """The piece as words, if it is aligned and there is an instruction that narrows it."""
    offset, value, count = piece
    is_whole = count == value.lanes and offset.is_multiple_of(count)
    return narrowed(value, encoding) if is_whole and value.builder.has("narrow", value, encoding.dtype) else None


def store_narrowed(pointer: Value, encoding: Encoding, piece: Piece) -> bool:
    """False if it has no `whole_words`, and is still to be stored."""
    if (words := whole_words(piece, encoding)) is not None:
        variant = "uint16" if piece.count * encoding.size == 2 else "word"
        pointer.builder.effect("store_aligned", pointer.builder.address(pointer, piece.offset), words, variant=variant)
    return words is not None


def narrowed(value: Value, encoding: Encoding) -> Value:
    if value.builder.has("narrow", value, encoding.dtype):
        return _bytes(value + encoding.offset, encoding.dtype) if encoding.dtype in BYTES else _halves(value, encoding)
    k = 4 // encoding.size
    places = [[element(value, n) for n in range(first, value.lanes, k)] for first in range(k)]
    return storage.interleaved([assembled(own, len(own)) if len(own) > 1 else own[0] for own in places], encoding)


def _bytes(value: Value, dtype: str) -> Value:
    """Narrowing saturates, so it may stand in for the value's own clipping."""
    (inner, low, high), (least, most) = unclipped(value), integer_range(dtype)
    if low <= max(least, inner.limits[0]) and min(most, inner.limits[1]) <= high:
        value = inner
    if dtype == "int8" and value.op == "add" and value.inputs[1].number == least and value.span:
        return _bytes(value.inputs[0], "uint8") ^ SIGN_BITS
    if dtype == "uint8" and value.op == "floor_of_fma":  # alike from zero up, and one instruction with the narrowing
        value = value.builder.op("truncated_fma", *value.inputs, kind=value.kind)
    return value.builder.op("narrow", value, kind=Kind("int32", ceil_div(value.lanes, 4)), variant=dtype)


def _halves(value: Value, encoding: Encoding) -> Value:
    """Clipping commutes with rounding, and afterwards takes one instruction for two values."""
    if (
        value.op == "mul"
        and all((x.op, x.variant) == ("load_aligned", "float16") for x in value.inputs)
        and encoding.dtype == "float16"
    ):
        return _product_of_pairs(value)
    b, high = value.builder, value.inputs[1].number if value.op == "minimum" else None
    value = value if high is None else value.inputs[0]
    is_positive = value.op == "maximum" and value.inputs[1].number == 0
    op, value = ("narrow_positive", value.inputs[0]) if is_positive else ("narrow", value)
    words = b.op(op, value, kind=Kind("int32", value.lanes // 2), variant=encoding.dtype)
    if high is None:
        return words
    bound = splat(b.literal(encoding.word(high), "int32"), words.lanes)
    return b.op("lower_pairs", words, bound, variant=encoding.dtype)


def _product_of_pairs(product: Value) -> Value:
    """Float32 holds the product of two halves exactly, so multiplying them as they lie gives the same bits."""
    b, kind = product.builder, Kind("int32", product.lanes // 2)
    words = (b.op("load_aligned", x.inputs[0], kind=kind, variant="word") for x in product.inputs)
    return b.op("multiply_pairs", *words)
