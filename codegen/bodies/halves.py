"""Operands for sums in half precision. What memory holds as halves reaches the multiply with no conversion."""

from dynfuse.codegen.values import Value


def as_halves(x: Value, from_half_image: bool = False) -> Value:
    """The float32 `x` as float16, by making it again from its loads where it was only moved."""
    b, kind = x.builder, x.kind._replace(dtype="float16")
    is_load = x.op in ("load", "load_aligned") and x.variant == "float16"
    if is_load or (x.op == "read_image" and from_half_image):
        return b.op(x.op, *x.inputs, kind=kind, variant="half", n=x.n, label=x.label)
    if x.op in ("splat", "element", "assemble", "choose") or (x.op == "select" and x.lanes == 1):
        moved = (as_halves(part, from_half_image) if part.dtype == "float32" else part for part in x.inputs)
        return b.op(x.op, *moved, kind=kind, n=x.n, label=x.label)
    return b.op("to_half", x, kind=kind)
