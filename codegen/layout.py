"""Where each tensor lies in memory, and in what form."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from dynfuse.codegen.isa.table import InstructionSet
from dynfuse.codegen.storage import Encoding, operand_encoding
from dynfuse.ir.components.base import Family
from dynfuse.ir.components.views import Reindex
from dynfuse.ir.dag import Tensor
from dynfuse.ir.index import Index, Position, dot
from dynfuse.ir.types import BYTES, dense_strides
from dynfuse.ir.units import Place


@dataclass(frozen=True, eq=False)
class Layout:
    """`ports` are the caller's. Every other tensor is ours, and is kept as the multiply instructions want it."""

    isa: InstructionSet
    places: Mapping[Tensor, Place]
    ports: Collection[Tensor]
    float_storage: str

    def place(self, tensor: Tensor) -> Place:
        return self.places.get(tensor) or Place(tensor, 0, dense_strides(tensor.type.shape))

    def encoding(self, tensor: Tensor) -> Encoding:
        root, atom = self.place(tensor).root, self.isa.byte_atom
        if root in self.ports or root.value is not None:
            return Encoding(root.dtype)
        if root.dtype in BYTES and atom and atom.x in BYTES:
            return operand_encoding(atom, root.dtype)
        return Encoding(self.float_storage if root.dtype == "float32" else root.dtype)

    def nbytes(self, tensor: Tensor) -> int:
        return tensor.type.size * self.encoding(tensor).size

    def is_stored(self, tensor: Tensor) -> bool:
        return tensor in self.places or tensor.family != Family.VIEW

    def behind(self, tensor: Tensor, position: Position) -> tuple[Tensor, Position]:
        """Follow the views that only change the position."""
        while isinstance(tensor.component, Reindex) and tensor not in self.places:
            position = tensor.component.source(position, tensor.inputs[0].type.shape, tensor.type.shape)
            tensor = tensor.inputs[0]
        return tensor, position

    def offset(self, tensor: Tensor, position: Position) -> Index:
        place = self.place(tensor)
        return dot(position, place.strides) + place.offset

    def source_of(self, tensor: Tensor) -> Tensor:
        return self.behind(tensor, _anywhere(tensor))[0]

    def stride(self, tensor: Tensor, axis: int) -> int | None:
        """In elements, if the tensor can be addressed directly and has one stride on this axis."""
        if not tensor.type.rank:
            return 1
        source, position = self.behind(tensor, _anywhere(tensor))
        line = self.offset(source, position).linear_in(str(axis % tensor.type.rank)) if self.is_stored(source) else None
        return line and (line[1] if tensor.type.shape[axis % tensor.type.rank] > 1 else 1)


def _anywhere(tensor: Tensor) -> Position:
    return tuple(Index.variable(str(axis), 0, size - 1) for axis, size in enumerate(tensor.type.shape))
