"""dynfuse: one kernel for a whole block of a neural network."""

from dynfuse.api import compile, generate
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Program
from dynfuse.ir.settings import DepthwiseConv2dSettings, DirectConv2dSettings, OutputStage
from dynfuse.ir.types import Quant
from dynfuse.load import load
from dynfuse.model import Model

__all__ = [
    "DepthwiseConv2dSettings",
    "DirectConv2dSettings",
    "Error",
    "Graph",
    "Model",
    "OutputStage",
    "Program",
    "Quant",
    "Tensor",
    "compile",
    "generate",
    "load",
]
