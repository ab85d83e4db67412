"""When turning a Tensor into plain numbers would lose a gradient without a word."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from types import FrameType

from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.node import Node

_allowed = ContextVar("cuts_allowed", default=False)


class Reading(StrEnum):
    """The ways to read a Tensor that observers tell apart. None of them can carry a gradient."""

    PRINT = "printing it"
    FORMAT = "formatting it"
    BOOL = "`if`, `while` or bool()"
    INT = "int()"


@contextmanager
def cuts_allowed() -> Iterator[None]:
    """For callers that want values alone from a function that may record all the same."""
    token = _allowed.set(True)
    try:
        yield
    finally:
        _allowed.reset(token)


def is_live(node: Node | None) -> bool:
    """Whether a gradient that arrives at `node` could still reach a leaf."""
    if node is None or not current_mode.get().records or _allowed.get():
        return False
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.requires_grad and not node.released:
            if node.op is None:
                return True
            parents = {parent for parent in node.inputs if parent is not None} - seen
            seen |= parents
            pending += parents
    return False


def is_formatting(frame: FrameType) -> bool:
    """Whether `frame` is running `text % values`, which asks for a float only to print it."""
    instructions = dis.get_instructions(frame.f_code)
    return any(
        each.offset == frame.f_lasti and each.opname == "BINARY_OP" and "%" in each.argrepr
        for each in instructions
    )
