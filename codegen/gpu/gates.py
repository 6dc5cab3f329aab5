"""Activations that multiply x by a gate of x, in the fewest instructions."""

from dynfuse.codegen.values import Value, clip

CLOSED = -64.0  # from here down the hardware's tanh is -1, and swish zero


def shortened(value: Value) -> Value:
    """The same, as one of the table's gated forms if it is one."""
    b, product = value.builder, _behind_closed_gate(value)
    is_product = product.op == "mul" and product.dtype == "float32"
    for x, gate in (product.inputs, product.inputs[::-1]) if is_product else ():
        if gate.op == "sigmoid" and gate.inputs[0] is x and b.has("swish", x):
            return b.op("swish", x if product is value else clip(x, CLOSED, None))
        # Saturating turns a NaN into zero, but x brings it back.
        if product is value and b.has("saturated_fma", x) and (line := _clipped_line(gate, x)):
            return b.op("mul", x, b.op("saturated_fma", x, *line))
    return value


def _behind_closed_gate(value: Value) -> Value:
    """x * gate, if the value is that but for a zero where the gate is zero. Otherwise it is the value."""
    if value.op != "select":
        return value
    test, closed, product = value.inputs
    is_test = test.op == "equal" and test.inputs[1].number == 0 and test.inputs[0].op == "sigmoid"
    return product if is_test and closed.number == 0 and any(x is test.inputs[0] for x in product.inputs) else value


def _with_number(value: Value, op: str) -> tuple[Value, Value | None]:
    """Its operands if it is `op` of a value and a number, and otherwise itself and None."""
    is_so = value.op == op and value.inputs[1].number is not None
    return (value.inputs[0], value.inputs[1]) if is_so else (value, None)


def _clipped_line(gate: Value, x: Value) -> tuple[Value, Value] | None:
    """(a, b), if the gate is x * a + b held between 0 and 1."""
    gate, high = _with_number(gate, "minimum")
    gate, low = _with_number(gate, "maximum")
    gate, offset = _with_number(gate, "add")
    gate, slope = _with_number(gate, "mul")
    if gate is not x or high is None or offset is None or slope is None or high.number != 1:
        return None
    _, least = _with_number(x, "maximum")  # which may keep the line from going below zero by more than a rounding
    starts_at_zero = least is not None and slope.number > 0 and least.number * slope.number + offset.number > -1e-7
    is_plain = 0 < abs(slope.number) <= 1 and abs(offset.number) <= 1  # so that only x can make a NaN
    return (slope, offset) if is_plain and (starts_at_zero if low is None else low.number == 0) else None
