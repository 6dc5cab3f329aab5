"""ONNX Runtime's quantised operators, which its quantiser writes in the "QOperator" format, as standard nodes.

Each becomes DequantizeLinear, a float operator and QuantizeLinear, and so runs in integers as a QDQ model's does.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from dynfuse.importers.onnx.reading import Node, TensorReader, operator_of, read_node, text
from dynfuse.ir.errors import require

# The float operator, and the fewest inputs that give every scale and the result's zero point.
_QUANTISED = {
    "com.microsoft.QGemm": ("Gemm", 6),
    "com.microsoft.QLinearAdd": ("Add", 8),
    "com.microsoft.QLinearAveragePool": ("AveragePool", 5),
    "com.microsoft.QLinearConcat": ("Concat", 5),
    "com.microsoft.QLinearGlobalAveragePool": ("GlobalAveragePool", 5),
    "com.microsoft.QLinearLeakyRelu": ("LeakyRelu", 5),
    "com.microsoft.QLinearMul": ("Mul", 8),
    "com.microsoft.QLinearSigmoid": ("Sigmoid", 5),
    "com.microsoft.QLinearSoftmax": ("Softmax", 5),
}


def is_quantised(proto: onnx.NodeProto) -> bool:
    channels_last = any(given.name == "channels_last" and given.i for given in proto.attribute)
    return operator_of(proto) in _QUANTISED and not channels_last


def expanded(proto: onnx.NodeProto, opset: int, tensors: TensorReader) -> list[Node]:
    (operator, fewest), inputs = _QUANTISED[operator_of(proto)], list(map(text, proto.input))
    label = f"{operator_of(proto)} node {proto.name!r}"
    require(len(inputs) >= fewest and len(proto.output) == 1, f"{label} needs {fewest} inputs and one output")
    (output,), nodes = map(text, proto.output), list[Node]()

    def add(kind: str, operands: Sequence[str], **attributes: int) -> str:
        name = f"{output}/{kind}{len(nodes)}"
        nodes.append(Node(kind, name, tuple(operands), (name,), attributes))
        return name

    if operator == "Gemm":
        given, bias, result = inputs[:6], inputs[6:7], inputs[7:]
    else:
        given, bias, result = (inputs[2:], [], inputs[:2]) if operator == "Concat" else (inputs[:-2], [], inputs[-2:])
    require(all(result) or not any(result), f"{label} needs its result's scale and zero point")
    kept = [attribute for attribute in proto.attribute if attribute.name not in ("channels_last", "opset")]
    floats = [f"{output}/DequantizeLinear{n}" for n in range(len(given) // 3)]
    core = onnx.NodeProto(op_type=operator, name=text(proto.name), input=floats, output=[output], attribute=kept)
    node = read_node(core, max(opset, 11), tensors, supported=True)
    for first in range(0, len(given), 3):
        add("DequantizeLinear", given[first : first + 3], axis=0 if node.attributes.get("transB") else 1)
    if any(bias):
        sums = add("DequantizeLinear", [*bias, add("Mul", [inputs[1], inputs[4]])], axis=-1)
        node = replace(node, inputs=(*floats, sums), attributes=node.attributes | {"beta": node.attributes["alpha"]})
    if not any(result):
        return [*nodes, node]
    real = f"{output}/{operator}"
    return [*nodes, replace(node, outputs=(real,)), Node("QuantizeLinear", node.name, (real, *result), (output,), {})]
