"""Recurrent cells, and the op that runs one along a sequence.

A whole sequence is one node. Its result holds, for every step, all that the backward pass needs:
the gates, then the state. The rule accepts a gradient for each of them, and so can be
differentiated in turn. The gradient for the recurrent weights is one product over all steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import tinygrad_ko as tk
from nn.functional._shared import add_into
from nn.functional.dense import linear
from tinygrad_ko import Value, chain

__all__ = ["gru_cell", "lstm_cell", "rnn_cell"]

Values = Sequence[Value]


class Cell(NamedTuple):
    """One step of a recurrence. Values are (N, H), but the two projections are (N, gates * H)."""

    gates: int
    states: int  # the last of which is the hidden state h
    #: `(from_input, from_hidden, *state) -> saved`, where `saved` ends with the new state.
    step: Callable[..., Values]
    #: `(grads, saved, *state)` -> the gradients for both projections, then those for the state
    #: that bypass the recurrent weights.
    back: Callable[..., Values]


def _parts(x: Value, count: int) -> list[Value]:
    size = x.shape[-1] // count
    return [x[..., i * size : (i + 1) * size] for i in range(count)]


def _through_sigmoid(grad: Value, out: Value) -> Value:
    return chain(grad, out * (1 - out))


def _through_tanh(grad: Value, out: Value) -> Value:
    return chain(grad, 1 - out * out)


def _plain_cell(activation: Callable[..., Value], through: Callable[..., Value]) -> Cell:
    def back(grads: Values, saved: Values, h: Value) -> Values:
        grad = through(grads[0], saved[0])
        return grad, grad, None

    return Cell(
        1, 1, lambda from_input, from_hidden, h: [activation(from_input + from_hidden)], back
    )


def _lstm_step(from_input: Value, from_hidden: Value, c: Value, h: Value) -> Values:
    i, f, g, o = _parts(from_input + from_hidden, 4)
    i, f, g, o = tk.sigmoid(i), tk.sigmoid(f), tk.tanh(g), tk.sigmoid(o)
    c = f * c + i * g
    return i, f, g, o, c, o * tk.tanh(c)


def _lstm_back(grads: Values, saved: Values, c_before: Value, h_before: Value) -> Values:
    (di, df, dg, do, dc, dh), (i, f, g, o, c, _) = grads, saved
    squashed = tk.tanh(c)
    dc = dc + chain(dh, o * (1 - squashed * squashed))
    gates = [
        _through_sigmoid(di + chain(dc, g), i),
        _through_sigmoid(df + chain(dc, c_before), f),
        _through_tanh(dg + chain(dc, i), g),
        _through_sigmoid(do + chain(dh, squashed), o),
    ]
    grad = tk.concatenate(gates, 1)
    return grad, grad, chain(dc, f), None


def _gru_step(from_input: Value, from_hidden: Value, h: Value) -> Values:
    (xr, xz, xn), (hr, hz, hn) = _parts(from_input, 3), _parts(from_hidden, 3)
    r, z = tk.sigmoid(xr + hr), tk.sigmoid(xz + hz)
    n = tk.tanh(xn + r * hn)
    return r, z, n, hn, n + z * (h - n)


def _gru_back(grads: Values, saved: Values, h_before: Value) -> Values:
    (dr, dz, dn, dhn, dh), (r, z, n, hn, _) = grads, saved
    dn = _through_tanh(dn + chain(dh, 1 - z), n)
    dr = _through_sigmoid(dr + chain(dn, hn), r)
    dz = _through_sigmoid(dz + chain(dh, h_before - n), z)
    from_hidden = tk.concatenate([dr, dz, dhn + chain(dn, r)], 1)
    return tk.concatenate([dr, dz, dn], 1), from_hidden, chain(dh, z)


CELLS = {
    "tanh": _plain_cell(tk.tanh, _through_tanh),
    "relu": _plain_cell(tk.relu, lambda grad, out: tk.masked(grad, out > 0)),
    "lstm": Cell(4, 2, _lstm_step, _lstm_back),
    "gru": Cell(3, 1, _gru_step, _gru_back),
}


def _stacked(steps: Values) -> Value:
    return tk.concatenate(steps).reshape((len(steps), *steps[0].shape))


def _sequence_op(name: str, cell: Cell) -> tk.Op:
    """An op of the projected inputs (T, N, gates * H), the weight, the state, and a bias or none.

    It gives (saved, T, N, H).
    """

    def rule(
        needed: Sequence[bool], grad: Value, out: Value, inputs: Value, weight: Value, *rest: Value
    ) -> list[Value]:
        first_state, count = rest[: cell.states], len(out)
        saved = [[out[part, t] for part in range(count)] for t in range(len(inputs))]
        carried: list[Value] = [None] * cell.states
        for_inputs, for_hidden = [], []
        for t in reversed(range(len(inputs))):
            grads = [grad[part, t] for part in range(count)]
            for part, later in enumerate(carried, count - cell.states):
                if later is not None:
                    grads[part] = grads[part] + later
            before = saved[t - 1][-cell.states :] if t else first_state
            for_input, from_hidden, *carried = cell.back(grads, saved[t], *before)
            for_inputs.append(for_input)
            for_hidden.append(from_hidden)
            if t or needed[1 + cell.states]:
                through = tk.contract(from_hidden, weight, spec="ng,gh->nh", zero_wins=True)
                carried[-1] = through if carried[-1] is None else add_into(through, carried[-1])
        all_inputs = _stacked(for_inputs[::-1])
        all_hidden = all_inputs if for_input is from_hidden else _stacked(for_hidden[::-1])
        results = [all_inputs, None, *carried]
        if needed[1]:
            hidden = tk.concatenate([first_state[-1][None], out[-1, :-1]])
            results[1] = tk.contract(all_hidden, hidden, spec="tng,tnh->gh", zero_wins=True)
        if len(rest) > cell.states:
            results.append(tk.sum(all_hidden, (0, 1)))
        return results

    @tk.composite(joint_rule=rule, name=name)
    def op(inputs: Value, weight: Value, *rest: Value) -> Value:
        state, bias = rest[: cell.states], rest[cell.states :]
        steps = []
        if type(weight) is np.ndarray and len(inputs) > 8:
            weight = np.asfortranarray(weight)  # quicker for BLAS than transposing at each step
        for t in range(len(inputs)):
            from_hidden = tk.contract(state[-1], weight, spec="nh,gh->ng")
            if bias:
                from_hidden = add_into(from_hidden, bias[0])
            steps.append(cell.step(inputs[t], from_hidden, *state))
            state = tuple(steps[-1][-cell.states :])
        parts = [value for part in zip(*steps, strict=True) for value in part]
        return tk.concatenate(parts).reshape((len(steps[0]), len(steps), *state[-1].shape))

    return op


_SEQUENCE_OPS = {
    kind: _sequence_op(kind if cell.gates > 1 else f"rnn_{kind}", cell)
    for kind, cell in CELLS.items()
}


def run_sequence(
    kind: str, x: Value, state: Values, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value
) -> tuple[Value, Values]:
    """One layer in one direction over (T, N, in): all hidden states, and the last state."""
    bias = [] if b_hh is None else [b_hh]
    if bias and kind != "gru":  # only there does a gate stand between the two biases
        b_ih = b_ih + bias.pop()
    saved = _SEQUENCE_OPS[kind](linear(x, w_ih, b_ih), w_hh, *state, *bias)
    return saved[-1], [saved[part, -1] for part in range(-len(state), 0)]


def _one_step(
    kind: str, x: Value, state: Values, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value
) -> Values:
    from_input, state = linear(x, w_ih, b_ih), [tk.as_array(part) for part in state]
    shape = (*from_input.shape[:-1], w_hh.shape[1])
    for part in state:
        if part.shape != shape:
            raise ValueError(f"For this input, a state has shape {shape}, not {part.shape}.")
    return CELLS[kind].step(from_input, linear(state[-1], w_hh, b_hh), *state)[-len(state) :]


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
    input: Value, hx: Value, w_ih: Value, w_hh: Value, b_ih: Value = None, b_hh: Value = None
) -> Value:
    """One step of a GRU: input (N, in) and state (N, H) give the next state."""
    return _one_step("gru", input, [hx], w_ih, w_hh, b_ih, b_hh)[0]


def lstm_state(hx: Value) -> Values:
    """PyTorch's pair `(h, c)` in the order of `Cell`."""
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise TypeError("The state of an LSTM is a pair (h, c).")
    return hx[::-1]


def lstm_cell(
    input: Value, hx: Values, w_ih: Value, w_hh: Value, b_ih: Value = None, b_hh: Value = None
) -> tuple[Value, Value]:
    """One step of an LSTM: input (N, in) and `(h, c)`, each (N, H), give the next pair."""
    c, h = _one_step("lstm", input, lstm_state(hx), w_ih, w_hh, b_ih, b_hh)
    return h, c
