"""What the page's panel says about a box or a group, as plain data."""

from __future__ import annotations

import itertools
from typing import Any

from tinygrad_ko.diagrams import wording
from tinygrad_ko.diagrams.labelling import call_text, source_text
from tinygrad_ko.diagrams.page.costs import flops
from tinygrad_ko.diagrams.statistics import Statistics
from tinygrad_ko.diagrams.steps import Kind, Record, Trace
from tinygrad_ko.diagrams.wording import MAX_NOTE, printable

_MAX_NUMBERS, _MAX_COLUMNS = 48, 6  # beyond these, a histogram stands for the numbers
_MAX_LISTED = 4


class Panels:
    """The panels of one trace. Each array is described once, and referred to by its number."""

    def __init__(self, trace: Trace, arrays: list[dict[str, Any]]) -> None:
        self._trace, self._arrays = trace, arrays
        self._numbers: dict[Statistics, int] = {}
        ops = trace.ops
        # The results of one op share its equation, and count once.
        repeated = (i > 0 and op.equation is ops[i - 1].equation for i, op in enumerate(ops))
        costs = (0 if again else flops(op) for op, again in zip(ops, repeated, strict=True))
        self._flops_before = [0, *itertools.accumulate(costs)]

    def flops(self, ops: range) -> int:
        """Of the forward computation of `ops`."""
        return self._flops_before[ops.stop] - self._flops_before[ops.start] if ops else 0

    def of_ops(self, title: str, ops: range, results: list[Record], module: Any) -> dict[str, Any]:
        """The panel of one op, or of a module, a function or a repeat."""
        records = self._trace.ops[ops.start : ops.stop]
        outside = dict.fromkeys(x for op in records for x in op.inputs if x.index < ops.start)
        parameters = sum(x.values.size for x in outside if x.kind is Kind.PARAMETER)
        inputs = [x for x in outside if x.kind in (Kind.INPUT, Kind.OP) or len(records) == 1]
        is_one_op = records[0].equation is records[-1].equation
        facts = {
            "op": call_text(records[0]) if is_one_op else "",
            "ops": "" if is_one_op else f"{len(records):,}",
            "class": type(module).__name__ if module is not None else "",
            "settings": getattr(module, "extra_repr", str)(),
            "input shapes": _shapes(inputs),
            "output shapes": _shapes(results),
            "parameters": f"{parameters:,}",
            "FLOPs": f"{self.flops(ops):,}",
            "source": source_text(records[0]),
        }
        return self._panel(title, facts, results)

    def of_value(self, title: str, record: Record, kind: Kind) -> dict[str, Any]:
        """The panel of an input, a parameter, a constant or an output."""
        facts = {"kind": kind.value, "name": record.name or "", "shape": _shapes([record])}
        if kind is Kind.PARAMETER:
            facts["parameters"] = f"{record.values.size:,}"
        return self._panel(title, facts, [record])

    def _panel(self, title: str, facts: dict[str, str], records: list[Record]) -> dict[str, Any]:
        arrays = []
        for number, record in enumerate(records[:_MAX_LISTED], 1):
            suffix = f" {number}" * (len(records) > 1)
            arrays.append([f"Value{suffix}", self._number_of(record.values)])
            if record.grads is not None:
                arrays.append([f"Gradient{suffix}", self._number_of(record.grads)])
        rows = [[word, printable(text, MAX_NOTE)] for word, text in facts.items() if text]
        return {"title": title, "facts": rows, "arrays": arrays}

    def _number_of(self, values: Statistics) -> int:
        if values not in self._numbers:
            self._numbers[values] = len(self._arrays)
            self._arrays.append(_described(values))
        return self._numbers[values]


def _shapes(records: list[Record]) -> str:
    shapes = [wording.shape_text(x.value) for x in records[:_MAX_LISTED]]
    return ", ".join(shapes + ["…"] * (len(records) > _MAX_LISTED))


def _described(values: Statistics) -> dict[str, Any]:
    description: dict[str, Any] = {"text": wording.account(values)}
    if values.array is None or values.size == 1:
        return description
    if values.size <= _MAX_NUMBERS and values.shape[-1] <= _MAX_COLUMNS:
        return description | {"rows": wording.rows(values)}
    if values.low == values.high:
        return description
    ends = [wording.number(values.low), wording.number(values.high)]
    return description | {"bars": values.histogram(), "ends": ends}
