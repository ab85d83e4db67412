"""Recurrent cells, and running one along a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tinygrad_ko as tk
from nn.functional.dense import linear
from tinygrad_ko import ArrayLike, Value

__all__ = ["gru_cell", "lstm_cell", "rnn_cell"]

Values = Sequence[Value]


class Cell(NamedTuple):
    """One step of a recurrence. States are (N, H), and the two projections are (N, gates * H)."""

    gates: int
    states: int  # the last of which is the hidden state h
    #: `(from_input, from_hidden, *state)` gives the next state.
    step: Callable[..., Values]


def _parts(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [x[..., i * size : (i + 1) * size] for i in range(count)]


def _lstm_step(from_input: Value, from_hidden: Value, c: Value, h: Value) -> Values:
    i, f, g, o = _parts(from_input + from_hidden, 4)
    c = tk.sigmoid(f) * c + tk.sigmoid(i) * tk.tanh(g)
    return c, tk.sigmoid(o) * tk.tanh(c)


def _gru_step(from_input: Value, from_hidden: Value, h: Value) -> Values:
    (xr, xz, xn), (hr, hz, hn) = _parts(from_input, 3), _parts(from_hidden, 3)
    n = tk.tanh(xn + tk.sigmoid(xr + hr) * hn)
    return (n + tk.sigmoid(xz + hz) * (h - n),)


CELLS = {
    "tanh": Cell(1, 1, lambda from_input, from_hidden, h: (tk.tanh(from_input + from_hidden),)),
    "relu": Cell(1, 1, lambda from_input, from_hidden, h: (tk.relu(from_input + from_hidden),)),
    "lstm": Cell(4, 2, _lstm_step),
    "gru": Cell(3, 1, _gru_step),
}


def _sequence_op(name: str, cell: Cell) -> tk.Op:
    """An op of the projected inputs (T, N, gates * H), the weight, the state, and a bias or none.

    It gives all hidden states (T, N, H), and then the last state.
    """

    @tk.compiled_when_large(
        lambda x, weight, *_, reverse: x.size * weight.shape[1] + len(x) * 2**15,
        pad=lambda *_, reverse: (
            {(0, 0): 2, (0, 1): 1} | {(2 + i, 0): 1 for i in range(cell.states)}
        ),
        keeps_loops=True,
    )
    @tk.fused(name, has_several_results=True)
    def op(inputs: Value, weight: Value, *rest: Value, reverse: bool) -> tuple[Value, ...]:
        def step(state: Values, from_input: Value) -> tuple[Values, Value]:
            state = cell.step(from_input, linear(state[-1], weight, *rest[cell.states :]), *state)
            return state, state[-1]

        last, hidden = tk.scan(step, rest[: cell.states], inputs, reverse=reverse)
        return hidden, *last

    return op


_SEQUENCE_OPS = {
    kind: _sequence_op(kind if cell.gates > 1 else f"rnn_{kind}", cell)
    for kind, cell in CELLS.items()
}


def run_sequence(
    kind: str, x: Value, state: Values, weights: Values, reverse: bool, mask: Value = None
) -> tuple[Value, Values]:
    """One layer in one direction over (T, N, in): all hidden states, and the last state.

    Where `mask`, (T, N, 1), is false, a step leaves the state as it is.
    """
    w_ih, w_hh, b_ih, b_hh = weights
    if mask is not None:

        def step(old: Values, now: Values) -> tuple[Values, Value]:
            new = CELLS[kind].step(now[0], linear(old[-1], w_hh, b_hh), *old)
            return [tk.where(now[1], *pair) for pair in zip(new, old, strict=True)], new[-1]

        return tk.scan(step, list(state), (linear(x, w_ih, b_ih), mask), reverse=reverse)[::-1]
    bias = [] if b_hh is None else [b_hh]
    if bias and kind != "gru":  # only there does a gate stand between the two biases
        b_ih = b_ih + bias.pop()
    hidden, *last = _SEQUENCE_OPS[kind](linear(x, w_ih, b_ih), w_hh, *state, *bias, reverse=reverse)
    return hidden, last


def _one_step(
    kind: str, x: Value, state: Values, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value
) -> Values:
    from_input, state = linear(x, w_ih, b_ih), [tk.as_array(part) for part in state]
    shape = (*from_input.shape[:-1], w_hh.shape[1])
    for part in state:
        if part.shape != shape:
            raise ValueError(f"For this input, a state has shape {shape}, not {part.shape}.")
    return CELLS[kind].step(from_input, linear(state[-1], w_hh, b_hh), *state)


def check_nonlinearity(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f'nonlinearity is "tanh" or "relu", not {nonlinearity!r}.')
    return nonlinearity


def rnn_cell(
    input: Value,
    hx: Value,
    w_ih: Value,
    w_hh: Value,
    b_ih: Value = None,
    b_hh: Value = None,
    nonlinearity: str = "tanh",
) -> Value:
    """One step of an Elman network: input (N, in) and state (N, H) give the next state."""
    return _one_step(check_nonlinearity(nonlinearity), input, [hx], w_ih, w_hh, b_ih, b_hh)[0]


def gru_cell(
    input: ArrayLike,
    hx: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
) -> Value:
    """One step of a GRU: input (N, in) and state (N, H) give the next state."""
    return _one_step("gru", input, [hx], w_ih, w_hh, b_ih, b_hh)[0]


def lstm_state(hx: Value) -> Values:
    """PyTorch's pair `(h, c)` in the order of `Cell`."""
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise TypeError("The state of an LSTM is a pair (h, c).")
    return hx[::-1]


def lstm_cell(
    input: ArrayLike,
    hx: Values,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
) -> tuple[Value, Value]:
    """One step of an LSTM: input (N, in) and `(h, c)`, each (N, H), give the next pair."""
    c, h = _one_step("lstm", input, lstm_state(hx), w_ih, w_hh, b_ih, b_hh)
    return h, c
