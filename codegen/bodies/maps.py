"""A stage's maps, applied to a tile in registers, and the stores that follow."""

from collections.abc import Mapping

from dynfuse.codegen.approximations import gated_by_division
from dynfuse.codegen.maths import KernelMaths
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.quantizing import can_multiply, quantized
from dynfuse.codegen.tile import Cell, Sink, Tile, Values
from dynfuse.codegen.values import Value
from dynfuse.ir.components.maps import Map
from dynfuse.ir.components.quantized import Quantize
from dynfuse.ir.dag import Tensor
from dynfuse.ir.types import working_dtype
from dynfuse.ir.units import Stage

Sinks = list[tuple[Tensor, Sink]]


def finish_tile(memory: Memory, stage: Stage, tile: Tile, heavy: Values | None, sinks: Sinks) -> None:
    """`heavy` is the result of the stage's heavy component, if it has one."""
    results = [
        [
            mapped(memory, stage, cell, {stage.heavy: heavy[p][v]} if stage.heavy and heavy else {})
            for v, cell in enumerate(cells)
        ]
        for p, cells in enumerate(tile)
    ]
    for tensor, sink in sinks:
        sink.store(tile, [[result[tensor] for result in row] for row in results])


def mapped(memory: Memory, stage: Stage, cell: Cell, known: Mapping[Tensor, Value]) -> dict[Tensor, Value]:
    values, m = dict(known), KernelMaths(memory, cell, stage.shape)
    for tensor in stage.maps:
        assert isinstance(tensor.component, Map)
        operands = [
            m.convert(values[x], working_dtype(x.dtype)) if x in values else memory.operand(x, cell, stage.shape)
            for x in tensor.inputs
        ]
        if isinstance(tensor.component, Quantize) and can_multiply(tensor.component, operands[0]):
            result = quantized(m, tensor.component, operands[0], tensor.type.rank)
        else:
            result = tensor.component.formula(m, tensor.input_types, *operands)
        values[tensor] = gated_by_division(m.convert(result, working_dtype(tensor.dtype)))
    return values
