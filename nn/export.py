"""`export_onnx`, and the rows that turn the ops of layers into ONNX's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.training.files import PathLike, write_atomically

__all__ = ["export_onnx"]

Graph: TypeAlias = "tk.onnx.Graph"
Symbol: TypeAlias = "tk.onnx.Symbol"
Row: TypeAlias = "tk.onnx.Row"


def export_onnx(
    model: Module | Callable[..., Any],
    *example: Any,
    to: PathLike,
    varying: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Write what `model` computes in evaluation mode as an ONNX file. The model is not changed.

    Args:
        model: A Module, or a function of arrays.
        example: Arguments for one call. Each array or Tensor in them becomes an input of the file,
            named after its parameter. Other arguments are fixed at their values.
        to: The file to write. If the export fails, nothing is written.
        varying: For each input's name, the axes whose length may differ from the example's, as in
            `{"tokens": [0, 1]}`. By default, the first axis of each input may.

    Raises:
        ValueError: If the model does something that ONNX cannot. The message gives the op and
            your line.

    Examples:
        >>> import os, tempfile
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nn.export_onnx(model, np.zeros((1, 4), np.float32), to=f"{folder}/model.onnx")
        ...     os.listdir(folder)
        ['model.onnx']
    """
    owner = getattr(model, "__self__", model)  # a method, such as `model.encode`, has its Module
    modes, weights = {}, dict[str, tk.Tensor]()
    if isinstance(owner, Module):
        modes = {module: module.training for _, module in owner.named_modules()}
        weights = dict([*owner.named_parameters(), *owner.named_buffers()])
        owner.eval()
    try:
        converted = tk.onnx.convert(model, example, _ROWS, weights, varying)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    write_atomically({Path(to): converted.SerializeToString()})


def _all_as(graph: Graph, out: Symbol, *operands: Symbol) -> list[str]:
    return [graph.cast(x, out.dtype) for x in operands]


def _activation(kind: str, **attributes: str) -> Row:
    """`attributes` gives ONNX's name for each of the op's parameters."""

    def row(graph: Graph, out: Symbol, x: Symbol, **params: Any) -> str:
        renamed = {attributes[key]: value for key, value in params.items()}
        return graph.node(kind, *_all_as(graph, out, x), **renamed)

    return row


def _linear(graph: Graph, out: Symbol, *operands: Symbol) -> str:
    x, weight, *bias = _all_as(graph, out, *operands)
    if out.ndim == 2:
        return graph.node("Gemm", x, weight, *bias, transB=1)
    return graph.reduce("Add", [graph.node("MatMul", x, graph.node("Transpose", weight)), *bias])


def _pads(margins: Sequence[tuple[int, int]]) -> list[int]:
    return [before for before, _ in margins] + [after for _, after in margins]


def _convolution(kind: str) -> Row:
    def row(
        graph: Graph, out: Symbol, *operands: Symbol, margins: Any, groups: int, **steps: Any
    ) -> str:
        options = {"strides": steps["stride"], "dilations": steps["dilation"], "group": groups}
        if kind == "ConvTranspose":  # there, a negative margin lengthens the result
            options["output_padding"] = [max(-after, 0) for _, after in margins]
            margins = [(before, max(after, 0)) for before, after in margins]
        return graph.node(kind, *_all_as(graph, out, *operands), pads=_pads(margins), **options)

    return row


def _pooling(kind: str) -> Row:
    def row(
        graph: Graph, out: Symbol, x: Symbol, size: Any, margins: Any = (), **steps: Any
    ) -> str:
        options = {"kernel_shape": size, "strides": steps["stride"], "dilations": steps["dilation"]}
        # The -inf that was put around `x` is padding that ONNX can do itself.
        padded = x.operands[0] if x.op == "add" and any(map(any, margins)) else None
        if padded is not None and padded.op == "embed" and max(_pads(margins)) < min(size):
            x, options["pads"] = padded.operands[0], _pads(margins)
        return graph.node(kind, x, **options)

    return row


def _flat(graph: Graph, out: Symbol, x: Symbol) -> str:
    """A value for each channel, as a vector."""
    if x.op == "reshape" and x.operands[0].ndim == 1:
        return graph.cast(x.operands[0], out.dtype)
    return graph.reshape(graph.cast(x, out.dtype), [-1])


def _filled(graph: Graph, out: Symbol, shape: Sequence[Any], affine: list[str]) -> list[str]:
    """A weight and a bias, with ones and zeros for those that `affine` lacks."""
    return affine + [graph.constant(np.full(shape, n), out.dtype) for n in (1, 0)[len(affine) :]]


def _batch_norm(graph: Graph, out: Symbol, x: Symbol, *others: Symbol, eps: float) -> str:
    mean, variance, *affine = [_flat(graph, out, each) for each in others]
    operands = *_filled(graph, out, x.shape[1:2], affine), mean, variance
    return graph.node("BatchNormalization", graph.cast(x, out.dtype), *operands, epsilon=eps)


def _layer_norm(graph: Graph, out: Symbol, *operands: Symbol, axes: Any, eps: float) -> str:
    x, *affine = _all_as(graph, out, *operands)
    affine = _filled(graph, out, out.shape[axes[0] :], affine)
    return graph.node("LayerNormalization", x, *affine, axis=axes[0], epsilon=eps)


def _scaled(graph: Graph, name: str, affine: Sequence[str]) -> str:
    for kind, operand in zip(("Mul", "Add"), affine, strict=False):
        name = graph.node(kind, name, operand)
    return name


def _group_norm(graph: Graph, out: Symbol, *operands: Symbol, axes: Any, eps: float) -> str:
    """The operand is (N, groups, ...), so each group is one instance."""
    x, *affine = _all_as(graph, out, *operands)
    plain = _filled(graph, out, out.shape[1:2], [])
    return _scaled(graph, graph.node("InstanceNormalization", x, *plain, epsilon=eps), affine)


def _standardizing(centred: bool) -> Row:
    """For the normalisations that ONNX has no op for."""

    def row(graph: Graph, out: Symbol, *operands: Symbol, axes: Any, eps: float) -> str:
        x, *affine = _all_as(graph, out, *operands)
        if centred:
            x = graph.node("Sub", x, graph.node("ReduceMean", x, graph.integers(axes)))
        variance = graph.node("ReduceMean", graph.node("Mul", x, x), graph.integers(axes))
        spread = graph.node("Sqrt", graph.node("Add", variance, graph.constant(eps, out.dtype)))
        return _scaled(graph, graph.node("Div", x, spread), affine)

    return row


def _recurrent(kind: str, order: Sequence[int], states: int, **options: Any) -> Row:
    """`order` has the place of each of ONNX's gates among ours."""

    def row(
        graph: Graph, out: Symbol, projected: Symbol, weight: Symbol, *rest: Symbol, reverse: bool
    ) -> list[str] | None:
        if projected.op != "linear":
            return None
        size, first = out.shape[-1], graph.integers([0])
        rows = graph.integers([gate * size + row for gate in order for row in range(size)])

        def in_order(value: Symbol | None) -> str:
            """With ONNX's order of gates, and a first axis for the direction."""
            if value is None:
                return graph.constant(np.zeros((1, len(order) * size)), out.dtype)
            gathered = graph.node("Gather", graph.cast(value, out.dtype), rows)
            return graph.node("Unsqueeze", gathered, first)

        x, input_weight, *given = projected.operands
        biases = [in_order(bias) for bias in ((*given, None)[0], (*rest, None)[states])]
        start = [
            graph.node("Unsqueeze", each, first) for each in _all_as(graph, out, *rest[:states])
        ]
        hidden, *last = graph.node_with(
            1 + states,
            kind,
            *(graph.cast(x, out.dtype), in_order(input_weight), in_order(weight)),
            *(graph.node("Concat", *biases, axis=1), "", *start[::-1]),  # our state has h last
            hidden_size=size,
            direction="reverse" if reverse else "forward",
            **options,
        )
        squeezed = [graph.node("Squeeze", state, first) for state in last[::-1]]
        return [graph.node("Squeeze", hidden, graph.integers([1])), *squeezed]

    return row


_ROWS: dict[str, Row] = {
    "linear": _linear,
    "gelu": _activation("Gelu", approximate="approximate"),
    "elu": _activation("Elu", alpha="alpha"),
    "leaky_relu": _activation("LeakyRelu", slope="alpha"),
    "conv": _convolution("Conv"),
    "conv_transpose": _convolution("ConvTranspose"),
    "max_pool": _pooling("MaxPool"),
    "avg_pool": _pooling("AveragePool"),
    "batch_norm_eval": _batch_norm,
    "batch_norm": _standardizing(centred=True),
    "rms_norm": _standardizing(centred=False),
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "lstm": _recurrent("LSTM", (0, 3, 1, 2), states=2),
    "gru": _recurrent("GRU", (1, 0, 2), states=1, linear_before_reset=1),
    "rnn_tanh": _recurrent("RNN", (0,), states=1, activations=["Tanh"]),
    "rnn_relu": _recurrent("RNN", (0,), states=1, activations=["Relu"]),
}
