"""`detect_anomaly`: find the op that first made a NaN or an infinity that matters.

When `sqrt` makes a NaN, nobody knows yet whether `where` will discard it. So values that are not
finite are only noted. The error comes once one of them is differentiated, read, stored, or left
over at the end; a single bad element is then followed back to its source.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_ko.checking.blame import NonFinite, is_finite, source_of_element
from tinygrad_ko.checking.report import Details, laid_out
from tinygrad_ko.checking.rules import runs_again
from tinygrad_ko.core.cuts import Reading
from tinygrad_ko.core.modes import observing, using
from tinygrad_ko.core.node import Node, ResultNode
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import current_origin
from tinygrad_ko.core.tensor import Tensor, raw, wrap
from tinygrad_ko.core.types import Array, Value


class AnomalyError(FloatingPointError, RuntimeError):
    """A NaN or an unintended infinity. `tk.draw(error)` shows the op that made it in red.

    Attributes:
        headline: The first line of the message.
        op: The name of the op that made the value.
        node: The graph node of that op.
        output: The last Tensor that was computed from `node`.

    Examples:
        >>> try:
        ...     with tk.detect_anomaly():
        ...         tk.sqrt(tk.Tensor(0.0, requires_grad=True)).backward()
        ... except tk.AnomalyError as error:
        ...     print(error.op)
        sqrt
    """

    def __init__(self, headline: str, details: Details, node: Node, output: Tensor) -> None:
        super().__init__(laid_out(headline, details))
        self.headline, self.details = headline, details
        self.node = node
        self.output = output
        self.op = None if node.op is None else node.op.name

    def __reduce__(self) -> tuple[Any, ...]:
        return FloatingPointError, self.args  # the graph does not travel between processes


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Raise `AnomalyError` for the op that first made a NaN or an infinity, forward or backward.

    A mask of -inf and a branch that `where` does not choose are no anomalies. Inside the block,
    `jit` functions run eagerly.

    Examples:
        >>> try:
        ...     with tk.detect_anomaly():
        ...         tk.log(tk.Tensor([1.0, -1.0])).sum().item()
        ... except tk.AnomalyError as error:
        ...     print(error.headline)
        log made NaN in the forward pass.
    """
    detector = _Detector()
    with observing(detector), using(compiles=False), np.errstate(all="ignore"):
        yield
    detector.finish()


class _Detector(Observer):
    traces = False

    def __init__(self) -> None:
        self._non_finite: dict[int, NonFinite] = {}  # by the identity of their living arrays
        self._unused: dict[NonFinite, None] = {}  # no op has taken these further
        self._pulling: list[Node] = []  # whose rules are running, outermost first

    def recorded(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], results: list[Tensor]
    ) -> None:
        parents = [self._non_finite.get(id(raw(x))) for x in operands]
        for result in results:
            # A comparison or an argmax does not dispose of a NaN: it turns it into a wrong answer.
            if result.dtype.kind in "fc":
                for parent in filter(None, parents):
                    self._unused.pop(parent, None)
            if not is_finite(result._array):
                self._note(op, operands, params, results, result, parents)

    def _note(
        self,
        op: Op,
        operands: Sequence[Value],
        params: dict[str, Any],
        results: list[Tensor],
        result: Tensor,
        parents: list[NonFinite | None],
    ) -> None:
        # A node of our own: the real one may not exist, or may be released before it is needed.
        inputs = [
            parent.node if parent else getattr(x, "_node", None)
            for parent, x in zip(parents, operands, strict=True)
        ]
        args = [x.copy() if isinstance(x, np.ndarray) else raw(x) for x in operands]
        kind = ResultNode if op.has_several_results else Node
        node = kind(op, inputs, args, params, result._array.copy(), *current_origin())
        if type(node) is ResultNode:
            node.index = [x is result for x in results].index(True)
            node.values = tuple([x._array.copy() for x in results])
            node.siblings = [None] * len(results)
        node.requires_grad = result.requires_grad
        bad_result = NonFinite(node, parents, self._pulling[-1] if self._pulling else None)
        self._remember(result._array, bad_result)
        if bad_result.rule_of is None:
            self._unused[bad_result] = None

    def _remember(self, array: Array, bad_result: NonFinite) -> None:
        self._non_finite[id(array)] = bad_result
        weakref.finalize(array, self._non_finite.pop, id(array), None)

    def pulling(self, node: Node) -> None:
        self._pulling.append(node)

    def pulled(self, node: Node, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
        if self._pulling and self._pulling[-1] is node:
            self._pulling.pop()
        if not is_finite(node.value):
            used = ~np.isfinite(node.value) & (grad._array != 0)
            self._raise_for(self._non_finite.get(id(node.value)), used, strict=node.value.size == 1)
        self._unused.pop(self._non_finite.get(id(grad._array)), None)  # type: ignore[arg-type]
        for array in map(raw, input_grads):
            if array is not None and not is_finite(array):
                if id(array) not in self._non_finite:  # from a rule that works on ndarrays
                    made = Node(None, [], [], {}, np.array(array))
                    self._remember(np.asarray(array), NonFinite(made, [], node))
                if id(array) in self._non_finite:
                    self._unused[self._non_finite[id(array)]] = None

    def read(self, tensor: Tensor, how: str) -> None:
        if how not in (Reading.PRINT, Reading.FORMAT):  # that is how one looks for a NaN
            self._raise_for(self._non_finite.get(id(tensor._array)))

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        if tensor.requires_grad and tensor.is_leaf:
            self._raise_for(self._non_finite.get(id(value._array)), strict=True)

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if grad is not None and tensor.is_leaf:
            self._raise_for(self._non_finite.get(id(grad._array)), strict=True)

    def finish(self) -> None:
        """Raise for whatever bad value was left over."""
        for bad_result in list(self._unused):
            self._raise_for(bad_result)

    def _raise_for(
        self, bad_result: NonFinite | None, among: Array | None = None, strict: bool = False
    ) -> None:
        """Raise for `bad_result`, unless it is a mask from the user and `strict` is false."""
        if bad_result is None:
            return
        value = bad_result.node.value
        bad = ~np.isfinite(value) if among is None else among
        nans = np.flatnonzero(bad & np.isnan(value))
        elements = nans if nans.size else np.flatnonzero(bad)
        sample = elements[:: elements.size // 8 + 1].tolist()
        with using(observers=()), np.errstate(all="ignore"):
            sources = [source_of_element(bad_result, element, strict) for element in sample]
        first = min(filter(None, sources), key=lambda x: x.bad_result.node.serial, default=None)
        if first is None:
            self._unused.pop(bad_result, None)
            return
        node = first.bad_result.rule_of or first.bad_result.node
        if first.bad_result.rule_of and node.op is not None and runs_again(node.op):
            # Its rule repeats the forward pass, where the value may have been made first.
            self._raise_for(self._non_finite.get(id(node.value)))
        self._unused.clear()
        end = node if bad_result.rule_of else bad_result.node
        output = wrap(
            end.value if type(end.value) is np.ndarray else np.zeros(end.value.shape), end
        )
        raise AnomalyError(*first.explain(), node, output)
