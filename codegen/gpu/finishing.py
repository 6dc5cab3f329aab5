"""What a stage's maps cost for each result, found by building them once."""

from typing import NamedTuple

from dynfuse.codegen.bodies.maps import mapped
from dynfuse.codegen.gpu.gates import shortened
from dynfuse.codegen.layout import Layout
from dynfuse.codegen.memory import Memory
from dynfuse.codegen.storage import Encoding
from dynfuse.codegen.tile import Cell
from dynfuse.codegen.values import Value, unclipped
from dynfuse.ir.index import Index
from dynfuse.ir.kernel import Kind
from dynfuse.ir.types import BYTES, working_dtype
from dynfuse.ir.units import Stage

# Issue slots, where an operation does not take one.
_SLOTS = {"exp": 2, "divide": 2, "sigmoid": 4, "swish": 3, "sqrt": 8, "pow": 40, "lookup": 3}
_SLOTS |= {"high_product": 8, "high_product_down": 6, "high_word": 6, "convert": 2, "floor_of_fma": 2}
_SLOTS |= {"maximum": 2, "minimum": 2, "shift_right": 2, "offset": 0, "splat": 0}
_SPECIAL = {"exp": 1, "divide": 1, "sqrt": 1, "sigmoid": 2, "swish": 1}


class Finishing(NamedTuple):
    instructions: float
    constants: int  # that are loaded for each channel
    special_functions: int  # which run on a narrow unit of their own


def finishing(stage: Stage, layout: Layout, operand: Encoding) -> Finishing:
    trial, cell = Memory(layout, ()), Cell(tuple(Index() for _ in stage.shape), 1, 1)
    given = {stage.heavy: trial.b.name("result", Kind(working_dtype(stage.heavy.dtype)))} if stage.heavy else {}
    result = shortened(mapped(trial, stage, cell, given)[stage.tensors[-1]])
    is_narrowed = trial.b.has("narrow", Kind("float32", 2), layout.encoding(stage.tensors[-1]).dtype)
    inner = _before_narrowing(result, stage.tensors[-1].dtype) if is_narrowed else result
    operations = [x.op for x in _needed(inner) if x.operands and x.op != "pointer"]
    loads = sum(op.startswith("load") for op in operations)
    constants = max(0, loads - sum(x not in stage.tensors for tensor in stage.maps for x in tensor.inputs))
    if operand.dtype == "float16" and not stage.heavy and len(operations) == loads + 1 and inner.op == "mul":
        return Finishing(0.5, 0, 0)  # two at a time, as they lie
    slots = sum(_SLOTS.get(op, 1) for op in operations) - constants + (inner is not result)
    return Finishing(slots, constants, sum(_SPECIAL.get(op, 0) for op in operations))


def _before_narrowing(result: Value, dtype: str) -> Value:
    """Narrowing takes in the clipping, or does it on pairs."""
    absorbed = {"minimum", "maximum"}
    if dtype in BYTES:
        result = unclipped(result)[0]
        absorbed.add("add")
    while result.op in absorbed and result.inputs[1].number is not None:
        result = result.inputs[0]
    return result


def _needed(result: Value) -> list[Value]:
    found, pending = {}, [result]
    while pending:
        if id(value := pending.pop()) not in found:
            found[id(value)] = value
            pending += value.inputs
    return list(found.values())
