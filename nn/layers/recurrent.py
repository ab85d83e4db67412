"""Recurrent layers and their cells. Gates are stacked in the weights in PyTorch's order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

import tinygrad_ko as tk
from nn import functional as F
from nn import init
from nn.functional._shared import refuse_options, with_shape
from nn.functional.noise import check_probability
from nn.functional.packing import PackedSequence
from nn.functional.recurrent import CELLS, check_nonlinearity, lstm_state, run_sequence
from nn.module import Module
from tinygrad_ko import Value

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class _Recurrent(Module):
    _kind: str
    hidden_size: int

    def _add_weights(
        self,
        suffix: str,
        inputs: int,
        bias: bool,
        weight_init: init.Spec = "lecun",
        bias_init: init.Spec = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        tk.check_device(device)
        rows = CELLS[self._kind].gates * self.hidden_size
        for name, columns in zip(_WEIGHTS[:2], (inputs, self.hidden_size), strict=True):
            setattr(self, name + suffix, init.parameter(weight_init, (rows, columns), dtype))
        for name in _WEIGHTS[2:]:
            value = init.parameter(bias_init, (rows,), dtype) if bias else None
            setattr(self, name + suffix, value)

    def _weights(self, suffix: str = "") -> list[Value]:
        return [getattr(self, name + suffix) for name in _WEIGHTS]


class _Cell(_Recurrent):
    weight_hh: tk.Tensor

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, **options: Unpack[init.Options]
    ) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self._add_weights("", input_size, bias, **options)

    def _zeros(self, input: Value) -> tk.Array:
        return np.zeros((*np.shape(input)[:-1], self.hidden_size), self.weight_hh.dtype)


class RNNCell(_Cell):
    """One step of `RNN`: `h = cell(x, h)`, with x (N, input_size) and h (N, hidden_size)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        **options: Unpack[init.Options],
    ) -> None:
        self._kind = self.nonlinearity = check_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, **options)

    def forward(self, input: Value, hx: Value = None) -> Value:
        state = self._zeros(input) if hx is None else hx
        w_ih, w_hh, b_ih, b_hh = self._weights()
        return F.rnn_cell(input, state, w_ih, w_hh, b_ih, b_hh, self.nonlinearity)


class GRUCell(_Cell):
    """One step of `GRU`: `h = cell(x, h)`, with x (N, input_size) and h (N, hidden_size)."""

    _kind = "gru"

    def forward(self, input: Value, hx: Value = None) -> Value:
        return F.gru_cell(input, self._zeros(input) if hx is None else hx, *self._weights())


class LSTMCell(_Cell):
    """One step of `LSTM`: `h, c = cell(x, (h, c))`, with h and c (N, hidden_size)."""

    _kind = "lstm"

    def forward(self, input: Value, hx: Sequence[Value] | None = None) -> tuple[Value, Value]:
        return F.lstm_cell(input, [self._zeros(input)] * 2 if hx is None else hx, *self._weights())


class _Stack(_Recurrent):
    weight_hh_l0: tk.Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        **options: Unpack[init.Options],
    ) -> None:
        refuse_options(type(self).__name__, proj_size=proj_size)
        if num_layers < 1:
            raise ValueError(f"num_layers is at least 1, not {num_layers}.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout = batch_first, check_probability(dropout)
        self.bidirectional = bidirectional
        for layer in range(num_layers):
            inputs = hidden_size * (1 + bidirectional) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, inputs, bias, **options)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Do nothing: PyTorch needs it only on a GPU."""

    def forward(self, input: Value, hx: Any = None) -> tuple[Value, Any]:
        if not isinstance(input, PackedSequence):
            return self._forward(input, hx, self.batch_first)
        output, state = self._forward(input.padded, hx, False, input.mask())
        return input.holding(output), state

    def _forward(
        self, input: Value, hx: Any, batch_first: bool, mask: Value = None
    ) -> tuple[Value, Any]:
        x, is_lstm = tk.as_array(input), self._kind == "lstm"
        single = x.ndim == 2 and mask is None
        if x.ndim == 3 and batch_first:
            x = x.transpose((1, 0, 2))
        if x.ndim != 3 - single or x.shape[-1] != self.input_size or not len(x):
            axes, size = "N, T" if batch_first else "T, N", self.input_size
            raise ValueError(
                f"{type(self).__name__} takes ({axes}, {size}) or (T, {size}) "
                f"with at least one step, but got shape {np.shape(input)}."
            )
        shape = (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1], self.hidden_size)
        if hx is None:
            state = [np.zeros(shape, self.weight_hh_l0.dtype)] * CELLS[self._kind].states
        else:
            given = lstm_state(hx) if is_lstm else [hx]
            state = [with_shape(part, shape, "For this input, the state") for part in given]
        if single:
            x, state = x[:, None], [part[:, None] for part in state]
        x, state = self._run(x, state, mask)
        if single:
            x, state = x[:, 0], [part[:, 0] for part in state]
        elif batch_first:
            x = x.transpose((1, 0, 2))
        return x, tuple(state[::-1]) if is_lstm else state[0]

    def _run(self, x: Value, state: list[Value], mask: Value) -> tuple[Value, list[Value]]:
        finals: list[Sequence[Value]] = []
        for layer in range(self.num_layers):
            x, outputs = F.dropout(x, self.dropout, self.training and layer > 0), []
            for backward, suffix in enumerate(self._suffixes(layer)):
                first = [part[len(finals)] for part in state]
                hidden, final = run_sequence(
                    self._kind, x, first, self._weights(suffix), bool(backward), mask
                )
                outputs.append(hidden)
                finals.append(final)
            x = tk.concatenate(outputs, 2) if self.bidirectional else outputs[0]
        return x, [tk.stack(parts) for parts in zip(*finals, strict=True)]


class RNN(_Stack):
    """An Elman network: `output, h_n = rnn(x, h_0)`. See `LSTM` for the shapes."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        self._kind = self.nonlinearity = check_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **options)


class GRU(_Stack):
    """Gated recurrent units: `output, h_n = gru(x, h_0)`. See `LSTM` for the shapes.

    At each step, the projections of x and of h each split into r, z and n:
    n = tanh(x_n + sigmoid(x_r + h_r) * h_n), and h = n + sigmoid(x_z + h_z) * (h - n).

    >>> output, h = nn.GRU(10, 20, bidirectional=True)(tk.randn(5, 3, 10))
    >>> output.shape, h.shape
    ((5, 3, 40), (2, 3, 20))
    """

    _kind = "gru"


class LSTM(_Stack):
    """Long short-term memory: `output, (h_n, c_n) = lstm(x, (h_0, c_0))`.

    With D = 2 if `bidirectional`, else 1: x is (T, N, input_size) and the output
    (T, N, D * hidden_size), or (N, T, ...) with `batch_first`. States are
    (D * num_layers, N, hidden_size), and zeros by default. `dropout` acts between layers.
    Given a `PackedSequence`, it returns one, and each sequence's state at its own end.

    At each step, `weight_ih @ x + bias_ih + weight_hh @ h + bias_hh` splits into i, f, g and o:
    c = sigmoid(f) * c + sigmoid(i) * tanh(g), and h = sigmoid(o) * tanh(c).

    >>> output, (h, c) = nn.LSTM(10, 20, num_layers=2, batch_first=True)(tk.randn(3, 5, 10))
    >>> output.shape, h.shape
    ((3, 5, 20), (2, 3, 20))
    """

    _kind = "lstm"
