"""`Observer`: the events by which transforms and tools follow what happens to Tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.types import Array, Params, Value

if TYPE_CHECKING:
    from tinygrad_ko.core.op import Op
    from tinygrad_ko.core.tensor import Tensor


class Observer:
    """Sees everything that happens to Tensors while it is installed with `observing`.

    `jit`, `vmap` and the anomaly detector are observers. Each event goes to every installed one,
    innermost first. No array is changed in place meanwhile, so the identity of a Tensor's array
    stands for its value.
    """

    #: Whether values must stay Tensors to be followed. False for one that only looks on.
    traces = True
    #: Whether it replays on other values, so that `cond` and `while_loop` must show it every path.
    needs_every_path = False
    #: Whether this is one of `jit`'s trial runs.
    is_trial = False

    def prepare(
        self, op: Op, operands: Sequence[Value], params: Params
    ) -> tuple[Sequence[Value], Params]:
        """An op is about to run. Gives the operands and the parameters to run it with."""
        return operands, params

    def compute(self, op: Op, operands: Sequence[Value], params: Params) -> Any:
        """What to take in place of the kernel's result, or None to have the kernel run."""
        return None

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        """An op has run. The caller gets what `results` holds afterwards."""

    def attached(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        """`results`, computed some other way, have been recorded as those of `op`."""

    def create(self, tensor: Tensor) -> None:
        """The program has called `Tensor(...)`."""

    def converted(self, tensor: Tensor) -> None:
        """`as_tensor` has made `tensor` from an ndarray or a number."""

    def read(self, tensor: Tensor, how: str) -> None:
        """Python is about to see the numbers in `tensor`; `how` is the user's spelling."""

    def decide(self, tensor: Tensor, convert: Callable[[Array], int], how: str) -> None:
        """A `read` in which Python learns only one truth value or index: what `convert` gives."""
        self.read(tensor, how)

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        """`tensor` is about to take the numbers of `value`."""

    def read_grad(self, tensor: Tensor) -> None:
        """`tensor.grad` is about to be read."""

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        """`tensor.grad` is about to be set."""

    def pulling(self, node: Node) -> None:
        """The reverse sweep is about to run the rules of `node`."""

    def pulled(self, node: Node, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
        """The reverse sweep has run the rules of `node`."""

    def live(self, mapping: Mapping[Any, Any], key: Any) -> Value:
        """What to take in place of the number that `tk.live` reads, if anything."""
        return None

    def example_indices(self) -> list[Tensor]:
        """Inside `vmap`, the number of the example, so that each draws its own random numbers."""
        return []
