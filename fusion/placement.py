"""Which tensors are written straight into another: into a graph output, or into their slice of a concatenation."""

from collections import Counter

from dynfuse.ir.components import views
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.maps import Copy
from dynfuse.ir.dag import Tensor
from dynfuse.ir.graph import Graph
from dynfuse.ir.index import Index, dot
from dynfuse.ir.types import dense_strides
from dynfuse.ir.units import Place


def place_tensors(graph: Graph) -> dict[Tensor, Place]:
    """Where each input, output, concatenation and part of one lies. Where a tensor cannot go, a copy is added."""
    return _Placer(graph).place_all()


class _Placer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.places = {x: _dense(x) for x in graph.inputs.values()}
        self.copies: dict[Tensor, list[Tensor]] = {}  # by the concatenation that they feed
        self.uses = Counter([*graph.outputs.values(), *(x for tensor in graph.live() for x in tensor.inputs)])

    def place_all(self) -> dict[Tensor, Place]:
        live = self.graph.live()
        for name, tensor in self.graph.outputs.items():
            if tensor.type.size and not self._put(tensor, _dense(tensor)):
                copy = self.graph.outputs[name] = self.graph.apply(Copy(), tensor)
                self.places[copy] = _dense(copy)
        for tensor in reversed(live):  # outer concatenations first
            if isinstance(tensor.component, views.Concat):
                self._put_parts(tensor, tensor.component.axis)
        ordered = [x for tensor in self.graph.tensors.values() for x in (*self.copies.get(tensor, ()), tensor)]
        self.graph.tensors = {x.name: x for x in ordered}
        return self.places

    def _put_parts(self, whole: Tensor, axis: int) -> None:
        place, start, parts = self.places.setdefault(whole, _dense(whole)), 0, []
        for part in whole.inputs:
            slot = Place(place.root, place.offset + start * place.strides[axis], place.strides)
            if not self._put(part, slot):
                part = self.graph.apply(Copy(), part)
                self.places[part] = slot
                self.copies.setdefault(whole, []).append(part)
            start += part.type.shape[axis]
            parts.append(part)
        whole.inputs = tuple(parts)

    def _put(self, tensor: Tensor, place: Place) -> bool:
        """Have `tensor` computed at `place`, if it is free to go there."""
        component = tensor.component
        if component is None or tensor in self.places:
            return False
        if component.family == Family.VIEW and not isinstance(component, views.Concat):
            source = tensor.inputs[0]
            strides = _source_strides(tensor, place.strides)
            scatters = isinstance(component, views.Transpose) and self.uses[source] > 1
            if strides is None or scatters or not self._put(source, Place(place.root, place.offset, strides)):
                return False
        self.places[tensor] = place
        return True


def _dense(tensor: Tensor) -> Place:
    return Place(tensor, 0, dense_strides(tensor.type.shape))


def _source_strides(view: Tensor, strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """Strides that put a view's input where these put the view, if the view keeps every element and there are such."""
    component, shape = view.component, view.inputs[0].type.shape
    position = tuple(Index.variable(str(axis), 0, size - 1) for axis, size in enumerate(shape))
    if isinstance(component, views.Transpose):
        moved = tuple(position[axis] for axis in component.axes)
    elif isinstance(component, views.Reshape | views.Reinterpret):
        moved = component.source(position, view.type.shape, shape)  # these are their own inverses
    else:
        return None
    steps = [dot(moved, strides).linear_in(str(axis)) for axis in range(len(shape))]
    return None if None in steps else tuple(step[1] for step in steps if step)
