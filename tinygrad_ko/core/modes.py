"""Recording state. It lives in a context variable, so each thread and task has its own."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Generator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar, cast, overload

import numpy as np

from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.types import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class Mode:
    """The state inside one `using` block. It never changes: each block installs a new one."""

    __slots__ = (
        "block",
        "compiles",
        "differentiating",
        "frame",
        "observers",
        "previous",
        "records",
    )

    records: bool
    observers: tuple[Observer, ...]  # innermost first
    differentiating: bool  # inside `grad` or its kin
    compiles: bool  # whether large eager ops run as machine code
    block: using
    frame: FrameType | None  # of the function that the block stands in
    previous: Mode | None

    def entered(self, block: using, frame: FrameType | None) -> Mode:
        """The state inside `block`."""
        changes = block.changes
        if type(self) is Mode and not (frame and "records" in changes and _can_pause(frame)):
            mode = Mode()
            mode.records = changes.get("records", self.records)
        else:
            mode = _ModeWithGenerator()
        mode.observers = changes.get("observers", self.observers)
        mode.differentiating = changes.get("differentiating", self.differentiating)
        mode.compiles = changes.get("compiles", self.compiles)
        mode.block, mode.frame, mode.previous = block, frame, self
        return mode

    def left(self, block: using) -> Mode:
        """The state after the end of `block`, which a generator may reach out of turn."""
        if self.previous is None:
            return self
        if self.block is block:
            return self.previous
        return self.previous.left(block).entered(self.block, self.frame)


class _ModeWithGenerator(Mode):
    """A generator has a block open, which must not hold for its caller while it is paused."""

    __slots__ = ()

    @property
    def records(self) -> bool:  # type: ignore[override]
        """What the innermost block among the running functions says."""
        blocks: dict[FrameType | None, bool] = {}
        mode: Mode = self
        while mode.previous is not None:
            if "records" in mode.block.changes:
                blocks.setdefault(mode.frame, mode.block.changes["records"])
            mode = mode.previous
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame not in blocks:
            frame = frame.f_back
        if frame is not None:
            return blocks[frame]
        return next((says for at, says in blocks.items() if not (at and _can_pause(at))), True)


def _can_pause(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def _holder_of_block(frame: FrameType) -> FrameType:
    """Past other context managers, generators among them, which open a block for their caller."""
    while (caller := frame.f_back) is not None and (
        frame.f_code.co_name in _ENTERING
        or (_can_pause(frame) and caller.f_code.co_name in _ENTERING)
    ):
        frame = caller
    return frame


_ENTERING = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})
_PLAIN = Mode()
_PLAIN.records, _PLAIN.compiles, _PLAIN.differentiating = True, True, False
_PLAIN.observers, _PLAIN.previous = (), None
current_mode: ContextVar[Mode] = ContextVar("mode", default=_PLAIN)


class using:
    """A context manager and decorator that changes fields of the current `Mode`.

    It keeps no state of its own, so threads may share one.
    """

    def __init__(self, **changes: Any) -> None:
        self.changes = changes

    def __enter__(self) -> None:
        current_mode.set(current_mode.get().entered(self, _holder_of_block(sys._getframe(1))))

    def __exit__(self, *exception: object) -> None:
        current_mode.set(current_mode.get().left(self))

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
    """Record nothing for differentiation, in a `with` block or a decorated function.

    Use it for evaluation and for updating weights. It holds only in the present thread.

    >>> w = tk.ones(2, requires_grad=True)
    >>> with tk.no_grad():
    ...     w -= 0.5
    ...     print((2 * w).requires_grad)
    False
    """
    return using(records=False) if function is None else using(records=False)(function)


def enable_grad() -> using:
    """Record again inside `no_grad`."""
    return using(records=True)


def is_grad_enabled() -> bool:
    """Whether ops are being recorded for differentiation."""
    return current_mode.get().records


def is_traced() -> bool:
    """Whether `jit`, `vmap` or the like is following values, which it would lose as ndarrays."""
    observers = current_mode.get().observers
    return bool(observers) and any(observer.traces for observer in observers)


def observing(observer: Observer) -> using:
    """A `with` block that installs `observer` inside those that are installed already."""
    return using(observers=(observer, *current_mode.get().observers))


def live(mapping: Mapping[Any, Any], key: Any) -> Value:
    """The number `mapping[key]`, which a `jit` function reads anew at each call, at no cost.

    Any other number that changes is followed too, but by tracing the function again.
    """
    for observer in current_mode.get().observers:
        if (stand_in := observer.live(mapping, key)) is not None:
            return stand_in
    number = mapping[key]  # a NumPy scalar would promote float32 arrays to float64
    return number.item() if isinstance(number, np.generic) else number
