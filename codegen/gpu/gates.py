"""Activations that multiply x by a gate of x, in the fewest instructions."""

from dynfuse.codegen.values import Value


def shortened(value: Value) -> Value:
    """The same, as one of the table's gated forms if it is one."""
    b, is_product = value.builder, value.op == "mul" and value.dtype == "float32"
    for x, gate in (value.inputs, value.inputs[::-1]) if is_product else ():
        if gate.op == "sigmoid" and gate.inputs[0] is x and b.has("swish", x):
            return b.op("swish", x)
        # Saturating turns a NaN into zero, but x brings it back.
        if (line := _clipped_line(gate)) and b.has("saturated_fma", x) and _keeps_nan_of(x, line[0]):
            return b.op("mul", x, b.op("saturated_fma", *line))
    return value


def _clipped_line(gate: Value) -> tuple[Value, Value, Value] | None:
    """(x, a, b), if it is x * a + b held between 0 and 1."""
    numbers = []
    for op in ("minimum", "maximum", "add", "mul"):
        if gate.op != op or gate.inputs[1].number is None:
            return None
        gate, number = gate.inputs
        numbers.append(number)
    high, low, offset, slope = numbers
    is_plain = 0 < abs(slope.number) <= 1 and abs(offset.number) <= 1  # so that only x can make a NaN
    return (gate, slope, offset) if is_plain and (low.number, high.number) == (0, 1) else None


def _keeps_nan_of(value: Value, x: Value) -> bool:
    return value is x or (value.op == "maximum" and value.inputs[0] is x)
