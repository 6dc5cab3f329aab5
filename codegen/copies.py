"""A stage that only brings a heavy component's first input to where, and in what form, that component reads it."""

from dynfuse.ir.components import views
from dynfuse.ir.components.base import Component
from dynfuse.ir.components.maps import Copy
from dynfuse.ir.components.stencils import DepthwiseConv2d
from dynfuse.ir.dag import Tensor
from dynfuse.ir.units import Stage


def is_spread(heavy: Tensor) -> bool:
    """Whether it is a depthwise convolution with a depth multiplier."""
    return isinstance(heavy.component, DepthwiseConv2d) and heavy.type.shape[-1] != heavy.inputs[0].type.shape[-1]


def _applied(component: Component, x: Tensor) -> Tensor:
    """A tensor that belongs to one kernel, and that the graph does not list."""
    return Tensor(x.graph, x.name, component.result_type(x.type), component, (x,))


def spread_input(heavy: Tensor) -> Tensor:
    """Its first input, with each channel repeated for a depth multiplier."""
    x = heavy.inputs[0]
    if not is_spread(heavy):
        return x
    shape, outputs = x.type.shape, heavy.type.shape[-1]
    repeated = _applied(views.Broadcast((*shape, outputs // shape[-1])), _applied(views.Reshape((*shape, 1)), x))
    return _applied(views.Reshape((*shape[:-1], outputs)), repeated)


def copy_stage(heavy: Tensor) -> Stage:
    return Stage(None, (_applied(Copy(), spread_input(heavy)),))
