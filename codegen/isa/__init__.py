"""Instruction sets, as tables."""

import functools

from dynfuse.codegen.isa.c import PORTABLE
from dynfuse.codegen.isa.neon import neon
from dynfuse.codegen.isa.opencl import opencl
from dynfuse.codegen.isa.table import InstructionSet
from dynfuse.codegen.isa.x86 import AVX2_FEATURES, x86
from dynfuse.ir.machine import Gpu, Machine


@functools.cache
def instruction_set(machine: Machine) -> InstructionSet:
    """The best that the machine's features allow."""
    if isinstance(machine, Gpu):
        return opencl(machine)
    if machine.features >= AVX2_FEATURES:
        return x86(machine.features)
    return neon(machine.features) if "asimd" in machine.features else PORTABLE
