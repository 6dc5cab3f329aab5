"""dynfuse: one kernel for a whole block of a neural network."""

from dynfuse.api import compile, generate
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import Error
from dynfuse.ir.graph import Graph
from dynfuse.ir.program import Program
from dynfuse.ir.settings import DepthwiseConv2dSettings, DirectConv2dSettings, GemmInfo, OutputStage, PadStrideInfo
from dynfuse.ir.types import Quant
from dynfuse.ir.weight_formats import pack_weights
from dynfuse.load import load
from dynfuse.model import Model
from dynfuse.queries import default_settings, gpu_family, validate, weight_format

__all__ = [
    "DepthwiseConv2dSettings",
    "DirectConv2dSettings",
    "Error",
    "GemmInfo",
    "Graph",
    "Model",
    "OutputStage",
    "PadStrideInfo",
    "Program",
    "Quant",
    "Tensor",
    "compile",
    "default_settings",
    "generate",
    "gpu_family",
    "load",
    "pack_weights",
    "validate",
    "weight_format",
]
