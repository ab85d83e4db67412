"""The computation as diagrams see it: `Step`s, which are nested in `Frame`s."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.origin import Scope
from tinygrad_ko.diagrams.statistics import Statistics
from tinygrad_ko.program.ir import Equation


class Kind(Enum):
    """What a box stands for. The value is its word in the legend."""

    INPUT = "input"
    PARAMETER = "parameter"
    CONSTANT = "constant"
    OP = "op"
    MODULE = "module"
    SUMMARY = "summary"
    RESULT = "result"  # a value that leaves a closed frame: a wire without a box
    JOIN = "join"  # where a repeat takes a value from outside at first, and later its own
    OUTPUT = "output"


#: The `index` of inputs, parameters and constants, which have no place in the order of execution.
LEAF = -1


class Call(Scope):
    """One call of a library function, or of an op with several results. `module` is its name."""

    __slots__ = ("is_op",)

    def __init__(self, name: str, parent: Scope | None, is_op: bool = False) -> None:
        super().__init__(name, parent)
        self.is_op = is_op


@dataclass(slots=True, eq=False)
class Record:
    """What is known of one variable of the Program. It is the same in every picture."""

    kind: Kind
    value: Any  # an array, or `Released`
    node: Node | None = None
    name: str | None = None
    grad: Any = None
    equation: Equation | None = None  # None for an input, a parameter or a constant
    inputs: Sequence[Record] = ()  # one for each of the equation's variables
    scope: Scope | None = None
    index: int = LEAF
    #: Of a chain of reshapes and the like that ends here, the earlier ones, whose inputs this has.
    earlier: Sequence[Record] = ()
    uses: int = 0  # as an operand of an op that has a gradient, or as an output
    last_use: int = LEAF
    backward: bool = False  # computed by a gradient rule
    blamed: bool = False
    is_random: bool = False
    fusion: Any = None  # its entry in what `jit` explains
    _values: Statistics | None = None
    _grads: Statistics | None = None

    @property
    def values(self) -> Statistics:
        self._values = self._values or Statistics(self.value)
        return self._values

    @property
    def grads(self) -> Statistics | None:
        if self._grads is None and self.grad is not None:
            self._grads = Statistics(self.grad)
        return self._grads


@dataclass(slots=True, eq=False)
class Step:
    """The place of a record, or of a closed frame, in one picture."""

    kind: Kind
    record: Record | None
    index: int = LEAF
    inputs: Sequence[Step] = ()
    backward: bool = False
    blamed: bool = False
    closed: Frame | None = None  # what a module or a summary hides
    repeats: Sequence[Step] = ()  # the later steps that this one stands for
    loops: Sequence[Step] = ()  # what a join takes from earlier rounds
    merged: Step | None = None  # the step that stands for this one

    @property
    def shown(self) -> Step:
        """The step that is drawn in this one's place."""
        step = self
        while step.merged is not None:
            step = step.merged
        return step

    @property
    def ops(self) -> range:
        """Which of the trace's ops it is; in a repeat, those of the first round."""
        if self.closed is not None:
            return self.closed.ops
        return range(self.index, self.index + (self.kind is Kind.OP))

    def sources(self) -> list[Step]:
        """The drawn steps that feed this one, each once."""
        return list(dict.fromkeys(source.shown for source in self.inputs))

    def absorb(self, others: Iterable[Step]) -> None:
        """Stand for `others` too."""
        repeats = list(self.repeats)
        for other in others:
            other.merged = self
            repeats.append(other)
            repeats += other.repeats
        self.repeats = repeats

    def sample(self, count: int) -> list[Record]:
        """The records of at most `count` of the rounds that it stands for."""
        return [x.record for x in evenly([self, *self.repeats], count) if x.record]


@dataclass(slots=True, eq=False)
class Frame:
    """Consecutive steps: a call of a module or library function, a repeat, or the whole."""

    items: list[Step | Frame]
    ops: range  # of the trace
    scope: Scope | None = None
    depth: int = 0  # how many calls it is inside, itself included
    path: str = ""  # of a module, such as `encoder.0`
    names: list[str] = field(default_factory=list)  # of the module, and of those it stands for
    rounds: Sequence[range] = ()  # of a repeat

    @property
    def function(self) -> str | None:
        """The name of the library function or op, if this is a call of one."""
        return self.scope.module if type(self.scope) is Call else None

    @property
    def module(self) -> Any:
        """The module, if this is a call of one."""
        return None if self.scope is None or self.function else self.scope.module

    @property
    def is_op(self) -> bool:
        """Whether its steps are the results of one op."""
        return type(self.scope) is Call and self.scope.is_op


def evenly(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` of `items`, evenly spread from the first to the last."""
    count = min(len(items), count)
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def ops_of(items: Sequence[Step | Frame]) -> range:
    """Which of the trace's ops consecutive `items` are."""
    return range(items[0].ops.start, items[-1].ops.stop)


def steps_in(items: Iterable[Step | Frame]) -> list[Step]:
    """The steps in `items` at any depth, in order."""
    steps = []
    for item in items:
        if isinstance(item, Step):
            steps.append(item)
        else:
            steps += steps_in(item.items)
    return steps


def frames_in(items: Iterable[Step | Frame]) -> Iterator[Frame]:
    """The frames in `items` at any depth, outer ones first."""
    for item in items:
        if isinstance(item, Frame):
            yield item
            yield from frames_in(item.items)


def leaves_of(steps: Iterable[Step]) -> list[Step]:
    """The drawn inputs, parameters and constants that `steps` use, in order of first use."""
    used = (source.shown for step in steps for source in step.inputs if source.index == LEAF)
    return list(dict.fromkeys(used))


@dataclass(slots=True)
class Trace:
    """A captured computation. A call of a module, or a round of a loop, is a run of `ops`."""

    ops: list[Record]
    outputs: list[tuple[str, Record]]
    notes: list[str] = field(default_factory=list)
    gradient_notes: list[str] = field(default_factory=list)  # for pictures that show gradients
    #: For each module, by its identity, the attribute names of the modules below it.
    _children: dict[int, dict[int, str]] = field(default_factory=dict)

    def steps(self, ops: range) -> dict[Record, Step]:
        """New steps for `ops` and their inputs. What other ops computed is an input."""
        steps: dict[Record, Step] = {}

        def leaf(record: Record) -> Step:
            kind = record.kind if record.index == LEAF else Kind.INPUT
            return steps.setdefault(record, Step(kind, record, backward=record.backward))

        for op in self.ops[ops.start : ops.stop]:
            # Random bits that an op such as attention turns into its own mask tell nothing.
            shown = [x for x in op.inputs if not (x.is_random and x.value.dtype.kind == "u")]
            inputs = [steps.get(x) or leaf(x) for x in shown]
            steps[op] = Step(Kind.OP, op, op.index, inputs, op.backward, op.blamed)
        for _, record in self.outputs_of(ops):
            if record not in steps:
                leaf(record)
        return steps

    def outputs_of(self, ops: range) -> list[tuple[str, Record]]:
        """The values that leave `ops`, with their names."""
        if len(ops) == len(self.ops):
            return self.outputs
        names = {record: name for name, record in self.outputs}
        leaving = [x for x in self.ops[ops.start : ops.stop] if x.last_use >= ops.stop]
        return [(names.get(x) or x.name or "output", x) for x in leaving]

    def name_of(self, scope: Scope) -> str:
        """The attribute name of a module within the module that called it, if it has one."""
        if scope.parent is None or type(scope) is Call:
            return ""
        parent = scope.parent.module
        if id(parent) not in self._children:
            children: list[tuple[str, object]] = getattr(parent, "named_modules", list)()
            self._children[id(parent)] = {id(child): name for name, child in children}
        return self._children[id(parent)].get(id(scope.module), "")

    def path_of(self, scope: Scope | None) -> str:
        """The name of a module within the model, such as `encoder.0`."""
        return ".".join(filter(None, map(self.name_of, scope.chain() if scope else ())))
