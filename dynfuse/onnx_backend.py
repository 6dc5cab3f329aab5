"""ONNX's standard backend interface: `prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import dynfuse as df
from dynfuse.importers.onnx import OnnxFile
from dynfuse.ir.dag import check_shapes
from dynfuse.ir.errors import require
from dynfuse.ir.types import Shape

MODELS_KEPT = 16  # for each prepared model


class PreparedModel(base.BackendRep):
    """Compiles on the first run with each set of shapes, and of values for the inputs that decide the code."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._file, self._options = OnnxFile(model), options
        self._ports = {port.name: port for port in self._file.inputs}
        self._deciding = self._file.deciding_inputs
        self._results = base.namedtupledict("Outputs", self._file.output_names)
        self._compiled = lru_cache(MODELS_KEPT)(self._compile)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or one array. Results have indices and names."""
        names = list(self._ports)
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            require(len(listed) == len(names), f"the model takes the inputs {names}, not {len(listed)} arrays")
            inputs = dict(zip(names, listed, strict=True))
        require(set(inputs) == set(names), f"the model takes the inputs {names}, not {list(inputs)}")
        arrays = {name: np.asarray(inputs[name]) for name in names}
        for name, port in self._ports.items():
            require(arrays[name].dtype == port.dtype, f"input {name!r} takes {port.dtype}, not {arrays[name].dtype}")
        shapes = tuple(array.shape for array in arrays.values())
        model = self._compiled(shapes, tuple(arrays.pop(name).tobytes() for name in self._deciding))
        results = model.run(arrays)
        return self._results(*(results[name] for name in self._file.output_names))

    def _compile(self, shapes: tuple[Shape, ...], values: tuple[bytes, ...]) -> "df.Model":
        named = dict(zip(self._ports, shapes, strict=True))
        check_shapes({name: port.shape for name, port in self._ports.items()}, named)
        bound = {
            name: np.frombuffer(value, self._ports[name].dtype).reshape(named[name])
            for name, value in zip(self._deciding, values, strict=True)
        }
        return df.compile(self._file.build(named, bound=bound), **self._options)


class Backend(base.Backend):
    """The device is "CPU". Other keywords, such as `target` and `threads`, go to `df.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except df.Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        require(cls.supports_device(device), f'the device must be "CPU", not {device!r}; for a GPU add target="opencl"')
        # ONNX's test runner passes each case's tolerances along with the options.
        return PreparedModel(model, {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")})

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        require(len(inputs) == len(names), f"the node takes the inputs {names}, not {len(inputs)} arrays")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
