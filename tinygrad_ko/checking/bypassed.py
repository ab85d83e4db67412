"""Noticing a hand-written backward pass that `gradcheck` would not run, and so must not pass."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType
from typing import Any

import numpy as np

from tinygrad_ko.checking.recorded import Recorded, gradients_by_node, leaves_at
from tinygrad_ko.checking.searching import reachable
from tinygrad_ko.checking.snapshot import Snapshot
from tinygrad_ko.checking.torch_layers import is_torch


def bypassed_backward(f: Callable[..., Any], args: Sequence[Any]) -> FunctionType | None:
    """A backward function that autodiff of `f(*args)` never calls, though it calls its forward."""
    objects = reachable([f, args])
    pairs = [pair for pair in map(_passes_of, objects) if pair is not None]
    if not pairs:
        return None
    state = Snapshot(x for x in objects if _passes_of(type(x)) and not hasattr(x, "parameters"))
    ran: set[CodeType] = set()
    completed = False

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            ran.add(frame.f_code)

    profiler: Any = sys.getprofile()
    sys.setprofile(note)
    try:
        with suppress(Exception):
            function = Recorded(f, args)
            leaves = leaves_at(function.values)
            output = function(leaves)
            gradients_by_node(leaves, output, np.ones(output.shape))
            completed = output.requires_grad
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        getattr(profiler, "enable", bool)()  # cProfile is resumed by a method of its own
        state.restore()
    # Where no gradient came out, gradcheck passes nothing, and its own report says more.
    called = getattr(f, "__func__", f)
    for forward, backward in pairs:
        overrides = (other for same, other in pairs if same is forward)
        is_bypassed = forward.__code__ in ran and ran.isdisjoint(x.__code__ for x in overrides)
        if is_bypassed and (completed or forward is called):
            return backward
    return None


def _passes_of(item: Any) -> tuple[FunctionType, FunctionType] | None:
    """The two methods of a class, or `name_forward` and the `name_backward` beside it."""
    forward: Any = None
    backward: Any = None
    if isinstance(item, type):
        if inspect.ismethod(getattr(item, "apply", None)) and not is_torch(item, []):
            return None  # an autograd Function of ours, whose backward is the rule of its op
        forward, backward = getattr(item, "forward", None), getattr(item, "backward", None)
    elif isinstance(item, FunctionType) and item.__name__.endswith("_forward"):
        name = item.__name__.removesuffix("forward") + "backward"
        forward, backward = item, item.__globals__.get(name)
    are_functions = isinstance(forward, FunctionType) and isinstance(backward, FunctionType)
    return (forward, backward) if are_functions else None
