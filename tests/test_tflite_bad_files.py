"""Damaged, inconsistent and unsupported TFLite files get a `df.Error`, and nothing else."""

import contextlib
import os
import time

import numpy as np
import pytest
from test_tflite_operators import CASES, make, weighted, window
from tflite_builder import SAME, Builder, pack, schema

import dynfuse as df

# TFLITE_MUTATIONS=20 makes a long run.
ROUNDS = int(os.environ.get("TFLITE_MUTATIONS", "1"))
ODD_NUMBERS = (-(2**31), -2, -1, 0, 1, 2, 3, 5, 64, 2**16, 2**20, 2**31 - 1)


def small_model():
    """Tensors: 0 input, 1 weights, 2 bias, 3 convolution, 4 logistic."""
    b = Builder()
    *_, quant = weighted(b, "int8", (1, 5, 5, 2), (4, 3, 3, 2), 0)
    fields = window((1, 1), SAME, 0, (1, 1))
    b.op("LOGISTIC", [b.op("CONV_2D", [0, 1, 2], "int8", quant, output=False, options="Conv2D", **fields)])
    return b


FAULTS = {
    "tensor index 99 is out of range": lambda b: setattr(b.graph.operators[0], "inputs", [0, 99, 2]),
    "tensor index -1 is out of range": lambda b: setattr(b.graph, "outputs", [-1]),
    "operator index 7 is out of range": lambda b: setattr(b.graph.operators[0], "opcodeIndex", 7),
    "buffer index 9 is out of range": lambda b: setattr(b.graph.tensors[1], "buffer", 9),
    "has a cycle": lambda b: setattr(b.graph.operators[0], "inputs", [4, 1, 2]),
    "weights are missing": lambda b: setattr(b.graph.tensors[1], "buffer", 0),
    "is given a value twice": lambda b: setattr(b.graph.operators[1], "outputs", [3]),
    "needs 108 bytes of data, not 72": lambda b: setattr(b.graph.tensors[1], "shape", [4, 3, 3, 3]),
    "'conv_2d_3': a scale must be positive": lambda b: setattr(b.graph.tensors[3].quantization, "scale", [0.0]),
    "zero point 300 is outside": lambda b: setattr(b.graph.tensors[0].quantization, "zeroPoint", [300]),
    "scales do not fit axis 1": lambda b: setattr(b.graph.tensors[1].quantization, "quantizedDimension", 1),
    "CONV_2D 'conv_2d_3': stride must be": lambda b: setattr(b.graph.operators[0].builtinOptions, "strideH", 0),
    "its input 1 is missing": lambda b: setattr(b.graph.operators[0], "inputs", [0]),
    "past the limit": lambda b: setattr(b.graph.tensors[0], "shape", [1, 2**20, 2**20, 2]),
    "has no outputs": lambda b: setattr(b.graph, "outputs", []),
    "has no graph": lambda b: setattr(b.model, "subgraphs", []),
    "schema version 2": lambda b: setattr(b.model, "version", 2),
    "is string": lambda b: setattr(b.graph.tensors[0], "type", schema.TensorType.STRING),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_inconsistent_file_is_named_with_its_cause(cause, tmp_path):
    FAULTS[cause](b := small_model())
    with pytest.raises(df.Error, match=f"broken.tflite: .*{cause}"):
        df.load(b.save(tmp_path / "broken.tflite"))


def test_a_file_cut_anywhere_is_incomplete(tmp_path):
    data = small_model().to_bytes()
    for length in range(0, len(data) - 8, 7):
        (tmp_path / "cut.tflite").write_bytes(data[:length])
        with pytest.raises(df.Error, match=r"cut\.tflite: .*incomplete"):
            df.load(tmp_path / "cut.tflite")


def test_one_error_lists_every_unsupported_operator(tmp_path):
    b = Builder()
    x = b.op("RELU", [b.input((4,))], output=False)
    b.op("SIN", [b.op("COS", [b.op("SIN", [x], output=False)], output=False)])
    b.op("CUSTOM", [x])
    b.model.operatorCodes[-1].customCode = "Mine"
    b.op("CAST", [x], "float64")
    with pytest.raises(df.Error) as refusal:
        df.load(path := b.save(tmp_path / "m.tflite"))
    assert [line.strip() for line in str(refusal.value).splitlines()[1:]] == [
        "SIN (2): 'sin_2', 'sin_4'",
        "COS (1): 'cos_3'",
        "custom 'Mine' (1): 'custom_5'",
        "CAST on float64 (1): 'cast_6'",
    ]
    assert list(df.load(path, outputs=["relu_1"]).outputs) == ["relu_1"]


def test_a_dead_channel_may_have_a_zero_scale():
    b = small_model()
    b.graph.tensors[1].quantization.scale[0] = 0
    with pytest.raises(df.Error, match="scale must be positive"):
        df.load(b.to_bytes())
    weights = b.model.buffers[b.graph.tensors[1].buffer]
    weights.data = np.concatenate([np.zeros(18, np.uint8), weights.data[18:]])
    assert df.load(b.to_bytes()).is_static
    quantization, weights.data = b.graph.tensors[1].quantization, np.zeros_like(weights.data)
    quantization.scale, quantization.zeroPoint = [0.0], [0]
    assert df.load(b.to_bytes()).is_static


def loads_or_refuses(data):
    """Whether it loaded."""
    from dynfuse.importers.tflite import TfliteFile

    start = time.process_time()
    graph = None
    with contextlib.suppress(df.Error):
        file = TfliteFile(data)
        graph = file.build({x.name: tuple(1 if n == "?" else n for n in x.shape) for x in file.inputs})
    assert time.process_time() - start < 5
    return graph is not None


def with_changed_bytes(data, rng):
    changed = bytearray(data)
    for place in rng.integers(8, len(data) - 4, rng.integers(1, 4)):
        if rng.random() < 0.5:
            changed[place] = rng.integers(256)
        else:
            changed[place & ~3 : (place & ~3) + 4] = np.int32(rng.choice(ODD_NUMBERS)).tobytes()
    return bytes(changed)


def change_a_field(b, rng):
    """One operator alone, with a change that leaves the flatbuffer well formed."""
    operator = b.graph.operators[rng.integers(len(b.graph.operators))]
    b.graph.outputs = list(operator.outputs)
    tensor = b.graph.tensors[rng.choice([*operator.inputs, *operator.outputs])]
    number, stored = int(rng.choice(ODD_NUMBERS)), b.model.buffers[tensor.buffer]
    match rng.integers(9):
        case 0:
            operator.inputs[rng.integers(len(operator.inputs))] = int(rng.integers(-1, len(b.graph.tensors)))
        case 1:
            operator.opcodeIndex = int(rng.integers(len(b.model.operatorCodes)))
        case 2:
            tensor.type = int(rng.choice([0, 1, 2, 3, 4, 6, 7, 9]))
        case 3:
            tensor.shape = [max(number, 0) if rng.random() < 0.4 else n for n in tensor.shape]
        case 4:
            tensor.shape = [[], [1, *tensor.shape], tensor.shape[1:], tensor.shape[::-1]][rng.integers(4)]
        case 5 if tensor.quantization:
            scale = rng.choice([1e-44, 1e-12, 1e12, 3e38, np.nan, 0])
            tensor.quantization.scale = np.full(len(tensor.quantization.scale) * (scale != 0), scale, np.float32)
        case 6 if operator.builtinOptions and vars(operator.builtinOptions):
            setattr(operator.builtinOptions, rng.choice(list(vars(operator.builtinOptions))), number)
        case _ if stored.data is not None and len(stored.data) >= 4:
            stored.data = stored.data.copy()
            place = rng.integers(len(stored.data) // 4) * 4
            stored.data[place : place + 4] = np.frombuffer(np.int32(number).tobytes(), np.uint8)


@pytest.mark.filterwarnings("error")
def test_seeded_changes_to_every_operator():
    outcomes = []
    for name in CASES:
        for seed in range(15 * ROUNDS):
            b, rng = make(name), np.random.default_rng([seed, *name.encode()])
            change_a_field(b, rng)
            try:
                data = pack(b.model)
            except (TypeError, OverflowError):  # the number does not fit its field
                continue
            outcomes.append(loads_or_refuses(data if seed % 4 else with_changed_bytes(data, rng)))
    assert 0.2 < np.mean(outcomes) < 0.9


@pytest.mark.filterwarnings("error")
def test_seeded_changes_to_a_real_model(shared):
    data, rng = (shared / "models/kws_ref_model.tflite").read_bytes(), np.random.default_rng(0)
    outcomes = [loads_or_refuses(with_changed_bytes(data, rng)) for _ in range(150 * ROUNDS)]
    assert any(outcomes) and not all(outcomes)
