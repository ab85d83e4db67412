"""Recording state. It lives in a context variable, so each thread and task has its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

import numpy as np

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.types import Value

if TYPE_CHECKING:
    from tinygrad_ko.core.op import Op
    from tinygrad_ko.core.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


class Observer:
    """Sees everything that happens to Tensors while it is installed with `observing`.

    `jit`, `vmap` and the anomaly detector are observers. They nest: each method passes the event
    on to the enclosing observer. Arrays are never changed in place while one is installed, so
    the identity of `tensor._array` stands for a value.
    """

    outer: Observer | None = None
    #: Whether values must stay Tensors to be followed. False for one that only looks on.
    traces = True

    def apply(self, op: Op, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        """Run an op, of which at least one operand is a Tensor."""
        token = current_mode.set(current_mode.get().replace(observer=self.outer))
        try:
            result: Tensor = op(*operands, **params)
        finally:
            current_mode.reset(token)
        return result

    def attached(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], result: Tensor
    ) -> None:
        """`result`, computed some other way, has been recorded as that of `op`."""
        if self.outer is not None:
            self.outer.attached(op, operands, params, result)

    def create(self, tensor: Tensor) -> None:
        """The program has called `Tensor(...)`."""
        if self.outer is not None:
            self.outer.create(tensor)

    def converted(self, tensor: Tensor) -> None:
        """`as_tensor` has made `tensor` from an ndarray or a number."""
        if self.outer is not None:
            self.outer.converted(tensor)

    def read(self, tensor: Tensor, how: str) -> None:
        """Python is about to see the numbers in `tensor`; `how` is the user's spelling."""
        if self.outer is not None:
            self.outer.read(tensor, how)

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        """`tensor` is about to take the numbers of `value`."""
        if self.outer is not None:
            self.outer.write(tensor, value, in_place)

    def read_grad(self, tensor: Tensor) -> None:
        """`tensor.grad` is about to be read."""
        if self.outer is not None:
            self.outer.read_grad(tensor)

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        """`tensor.grad` is about to be set."""
        if self.outer is not None:
            self.outer.write_grad(tensor, grad)

    def pulled(self, node: Node, grad: Tensor, input_grads: Sequence[Tensor | None]) -> None:
        """The reverse sweep has run the rules of `node`."""
        if self.outer is not None:
            self.outer.pulled(node, grad, input_grads)

    def live(self, mapping: Mapping[Any, Any], key: Any) -> Value:
        """See `live`."""
        return _weakly_typed(mapping[key]) if self.outer is None else self.outer.live(mapping, key)

    def example_indices(self) -> list[Tensor]:
        """The example's number in each enclosing `vmap`, so that each draws its own randoms."""
        return [] if self.outer is None else self.outer.example_indices()


@dataclass(slots=True, eq=False)
class Mode:
    """Never changed once installed: `using` installs a changed copy."""

    records: bool = True
    observer: Observer | None = None
    differentiating: bool = False  # inside `grad` or its kin
    previous: Mode | None = None  # what the end of a `using` block goes back to

    def replace(self, **changes: Any) -> Mode:
        mode = Mode(self.records, self.observer, self.differentiating, self)
        for name, value in changes.items():
            setattr(mode, name, value)
        return mode


_PLAIN = Mode()
current_mode: ContextVar[Mode] = ContextVar("mode", default=_PLAIN)


class using:
    """A context manager and decorator that changes fields of the current `Mode`.

    It keeps no state of its own, so threads may share one.
    """

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        current_mode.set(current_mode.get().replace(**self._changes))

    def __exit__(self, *exception: object) -> None:
        current_mode.set(current_mode.get().previous or _PLAIN)

    def __call__(self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_and_wait(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:  # the caller's own mode holds between the items
                try:
                    with self:
                        item = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield item)
                except BaseException as error:
                    resume, sent = generator.throw, error

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = iterate
        elif inspect.iscoroutinefunction(function):
            wrapper = call_and_wait
        return cast(Function, functools.wraps(function)(wrapper))


@overload
def no_grad() -> using: ...
@overload
def no_grad(function: Function, /) -> Function: ...
def no_grad(function: Any = None, /) -> Any:
    """Record nothing for differentiation, in a `with` block or a decorated function."""
    return using(records=False) if function is None else using(records=False)(function)


def enable_grad() -> using:
    """Record again inside `no_grad`."""
    return using(records=True)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded for differentiation."""
    return current_mode.get().records


def is_traced() -> bool:
    """Whether `jit`, `vmap` or the like is following values, which it would lose as ndarrays."""
    observer = current_mode.get().observer
    while observer is not None and not observer.traces:
        observer = observer.outer
    return observer is not None


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Install `observer` inside whichever is installed already."""
    observer.outer = current_mode.get().observer
    with using(observer=observer):
        yield


def live(mapping: Mapping[Any, Any], key: Any) -> Value:
    """The number `mapping[key]`, which a `jit` function reads anew at each call, at no cost.

    Any other number that changes is followed too, but by tracing the function again.
    """
    observer = current_mode.get().observer
    return _weakly_typed(mapping[key]) if observer is None else observer.live(mapping, key)


def _weakly_typed(number: Any) -> Any:
    """A NumPy scalar as a Python number, so that it promotes no float32 array to float64."""
    return number.item() if isinstance(number, np.generic) else number
