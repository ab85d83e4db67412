"""What each line of a function can read by name, according to its bytecode."""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_PADDING = frozenset({"EXTENDED_ARG", "PRECALL", "NOP", "NOT_TAKEN"})
_GLOBAL_NAMES = frozenset({"LOAD_NAME", "STORE_NAME", "DELETE_NAME"})  # in the body of a class


class Path(NamedTuple):
    """`root.a.b`. The scope of the root is "global", "local" or "constant"."""

    scope: str
    root: Any
    attributes: tuple[str, ...] = ()


class GlobalUse(NamedTuple):
    """A global with the attributes that follow it. An argument that is no `Path` is None."""

    path: Path
    arguments: tuple[Path | None, ...] | None  # None unless this is plainly a call


@dataclass
class Line:
    """The names on one line."""

    globals: list[GlobalUse] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)  # from a local variable to an attribute
    attributes: set[str] = field(default_factory=set)  # those of other expressions
    cells: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)  # local variables
    imports: list[tuple[str, int]] = field(default_factory=list)  # with the number of dots
    #: The objects of which any attribute may be read. None is one that has no `Path`.
    opened: list[Path | None] = field(default_factory=list)
    compares_identity: bool = False  # by `is`, and not with a constant
    compares_or_formats: bool = False  # by `==`, `in` or an f-string, and not with a constant


class _Step(NamedTuple):
    """An instruction, in terms that every version of Python shares."""

    kind: str
    value: Any
    pushes: int  # less what it pops
    line: int | None
    is_target: bool


@functools.lru_cache(maxsize=4096)
def lines_of(code: CodeType, file: str) -> dict[int | None, Line]:
    """By line number. `file` is for the cache, as equal code may stand in several."""
    steps, lines = _steps(code), defaultdict[int | None, Line](Line)
    index = 0
    while index < len(steps):
        step, line = steps[index], lines[steps[index].line]
        path, end = _path_at(steps, index)
        if path is not None:
            if step.kind == "global":
                line.globals.append(GlobalUse(path, _arguments(steps, end)))
            elif step.kind == "constant":
                line.attributes.update(path.attributes)
            elif path.attributes:
                line.paths.append(path)
            if "__dict__" in path.attributes:
                owner = path.attributes[: path.attributes.index("__dict__")]
                line.opened.append(path._replace(attributes=owner))
        if step.kind in ("attribute", "name"):
            line.attributes.add(step.value)
        if step.kind == "match" or (step.kind == "attribute" and step.value == "__dict__"):
            line.opened.append(None)
        if step.kind in ("cell", "store cell"):
            line.cells.add(step.value)
        if step.kind in ("store local", "store cell"):
            line.assigned.add(step.value)
        if step.kind == "import":
            line.imports.append((step.value, steps[index - 2].value))
        if steps[index - 1].kind != "constant":
            line.compares_identity |= step.kind == "is"
            line.compares_or_formats |= step.kind == "compare or format"
        index = end
    return dict(lines)


def _steps(code: CodeType) -> list[_Step]:
    steps, is_target = [], False
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        is_target |= instruction.is_jump_target
        if name in _PADDING:
            continue
        line = instruction.positions and instruction.positions.lineno
        if "FAST" in name:  # one instruction may load or store two variables
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            for verb, variable in zip(verbs, value if len(verbs) > 1 else [value], strict=True):
                kind, pushes = ("local", 1) if verb == "LOAD" else ("store local", -1)
                steps.append(_Step(kind, variable, pushes, line, is_target))
                is_target = False
            continue
        pushes = dis.stack_effect(instruction.opcode, instruction.arg)
        pushes = -1 - value if name == "CALL" else pushes
        steps.append(_Step(_kind(instruction), value, pushes, line, is_target))
        is_target = False
    return steps


def _kind(instruction: dis.Instruction) -> str:
    name = instruction.opname
    if name == "IMPORT_NAME":
        return "import"
    if instruction.opcode in dis.hasname:
        if "GLOBAL" in name or name in _GLOBAL_NAMES:
            return "global"
        return "attribute" if name in ("LOAD_ATTR", "LOAD_METHOD") else "name"
    if "DEREF" in name:
        return "cell" if name.startswith("LOAD") else "store cell"
    if name in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
        return "constant"
    is_equality = name == "COMPARE_OP" and instruction.argval in ("==", "!=")
    if is_equality or name == "CONTAINS_OP" or name.startswith("FORMAT_"):
        return "compare or format"
    if instruction.opcode in _JUMPS:
        return "jump"
    kinds = {"CALL": "call", "PUSH_NULL": "null", "IS_OP": "is", "MATCH_CLASS": "match"}
    return kinds.get(name, "other")


def _path_at(steps: list[_Step], start: int) -> tuple[Path | None, int]:
    """The path that begins with this step, if one does, and the position after it."""
    first, end = steps[start], start + 1
    if first.kind not in ("global", "local", "cell", "constant"):
        return None, end
    while end < len(steps) and steps[end].kind == "attribute" and not steps[end].is_target:
        end += 1
    attributes = tuple([step.value for step in steps[start + 1 : end]])
    return Path("local" if first.kind == "cell" else first.kind, first.value, attributes), end


def _arguments(steps: list[_Step], start: int) -> tuple[Path | None, ...] | None:
    """The arguments with which the value that was loaded just before `start` is called."""
    start += start < len(steps) and steps[start].kind == "null"
    ends: list[int] = []  # for each value on the stack, the position after the step that made it
    for index in range(start, len(steps)):
        step = steps[index]
        if step.kind == "call" and step.value == len(ends):
            paths = [_path_at(steps, first) for first in [start, *ends][:-1]]
            pairs = zip(paths, ends, strict=True)
            return tuple([path if end == wanted else None for (path, end), wanted in pairs])
        depth = len(ends) + step.pushes
        if depth <= 0 or step.kind == "jump" or step.is_target:
            break
        ends[depth - 1 :] = []
        ends += [index + 1] * (depth - len(ends))
    return None
