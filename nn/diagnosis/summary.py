"""A table of a model's modules, with their output shapes and parameter counts."""

from __future__ import annotations

import io
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.training import TwoLayerNet


@dataclass(frozen=True)
class Row:
    """One module. Its parameters include those of the modules inside it."""

    name: str
    level: int
    kind: str
    #: The shapes of the arrays that its first call returned; empty if it was never called.
    shapes: list[tk.Shape]
    calls: int
    parameters: int


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. In the totals, a tied parameter counts once."""

    rows: list[Row]
    parameters: int
    trainable: int
    nbytes: int

    def __repr__(self) -> str:
        from rich import box, console, filesize, table, text

        # In ASCII, which every encoding can print.
        rule = box.Box(str(box.SIMPLE_HEAD).replace("\u2500", "-"), ascii=True)
        grid = table.Table("module", "type", box=rule, show_edge=False, pad_edge=False)
        called = any(row.calls for row in self.rows)
        if called:
            grid.add_column("output")
        grid.add_column("parameters", justify="right")
        for row in self.rows:
            output = ", ".join(map(str, row.shapes)) + f" x{row.calls}" * (row.calls > 1)
            cells = ["  " * row.level + row.name, row.kind, *[output or "-"] * called]
            grid.add_row(*map(text.Text, cells), f"{row.parameters:,}")
        page = io.StringIO()
        console.Console(file=page, width=1000, color_system=None, force_jupyter=False).print(grid)
        total = f"{self.parameters:,} parameters, {self.trainable:,} trainable"
        lines = [line.rstrip() for line in page.getvalue().splitlines()]
        return "\n".join([*lines, f"{total}, {filesize.decimal(self.nbytes)}"])


def summary(model: Module | TwoLayerNet, *args: Any, depth: int | None = None) -> Summary:
    """List the modules of `model`, down to `depth` levels, with their parameter counts.

    Given `args`, it also calls the model for the output shapes. That call leaves running
    statistics and the random state as they were.

    >>> print(nn.summary(nn.Sequential(nn.Linear(4, 3)), tk.ones(8, 4)))
    module ...
    15 parameters, 15 trainable, ...
    """
    model = model.as_module() if isinstance(model, TwoLayerNet) else model
    outputs: dict[int, list[list[tk.Shape]]] = defaultdict(list)

    def note(module: Module, inputs: Any, output: Any) -> None:
        leaves = tk.trees.flatten(output)[0]
        outputs[id(module)].append([x.shape for x in leaves if hasattr(x, "shape")])

    if args:
        with ExitStack() as hooks, tk.dry_run():
            for _, module in model.named_modules():
                hooks.callback(module.register_forward_hook(note).remove)
            model(*(tk.as_tensor(x) if isinstance(x, np.ndarray) else x for x in args))

    rows: list[Row] = []
    enclosing: list[str] = []  # a list of modules adds a dot to a path, but no level
    for path, module in model.named_modules():
        enclosing = [outer for outer in enclosing if not outer or path.startswith(outer + ".")]
        calls, count = outputs[id(module)], sum(p.size for p in module.parameters())
        shapes, kind = calls[0] if calls else [], type(module).__name__
        rows.append(Row(path or "(model)", len(enclosing), kind, shapes, len(calls), count))
        enclosing.append(path)
    parameters = list(model.parameters())
    return Summary(
        [row for row in rows if depth is None or row.level <= depth],
        sum(p.size for p in parameters),
        sum(p.size for p in parameters if p.requires_grad),
        sum(p.size * p.dtype.itemsize for p in parameters),
    )
