"""What a translation sees of one operator, and the table of translations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dynfuse.importers.tflite.reader import FileTensor, Operator
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error, require
from dynfuse.ir.graph import Graph
from dynfuse.ir.types import BYTES, Array, Shape, TensorType, is_float, normal_axis

COMPLEX = "complex64"
# Real bounds, by the number of an ActivationFunctionType.
FUSED_ACTIVATIONS = {1: (0, None), 2: (-1, 1), 3: (0, 6)}


@dataclass(frozen=True)
class Node:
    graph: Graph
    operator: Operator
    inputs: Sequence[Tensor | None]
    batch: int  # how many items the model is given, where the file was written for one

    def __getitem__(self, option: str) -> Any:
        return self.operator.options[option]

    @property
    def result(self) -> FileTensor:
        return self.operator.outputs[0]

    @property
    def result_type(self) -> TensorType:
        """The dtype and quantisation that the file gives the result. Its shape is worked out afresh."""
        return TensorType((), self.result.dtype, self.result.quant)

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def is_complex(self) -> bool:
        """Whether the first input is. See `spectra` for how it is held."""
        return any(x and x.dtype == COMPLEX for x in self.operator.inputs[:1])

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> Tensor:
        if (x := self.optional(index)) is None:
            raise Error(f"its input {index} is missing")
        return x

    def all_inputs(self) -> list[Tensor]:
        return [self.input(index) for index in range(max(len(self.inputs), 1))]

    def image(self, index: int = 0) -> tuple[Tensor, Shape]:
        x = self.input(index)
        require(x.type.rank == 4, f"it takes (batch, height, width, channels), not {x.type}")
        return x, x.type.shape

    def constant(self, index: int) -> Array:
        x = self.input(index)
        if x.value is None:
            raise Error(f"{x.name!r} decides a shape or a bound, so it must be a constant")
        return x.value

    def integers(self, index: int, count: int | None = None) -> list[int]:
        values, name = self.constant(index), self.input(index).name
        require(values.dtype.kind == "i", f"{name!r} must hold integers, not {values.dtype}")
        require(count in (None, values.size), f"{name!r} must hold {count} numbers, not {values.size}")
        return list(values.ravel().tolist())

    def pairs(self, index: int, count: int) -> list[tuple[int, int]]:
        numbers = self.integers(index, 2 * count)
        return list(zip(numbers[::2], numbers[1::2], strict=True))

    def axis(self, index: int, rank: int) -> int:
        return normal_axis(self.integers(index, 1)[0], rank)

    def stored(self, x: Tensor) -> Tensor:
        """Without its quantisation, for operators that move or compare stored values."""
        return self.graph.reinterpret(x, None)

    def real(self, x: Tensor) -> Tensor:
        return self.graph.dequantize(x) if x.quant else x

    def as_result(self, x: Tensor) -> Tensor:
        """Real values or integer sums, in the result's quantisation if it has one."""
        if self.result.quant is None:
            return x
        rounding = "float_away" if is_float(x.dtype) else "double"
        return self.graph.quantize(x, self.result.quant, self.result.dtype, rounding=rounding)

    def require_bytes(self, *operands: Tensor) -> None:
        """Refuse all but operands and a result of one 8-bit type, with one scale each."""
        for x in (*(x.type for x in operands), self.result_type):
            require(
                x.dtype in BYTES and x.dtype == self.result.dtype and x.quant and x.quant.channels == 1,
                f"it takes floats, or one 8-bit type with one scale a tensor, not {x.dtype} with {x.quant}",
            )

    def activated(self, x: Tensor) -> Tensor:
        """With the operator's fused activation."""
        if not (number := self["FusedActivationFunction"]):
            return x
        require(number in FUSED_ACTIVATIONS, "its fused activation must be RELU, RELU6 or RELU_N1_TO_1")
        return self.graph.clamp(x, *FUSED_ACTIVATIONS[number])


Translation = Callable[[Node], Tensor | list[Tensor]]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(kinds, translation))
        return translation

    return register
