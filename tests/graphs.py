"""Generated graphs. Each is drawn as the lines of a script, so that a failing one can be read, shrunk and kept.

A line is `tN = ...` or a statement about one tensor, such as `g.output(tN)`. `build` runs the lines.
"""

import contextlib
import math
import re

import numpy as np
from example import Example, floats, integers, peaked, scales
from hypothesis import strategies as st

import dynfuse as df
from dynfuse.ir import composites, formulas, reference
from dynfuse.ir.components.stencils import COORDINATES, NEAREST_RULES
from dynfuse.ir.settings import METHODS, PIXEL_COUNTS, VECTOR_SIZES
from dynfuse.ir.types import BYTES, DTYPES, FLOATS, integer_range, is_float

NAMES = {"df": df, "composites": composites, **{f.__name__: f for f in (floats, integers, peaked, scales)}}
CHANNELS = (1, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 40, 48, 63, 64, 65, 80, 96, 100)
SIZES = (1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 10, 11, 13, 14, 16, 17, 19, 23, 28, 33)
LARGEST_TENSOR = 150_000
FORMULAS = (
    "lambda m, a, b: a * b + a",
    "lambda m, a, b: m.maximum(a, b) - m.abs(b)",
    "lambda m, a, b: m.minimum(a * 3, b + 1)",
)


def scripts(uniform=False):
    """Hypothesis makes and shrinks every choice; or with `uniform` only the seed, which spreads a few cases wider."""
    return st.randoms(use_true_random=uniform).map(draw_script)


def build(lines, precision=None):
    return run_lines(lines, precision)["g"]


def run_lines(lines, precision=None):
    names = NAMES | {"g": Example(precision)}
    exec("\n".join(lines), names)
    return names


def draw_script(random):
    return Writer(random).script()


def call(function, *arguments, **keywords):
    written = [*map(str, arguments), *(f"{key}={value}" for key, value in keywords.items() if value is not None)]
    return f"{function}({', '.join(written)})"


def text(value):
    return None if value is None else repr(value)


class Unsuitable(Exception):
    """This step does not go with this tensor."""


def suppose(condition):
    if not condition:
        raise Unsuitable


class Variable:
    """A tensor with its name in the script, and its value."""

    def __init__(self, name, tensor, value):
        self.name, self.tensor, self.value = name, tensor, value
        self.shape, self.dtype, self.quant, self.rank = tensor.type.shape, tensor.dtype, tensor.quant, value.ndim

    def __str__(self):
        return self.name

    @property
    def reach(self):
        """The size of its larger real values."""
        real = self.value.astype(np.float64)
        if self.quant:
            real = (real - self.quant.zero_points.mean()) * self.quant.scales.mean()
        sizes = np.abs(real[np.isfinite(real)])
        return float(np.clip(np.quantile(sizes, 0.98), 1e-3, 1e12)) if sizes.size else 1.0


class Writer:
    """Runs each line as it writes it, so that scales can suit the values and results are seldom all saturated."""

    def __init__(self, random):
        self.random, self.names = random, run_lines([])
        self.graph, self.lines, self.values, self.variables, self.filters = self.names["g"], [], {}, [], []

    def script(self):
        image = self.chance(0.7)
        x = self.image() if image else self.any_tensor()
        menu = [step for step, weights in STEPS.items() for _ in range(weights[not image])]
        results = []
        for _ in range(self.pick(1, 1, 2, 2, 3, 3, 4, 6)):
            source = self.pick(*self.variables) if self.chance(0.15) else x
            for _ in range(20):
                if y := self.attempt(self.pick(*menu), source):
                    results.append(x := y)
                    break
        read = {source for variable in self.variables for source in variable.tensor.inputs}
        for y in self.variables:
            if y is x or (y in results and y.tensor not in read) or self.chance(0.08):
                self.lines.append(f'g.output({y}, "{y}")')
            if y.tensor.component and self.chance(0.02):
                self.lines.append(f"g.cut({y})")
        if self.chance(0.02):
            self.lines.append(f'g.output({x}, "again")')
        if re.search(r"concat|transpose|depth_to|space_to", "".join(self.lines)):  # they may leave no whole image
            return [line.replace("output_to_cl_image=True", "output_to_cl_image=False") for line in self.lines]
        return self.lines

    def attempt(self, step, x):
        lists = (self.lines, self.variables, self.filters)
        lengths = [len(items) for items in lists]
        with contextlib.suppress(Unsuitable, df.Error):
            return step(self, x)
        for items, length in zip(lists, lengths, strict=True):
            del items[length:]
        return None

    # Choices

    def pick(self, *options):
        return options[self.random.randint(0, len(options) - 1)]

    def chance(self, probability):
        return self.random.randint(0, 99) >= 100 * (1 - probability)

    def sometimes(self, probability, *options):
        return self.pick(*options) if self.chance(probability) else None

    def axis(self, x):
        suppose(x.rank)
        return -1 if self.chance(0.4) else self.random.randint(-x.rank, x.rank - 1)

    def axes(self, x):
        if x.rank == 4 and self.chance(0.3):
            return (1, 2)
        return self.axis(x) if self.chance(0.6) else tuple(axis for axis in range(x.rank) if self.chance(0.5))

    def pair(self, *options):
        first = self.pick(*options)
        return first, self.pick(*options) if self.chance(0.25) else first

    def window(self):
        margins = tuple(self.pick(0, 0, 1, 1, 2, 3) for _ in range(4))
        return {
            "stride": self.pair(1, 1, 1, 2, 2, 3),
            "dilation": self.pair(1, 2, 2, 3) if self.chance(0.2) else None,
            "padding": text(self.pick("same", "same", "valid", margins)),
            "ceil_mode": self.sometimes(0.1, True),
        }

    def settings(self, kind, x, *depths):
        """`depths` are the last axes of the weights and of the result."""
        allowed = {
            "m0": PIXEL_COUNTS,
            "n0": VECTOR_SIZES,
            "k0": VECTOR_SIZES,
            "fast_relaxed_math": (False, False, True),
        }
        if not is_float(x.dtype) or x.rank != 4 or any(depth % 4 or not depth for depth in (x.shape[-1], *depths)):
            allowed |= {name: (False,) for name in kind.__dataclass_fields__ if name.endswith("image")}
        fields = {name: self.sometimes(0.5, *allowed.get(name, (False, True))) for name in kind.__dataclass_fields__}
        if fields.get("export_output_to_cl_image") and (fields["n0"] or 4) % 4:
            fields["n0"] = 4
        return call(f"df.{kind.__name__}", **fields) if self.chance(0.15) else None

    def gemm_info(self, x, *methods, **fields):
        return call(
            "df.GemmInfo",
            method=text(self.pick(None, *methods)),
            activation_info=text(self.sometimes(0.3 * is_float(x.dtype), "relu", ("leaky_relu", 0.25))),
            fast_mode=self.sometimes(0.2 * is_float(x.dtype), True),
            reshape_b_only_on_first_run=self.sometimes(0.2, False),
            **fields,
        )

    def zero_point(self, dtype):
        low, high = integer_range(dtype if dtype in BYTES else "int8")
        return self.pick((low + high + 1) // 2, self.random.randint(low + 64, high - 64), low, self.pick(low + 3, high))

    def quant(self, reach, dtype, channels=1):
        step = reach / (20_000 if dtype == "int16" else self.pick(128, 128, 64, 200, 400))
        scale = 2.0 ** round(math.log2(step)) if self.chance(0.2) else float(f"{step:.3g}")  # powers of two make ties
        spread = call("scales", self.seed(), channels, scale) if channels > 1 else scale
        return call("df.Quant", spread, self.zero_point(dtype))

    def seed(self):
        return self.random.randint(0, 999)

    def data(self, shape, dtype, scale=1.0):
        if is_float(dtype):
            return call("floats", self.seed(), shape, text(dtype), scale=None if scale == 1 else f"{scale:.2g}")
        small = (max(-9, integer_range(dtype)[0]), 9) if self.chance(0.1 if dtype in BYTES else 0.6) else ()
        return call("integers", self.seed(), shape, text(dtype), *small)

    # Lines

    def let(self, expression, operand=False):
        name = f"t{len(self.lines)}"
        tensor = eval(expression, self.names)
        suppose(tensor.type.size <= LARGEST_TENSOR)
        for x in self.graph.tensors.values():
            if x.component and x not in self.values and x.type.size <= 4 * LARGEST_TENSOR:
                self.values[x] = reference.evaluate(x.component, x.input_types, [self.value(y) for y in x.inputs])
        self.names[name] = tensor
        self.lines.append(f"{name} = {expression}")
        variable = Variable(name, tensor, self.value(tensor))
        if not operand:
            self.variables.append(variable)
        return variable

    def value(self, tensor):
        return self.values[tensor] if tensor.component else self.graph.arrays.get(tensor.name, tensor.value)

    def apply(self, method, *arguments, **keywords):
        return self.let(call(f"g.{method}", *arguments, **keywords))

    def operand(self, data, quant=None, at_run_time=0.1):
        return self.let(call("g.given" if self.chance(at_run_time) else "g.constant", data, quant=quant), operand=True)

    def start(self, shape, dtype, quantised):
        special = is_float(dtype) and self.chance(0.1)
        data = call("floats", self.seed(), shape, text(dtype), special=True) if special else self.data(shape, dtype)
        return self.apply("given", data, quant=self.quant(3, dtype) if quantised else None)

    def image(self):
        dtype = self.pick("float32", "float32", "float32", "float32", "float16", "uint8", "uint8", "int8", "int8")
        height, width, channels = self.pick(*SIZES), self.pick(*SIZES), self.pick(*CHANNELS)
        if self.chance(0.06):
            height, width, channels = self.pick(40, 57, 3), self.pick(56, 75, 112), min(channels, 16)
        batch = 0 if self.chance(0.01) else self.pick(1, 1, 1, 1, 2, 3)
        if self.chance(0.08):
            x = self.start((min(batch, 1), channels, height, width), dtype, dtype in BYTES)
            return self.apply("transpose", x, (0, 2, 3, 1))
        return self.start((batch if height * width < 400 else 1, height, width, channels), dtype, dtype in BYTES)

    def any_tensor(self):
        dtype, rank = self.pick(*DTYPES, "float32", "float32"), self.pick(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6)
        shape = [self.pick(*SIZES[: 20 if rank < 4 else 8 - rank]) for _ in range(rank)]
        if shape:
            shape[-1] = self.pick(*CHANNELS, *([257, 1001] if rank < 3 else []))
        if shape and self.chance(0.05):
            shape[self.random.randint(0, rank - 1)] = 0
        return self.start(tuple(shape), dtype, dtype in (*BYTES, "int16") and self.chance(0.6))

    # Contractions and stencils

    def weights(self, x, shape, channels):
        """Perhaps ones that are already in use."""
        known = [w for dtype, w in self.filters if dtype == x.dtype and w.shape == shape and w.quant is None]
        if known and self.chance(0.5):
            return self.pick(*known)
        if x.dtype in BYTES:
            dtype, count = self.pick("int8", "int8", "uint8"), self.pick(1, channels)
            scale = call("scales", self.seed(), count, 0.004) if count > 1 else 0.004
            zero = 0 if dtype == "int8" and self.chance(0.85) else self.zero_point(dtype)
            if count > 1 and self.chance(0.1):
                zero = call("integers", self.seed(), count, text(dtype))
            data = self.data(shape, dtype)
            if isinstance(zero, int) and self.chance(0.5):
                data = call("peaked", self.seed(), shape, text(dtype), zero)
            w = self.operand(data, call("df.Quant", scale, zero) if x.quant else None)
        else:
            dtype = self.pick(*FLOATS) if is_float(x.dtype) and self.chance(0.1) else x.dtype
            w = self.operand(self.data(shape, dtype, max(math.prod(shape) / channels, 1) ** -0.5))
        self.filters.append((x.dtype, w))
        return w

    def bias(self, x, channels):
        if is_float(x.dtype):
            return self.operand(self.data((channels,), x.dtype, 0.5))
        limits = () if self.chance(0.05) else (-3000, 3000)
        return self.operand(call("integers", self.seed(), (channels,), "'int32'", *limits))

    def weighted(self, method, x, shape, channels, **keywords):
        w = self.weights(x, shape, channels)
        bias = self.bias(x, channels) if self.chance(0.6) and (is_float(x.dtype) or x.dtype in BYTES) else None
        y = self.apply(method, x, w, bias=bias, **keywords)
        if method == "gemm" and not keywords and (settings := self.settings(df.DirectConv2dSettings, x, channels)):
            self.lines.append(f"g.steer({y}, {settings})")
        twice = y.shape == x.shape and self.chance(0.1)
        y = self.finish(y, x.dtype)
        return self.finish(self.apply(method, y, w, **keywords), x.dtype) if twice and y.dtype == x.dtype else y

    def finish(self, y, dtype):
        """What usually follows a heavy component."""
        if y.dtype == "int32" and dtype in BYTES and self.chance(0.95):
            y = self.requantize(y, dtype if self.chance(0.85) else self.pick("uint8", "int8", "int16"))
        if is_float(y.dtype) and self.chance(0.1):
            y = self.batch_norm(y)
        if y.dtype != "int32" and self.chance(0.4):
            y = self.apply("activation", y, text(self.pick("relu", "relu6")))
        return (self.chance(0.15) and self.attempt(Writer.activation, y)) or y

    def conv(self, x, channels=None, size=None, **window):
        suppose(x.rank == 4 and 0 < x.shape[3] <= 300)
        depth, channels, groups = x.shape[3], channels or self.pick(*CHANNELS, x.shape[3]), 1
        if not size and self.chance(0.2):
            groups = self.pick(*(n for n in range(1, depth + 1) if depth % n == 0))
            channels = groups * self.pick(*CHANNELS[: max(2, len(CHANNELS) // groups)])
        if not size:
            size, window = self.pair(1, 1, 2, 3, 3, 3, 5 if depth < 20 else 3, 7 if depth < 5 else 1), self.window()
        settings = self.settings(df.DirectConv2dSettings, x, depth // groups, channels // groups)
        if self.chance(0.12):
            settings = self.gemm_info(x, *METHODS, padding_value=self.sometimes(0.15, 0.5))
        return self.weighted(
            "conv2d",
            x,
            (channels, *size, depth // groups),
            channels,
            groups=groups if groups > 1 else None,
            settings=settings,
            **window,
        )

    def pointwise(self, x, channels=None):
        return self.conv(x, channels, (1, 1))

    def depthwise(self, x, **window):
        suppose(x.rank == 4 and x.shape[3])
        channels = x.shape[3] * (self.pick(2, 3, 4, 8) if x.shape[3] < 34 and self.chance(0.15) else 1)
        shape = (*self.pair(3, 3, 3, 3, 5, 1, 2, 7 if self.chance(0.3) else 4), channels)
        settings = self.settings(df.DepthwiseConv2dSettings, x, channels)
        return self.weighted("depthwise_conv2d", x, shape, channels, settings=settings, **(window or self.window()))

    def block(self, x):
        """An inverted residual, perhaps with squeeze and excite."""
        suppose(x.rank == 4)
        y = self.pointwise(x) if self.chance(0.8) else x
        y = self.depthwise(y, stride=self.pick(1, 1, 2), padding="'same'")
        y = self.excite(y) if self.chance(0.1) else y
        y = self.pointwise(y, x.shape[3] if self.chance(0.7) else None)
        return self.combine("add", *self.pick((x, y), (y, x))) if (y.shape, y.dtype) == (x.shape, x.dtype) else y

    def excite(self, x):
        suppose(x.rank == 4)
        gate = self.pointwise(self.apply("mean", x, (1, 2), keepdims=True), x.shape[3])
        quant = self.quant(1, gate.dtype) if gate.quant else None
        gate = self.apply("activation", gate, text(self.pick("logistic", "hard_sigmoid")), quant=quant)
        return self.combine("mul", x, gate)

    def branches(self, x):
        steps = (Writer.pointwise, Writer.activation, lambda self, x: self.depthwise(x, padding="'same'"))
        parts = [self.pick(*steps)(self, x) for _ in range(2)]
        if parts[0].shape == parts[1].shape and self.chance(0.5):
            return self.combine("add", *parts)
        return self.joined([*parts, x] if self.chance(0.3) else parts, -1)

    def gemm(self, x):
        suppose(x.rank >= 2 and x.shape[-1] <= 1001)
        if self.chance(0.15):
            order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
            return self.finish(self.apply("gemm", x, self.apply("transpose", x, order)), x.dtype)
        batch = tuple(self.pick(n, n, 1) for n in x.shape[:-2]) if self.chance(0.25) else ()
        channels = self.pick(*CHANNELS)
        if self.chance(0.25) and not batch:
            flipped, as_image = self.sometimes(0.5, True), self.sometimes(0.5 * (x.rank == 4), True)
            as_result = self.pick(as_image, None)
            info = self.gemm_info(
                x, transpose_b=flipped, reinterpret_input_as_3d=as_image, depth_output_gemm3d=as_result
            )
            return self.weighted("gemm", x, (x.shape[-1], channels)[:: -1 if flipped else 1], channels, info=info)
        return self.weighted("gemm", x, (*batch, x.shape[-1], channels), channels)

    def pool(self, x):
        suppose(x.rank == 4)
        function = text(self.pick("max", "max", "average", "average", "sum"))
        if self.chance(0.15):
            y = self.apply("pool2d", x, function, x.shape[1:3])
        else:
            window = self.window() if self.chance(0.7) else {}
            size = self.pair(2, 2, 3, 3, 1, 5)
            y = self.apply("pool2d", x, function, size, count_padding=self.sometimes(0.3, True), **window)
        return self.finish(y, x.dtype) if y.dtype == "int32" else y

    def resize(self, x):
        suppose(x.rank == 4)
        size = (2 * x.shape[1], 2 * x.shape[2]) if self.chance(0.3) else (self.pick(*SIZES), self.pick(*SIZES))
        mode = self.pick("bilinear", "bilinear", "nearest")
        nearest = text(self.pick(*NEAREST_RULES)) if mode == "nearest" else None
        y = self.apply("resize", x, size, text(mode), coordinates=text(self.pick(*COORDINATES)), nearest=nearest)
        return self.apply("argmax", y) if self.chance(0.2) else y

    def conv_transpose(self, x):
        suppose(x.rank == 4 and is_float(x.dtype) and 0 < x.shape[3] < 34)
        channels = self.pick(*CHANNELS[:16])
        w = self.weights(x, (channels, *self.pair(2, 3, 4), x.shape[3]), channels)
        return self.let(
            call("composites.conv_transpose2d", "g", x, w, stride=self.pair(2, 2, 1, 3), crop=self.pair(0, 1))
        )

    # Maps

    def activation(self, x):
        function = self.pick(*(formulas.ACTIVATIONS if is_float(x.dtype) or x.quant else formulas.INTEGER_ACTIVATIONS))
        choices = {"a": (0.25, 1.5, 4.0), "b": (-1.0, 0.25)}
        parameters = {
            key: self.pick(*choices[key])
            for key, default in formulas.ACTIVATIONS[function].parameters.items()
            if default is None or self.chance(0.5)
        }
        if function in ("log", "sqrt", "rsqrt") and is_float(x.dtype) and self.chance(0.8):
            x = self.apply("clamp", x, 0.125)
        quant = self.quant(min(x.reach, 4), x.dtype) if x.quant else None
        return self.apply("activation", x, text(function), quant=quant, **parameters)

    def clamp(self, x):
        low, high = (self.sometimes(0.8, float(f"{side * x.reach:.2g}")) for side in (self.pick(-0.5, 0, 0.1), 0.6))
        return self.apply("clamp", x, low, high)

    def partner(self, x):
        """A tensor that broadcasts with `x`: an earlier one, a constant or an input."""
        earlier = [y for y in self.variables if (y.shape, y.dtype, not y.quant) == (x.shape, x.dtype, not x.quant)]
        if self.chance(0.5 if len(earlier) > 1 else 0.1):
            return self.pick(*earlier)
        some = tuple(self.pick(n, 1) if n != 1 else self.pick(1, 1, 3) for n in x.shape)
        shape = self.pick(x.shape[-1:], (), x.shape, some, some[1:])
        return self.operand(self.data(shape, x.dtype), self.quant(3, x.dtype) if x.quant else None, at_run_time=0.4)

    def combine(self, operator, a, b):
        reach = a.reach * b.reach if operator == "mul" else a.reach + b.reach
        return self.apply("arithmetic", text(operator), a, b, quant=self.quant(reach, a.dtype) if a.quant else None)

    def arithmetic(self, x):
        operators = [name for name in formulas.FLOAT_ARITHMETIC if not (x.quant and name == "pow")]
        operator, y = self.pick("add", "add", "mul", "sub", *operators), self.partner(x)
        if operator == "pow" and is_float(x.dtype):
            if self.chance(0.4):
                return self.apply("arithmetic", "'pow'", x, self.pick(2, 3, 0.5, -1))
            return self.combine(operator, self.apply("activation", x, "'abs'"), y)
        return self.combine(operator, *self.pick((x, y), (x, y), (y, x)))

    def custom(self, x):
        return self.apply("map", self.pick(*FORMULAS), x, self.partner(x))

    def cast(self, x):
        if is_float(x.dtype) and self.chance(0.5):
            x = self.apply("mul", x, self.pick(10, 100, 30_000))
        return self.apply("cast", x, text(self.pick(*DTYPES)), saturate=self.sometimes(0.4, True))

    def batch_norm(self, x):
        suppose(x.rank and is_float(x.dtype))
        positive = [call("scales", self.seed(), x.shape[-1], 1) for _ in range(2)]
        bias, mean = (self.data(x.shape[-1:], "float32") for _ in range(2))
        return self.apply("batch_norm", x, positive[0], bias, mean, positive[1])

    def requantize(self, x, dtype=None):
        suppose(x.dtype in ("int32", "int16", *BYTES))
        dtype, channels = dtype or self.pick("uint8", "int8", "int16"), x.shape[-1] if x.rank else 0
        bias = self.bias(x, channels) if channels and x.dtype == "int32" and self.chance(0.3) else None
        rounding = self.pick("double", "double", "double", "single", "float", "float", "float_away")
        if x.quant and self.chance(0.85):
            return self.apply(
                "quantize", x, self.quant(x.reach, dtype), text(dtype), bias=bias, rounding=text(rounding)
            )
        rounding, (low, high) = self.pick(rounding, "integer"), integer_range(dtype)
        steps = x.reach / (x.quant.scales.mean() if x.quant else 1)
        shift = round(math.log2(steps / (high - low))) + self.pick(0, 0, 0, 1, -1, -8, 30)
        multiplier = self.pick(2**30, 2**31 - 1, self.random.randint(2**30, 2**31 - 1), -(2**30) - 12345)
        if rounding == "integer":
            multiplier, shift = self.pick(3, 77, -5), max(shift + 4, 0)
        elif channels and self.chance(0.4):
            multiplier = call("integers", self.seed(), channels, "'int32'", 2**30)
            shift = call("integers", self.seed(), channels, "'int32'", shift - 1, shift + 2)
        bounds = {"min": low + 9, "max": high - 30} if self.chance(0.3) else {}
        offset = self.zero_point(dtype)
        stage = call("df.OutputStage", multiplier, shift, offset, dtype=text(dtype), rounding=text(rounding), **bounds)
        return self.apply("output_stage", x, stage, bias=bias, quant=call("df.Quant", 0.03, offset))

    def quantize(self, x):
        suppose(is_float(x.dtype))
        dtype, channels = self.pick(*BYTES, *BYTES, "int16"), x.shape[-1] if x.rank and self.chance(0.1) else 1
        rounding = text(self.sometimes(0.3, "float_away"))
        return self.apply("quantize", x, self.quant(x.reach, dtype, channels), text(dtype), rounding=rounding)

    def dequantize(self, x):
        return self.apply("dequantize", x, dtype=text(self.sometimes(0.15, "float16")))

    # Row reductions

    def reduce(self, x):
        function = text(self.pick("sum", "mean", "max", "min"))
        return self.apply("reduce", x, function, self.axes(x), keepdims=self.sometimes(0.5, True))

    def mean(self, x):
        quant = self.quant(x.reach / 2, x.dtype) if x.quant and self.chance(0.5) else None
        return self.apply("mean", x, self.axes(x), keepdims=self.sometimes(0.5, True), quant=quant)

    def argmax(self, x):
        flags = {"keepdims": self.sometimes(0.3, True), "last": self.sometimes(0.3, True)}
        return self.apply("argmax", x, self.axis(x), dtype=text(self.sometimes(0.5, "int32")), **flags)

    def softmax(self, x):
        quant = self.quant(0.5, x.dtype) if x.quant and self.chance(0.2) else None
        return self.apply("softmax", x, self.axes(x), beta=self.sometimes(0.3, 0.5, 3.0, 40.0), quant=quant)

    def layer_norm(self, x):
        return self.apply("layer_norm", x, self.axes(x), epsilon=self.sometimes(0.3, 0.01))

    # Views

    def reshape(self, x):
        left, shape = x.value.size, []
        if x.rank and left and self.chance(0.4):
            left, shape = left // x.shape[-1], [x.shape[-1]]
        for _ in range(self.pick(0, 1, 2, 3, 3) - len(shape)):
            shape.insert(0, self.pick(*(n for n in range(1, 101) if left % n == 0)))
            left //= shape[0]
        return self.apply("reshape", x, () if x.value.size == 1 and self.chance(0.5) else (left, *shape))

    def transpose(self, x):
        suppose(x.rank > 1)
        left = list(range(x.rank))
        return self.apply("transpose", x, tuple(left.pop(self.random.randint(0, len(left) - 1)) for _ in x.shape))

    def shuffle(self, x):
        suppose(x.rank == 4)
        if self.chance(0.5):
            return self.let(call(f"composites.{self.pick('depth_to_space', 'space_to_depth')}", "g", x, 2))
        split = self.apply("reshape", x, (*x.shape[:3], self.pick(2, 2, 3, 4), -1))
        return self.apply("reshape", self.apply("transpose", split, (0, 1, 2, 4, 3)), x.shape)

    def slice(self, x):
        def part(size):
            start, stop = self.random.randint(0, size // 2), self.random.randint(size // 2 + 1, size + 1)
            usual = (f"{start}:{stop}", f"{start}:", f":{stop}", f"{start}::2", "::-1", f"{stop}::-3")
            return "0:0" if self.chance(0.02) else self.pick(*usual)

        suppose(x.rank)
        return self.let(f"{x}[{', '.join(part(size) if self.chance(0.5) else ':' for size in x.shape)}]")

    def broadcast(self, x):
        shape = tuple(self.pick(1, 2, 5, 17) if size == 1 else size for size in x.shape)
        return self.apply("broadcast", x, (2, *shape) if self.chance(0.3) else shape)

    def pad(self, x):
        image = x.rank == 4 and self.chance(0.6)
        padded = [axis in (1, 2) if image else self.chance(0.5) for axis in range(x.rank)]
        widths = [(self.pick(0, 1, 2), self.pick(0, 1, 3)) if wanted else (0, 0) for wanted in padded]
        if self.chance(0.15):
            return self.let(call("composites.pad_from_inside", "g", x, widths, text(self.pick("reflect", "edge"))))
        y = self.apply("pad", x, widths, value=self.sometimes(0.3, 1, 2))
        return self.pick(Writer.conv, Writer.depthwise, Writer.pool)(self, y) if image and self.chance(0.6) else y

    def gather(self, x):
        axis, shape = self.axis(x), self.pick((), (1,), (5,), (19,), (2, 3))
        suppose(length := x.shape[axis])
        indices = call("integers", self.seed(), shape, text(self.pick("int32", "int64")), -length, length - 1)
        return self.apply("gather", x, self.operand(indices, at_run_time=0.5), axis)

    def joined(self, parts, axis):
        quant = self.quant(parts[0].reach, parts[0].dtype) if len({y.quant for y in parts}) > 1 else None
        return self.apply("concat", f"[{', '.join(map(str, parts))}]", axis, quant=quant)

    def concat(self, x):
        axis = self.axis(x) % x.rank

        def others(y):
            return y.dtype, not y.quant, y.rank, y.shape[:axis], y.shape[axis + 1 :]

        def part():
            if self.chance(0.6):
                return self.pick(*(y for y in self.variables if others(y) == others(x)))
            shape = (*x.shape[:axis], self.pick(1, 2, 3, 8, 17, 0), *x.shape[axis + 1 :])
            quant = self.pick(f"{x}.quant", self.quant(3, x.dtype)) if x.quant else None
            return self.operand(self.data(shape, x.dtype), quant, at_run_time=0.6)

        parts = [part() for _ in range(self.pick(1, 1, 2, 3, 0))]
        parts.insert(self.random.randint(0, len(parts)), x)
        return self.joined(parts, axis)

    def reinterpret(self, x):
        suppose(x.dtype in BYTES)
        return self.apply("reinterpret", x, None if x.quant and self.chance(0.5) else self.quant(3, x.dtype))


# How often each step is tried: in a graph that starts from an image, and in one that starts from any tensor.
STEPS = {
    Writer.conv: (12, 1),
    Writer.pointwise: (10, 1),
    Writer.depthwise: (14, 1),
    Writer.block: (8, 0),
    Writer.excite: (1, 0),
    Writer.branches: (3, 0),
    Writer.gemm: (2, 8),
    Writer.pool: (9, 1),
    Writer.resize: (4, 1),
    Writer.conv_transpose: (1, 0),
    Writer.activation: (4, 8),
    Writer.clamp: (1, 2),
    Writer.arithmetic: (6, 10),
    Writer.custom: (1, 1),
    Writer.cast: (1, 4),
    Writer.batch_norm: (1, 1),
    Writer.requantize: (1, 4),
    Writer.quantize: (3, 4),
    Writer.dequantize: (3, 4),
    Writer.reduce: (2, 5),
    Writer.mean: (2, 2),
    Writer.argmax: (1, 3),
    Writer.softmax: (2, 4),
    Writer.layer_norm: (2, 4),
    Writer.reshape: (2, 4),
    Writer.transpose: (2, 4),
    Writer.shuffle: (2, 1),
    Writer.slice: (3, 4),
    Writer.broadcast: (1, 1),
    Writer.pad: (3, 2),
    Writer.gather: (1, 3),
    Writer.concat: (3, 4),
    Writer.reinterpret: (1, 1),
}
