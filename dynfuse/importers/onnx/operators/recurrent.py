"""Recurrent layers, unrolled. One matrix product takes every step's input, and each step has another for its state."""

from collections.abc import Callable, Sequence

import numpy as np

from dynfuse.importers.onnx.call import Call, operator
from dynfuse.importers.onnx.layout import Placed
from dynfuse.ir.dag import Tensor
from dynfuse.ir.errors import require
from dynfuse.ir.types import Array, is_float

MAX_STEPS = 512  # each is compiled apart
DIRECTIONS = {"forward": (1,), "reverse": (-1,), "bidirectional": (1, -1)}
ACTIVATIONS = {"Sigmoid": "logistic", "Tanh": "tanh", "Relu": "relu"}

State = list[Tensor]  # the hidden state, and an LSTM's cell


class _Cell:
    """One direction's weights. Gates lie side by side, in ONNX's order."""

    def __init__(self, call: Call, direction: int, functions: Sequence[str], gates: int, depth: int) -> None:
        self.call, self.graph, self.direction, self.functions = call, call.graph, direction, functions
        self.size = size = call.value(2).shape[-1] if call.value(2).shape else 0
        self.weights, self.recurrence = (self.given(n, gates * size, width).T for n, width in ((1, depth), (2, size)))
        self.biases = self.given(3, 2 * gates * size).reshape(2, -1)
        self._constants: dict[tuple[int, int], list[Tensor]] = {}  # which every step shares

    def given(self, position: int, *shape: int) -> Array:
        if not self.call.has(position):
            return np.zeros(shape, np.float32)
        array, wanted = self.call.constant(position), (len(DIRECTIONS[self.call["direction"]]), *shape)
        require(array.shape == wanted and array.size, f"its input {position} must be {wanted}, not {array.shape}")
        return np.asarray(array[self.direction], np.float32)

    def gates(self, x: Tensor) -> list[Tensor]:
        return [x[:, start : start + self.size] for start in range(0, x.type.shape[1], self.size)]

    def activated(self, number: int, x: Tensor) -> Tensor:
        if bound := self.call.get("clip"):
            x = self.graph.clamp(x, -bound, bound)
        return self.graph.activation(x, self.functions[number])

    def remembered(self, hidden: Tensor, first: int = 0, end: int = 4) -> Tensor:
        """The state's share of these gates."""
        if (first, end) not in self._constants:
            columns = slice(first * self.size, end * self.size)
            arrays = self.recurrence[:, columns], self.biases[1, columns]
            self._constants[first, end] = [self.graph.constant(array) for array in arrays]
        return self.graph.gemm(hidden, *self._constants[first, end])


def _rnn(cell: _Cell, x: Tensor, state: State) -> State:
    return [cell.activated(0, cell.remembered(state[0]) + x)]


def _gru(cell: _Cell, x: Tensor, state: State) -> State:
    (hidden,), (*opening, candidate) = state, cell.gates(x)
    resets_sums = cell.call["linear_before_reset"]
    sums = cell.gates(cell.remembered(hidden, 0, 3 if resets_sums else 2))
    update, reset = (cell.activated(0, own + given) for own, given in zip(sums, opening, strict=False))
    candidate += sums[2] * reset if resets_sums else cell.remembered(hidden * reset, 2)
    return [(1.0 - update) * cell.activated(1, candidate) + update * hidden]


def _lstm(cell: _Cell, x: Tensor, state: State) -> State:
    hidden, memory = state
    entering, leaving, keeping, candidate = cell.gates(cell.remembered(hidden) + x)
    peepholes = cell.given(7, 3 * cell.size).reshape(3, -1)

    def gate(sums: Tensor, number: int) -> Tensor:
        return cell.activated(0, sums + memory * peepholes[number] if cell.call.has(7) else sums)

    entered = gate(entering, 0)
    kept = 1.0 - entered if cell.call["input_forget"] else gate(keeping, 2)
    memory = kept * memory + entered * cell.activated(1, candidate)
    return [gate(leaving, 1) * cell.graph.activation(memory, cell.functions[2]), memory]


# One step, its gates, its states, and its usual activations.
LAYERS: dict[str, tuple[Callable[[_Cell, Tensor, State], State], int, int, tuple[str, ...]]] = {
    "RNN": (_rnn, 1, 1, ("Tanh",)),
    "GRU": (_gru, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": (_lstm, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}


@operator(*LAYERS, deciding=(1, 2, 3, 4, 7), outputs=3)
def recurrent(call: Call) -> list[Placed]:
    graph, x, (step, gates, states, usual) = call.graph, call.input(), LAYERS[call.node.operator]
    require(x.rank == 3 and is_float(x.dtype), f"it takes floats with three axes, not {x.dtype}{list(x.shape)}")
    require(call["direction"] in DIRECTIONS, f"direction {call['direction']!r} must be one of {list(DIRECTIONS)}")
    swap, orders = (1, 0, 2) if call.get("layout") else (0, 1, 2), DIRECTIONS[call["direction"]]
    sequence = x.transposed(swap).in_file_order()
    steps, batch, depth = sequence.type.shape
    require(0 < steps <= MAX_STEPS, f"it is unrolled, so it takes 1 to {MAX_STEPS} steps, not {steps}")
    require(not call.has(4) or np.all(call.constant(4) == steps), f"every sequence must have all {steps} steps")
    names = [name.decode(errors="replace").title() for name in call.get("activations", ())] or usual * len(orders)
    require(
        len(names) >= len(usual) * len(orders) and set(names) <= set(ACTIVATIONS),
        f"it needs {len(usual)} of {', '.join(ACTIVATIONS)} for each direction, not {names}",
    )
    outputs, finals = [], []
    for direction, order in enumerate(orders):
        cell = _Cell(call, direction, [ACTIVATIONS[name] for name in names[direction * len(usual) :]], gates, depth)
        shape = (len(orders), batch, cell.size)
        state = [_first_state(call, 5 + n, swap, shape, direction) for n in range(states)]
        sums, hiddens = graph.gemm(sequence, cell.weights, cell.biases[0]), []
        for time in range(steps)[::order]:
            state = step(cell, graph.reshape(sums[time : time + 1], (batch, gates * cell.size)), state)
            hiddens.append(graph.reshape(state[0], (1, 1, *shape[1:])))
        outputs.append(graph.concat(hiddens[::order], 0))
        finals.append([graph.reshape(own, (1, *shape[1:])) for own in state])
    every = Placed.of(graph.concat(outputs, 1)).transposed((2, 0, 1, 3) if call.get("layout") else range(4))
    return [every, *(Placed.of(graph.concat(own, 0)).transposed(swap) for own in zip(*finals, strict=True))]


def _first_state(call: Call, position: int, swap: Sequence[int], shape: tuple[int, ...], direction: int) -> Tensor:
    if not call.has(position):
        return call.graph.broadcast(call.graph.constant(np.zeros((), call.input().dtype)), shape[1:])
    given = call.input(position).transposed(swap)
    require(given.shape == shape, f"its input {position} must be {shape}, not {given.shape}")
    return call.graph.reshape(given.in_file_order()[direction : direction + 1], shape[1:])
