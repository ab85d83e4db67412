"""A trial: one run of a function on stand-ins, which is watched, and then undone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture import arguments
from tinygrad_ko.compiler.capture.errors import JitError, MustRunEagerly
from tinygrad_ko.compiler.capture.measuring import MeasuringScript
from tinygrad_ko.compiler.capture.numbers import Number
from tinygrad_ko.compiler.capture.places import Place
from tinygrad_ko.compiler.capture.reach import Reach
from tinygrad_ko.compiler.capture.reads import Reads
from tinygrad_ko.compiler.capture.symbols import Symbol
from tinygrad_ko.compiler.capture.trace import Trace
from tinygrad_ko.compiler.threads import tracing_lock
from tinygrad_ko.core.modes import observing
from tinygrad_ko.core.node import ancestors
from tinygrad_ko.core.origin import shape_watcher
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.program.ir import Var

ADVICE = (
    "Compiled code repeats only the Tensor ops of one call. Draw random numbers with tk.random, "
    "pass what varies as an argument, and keep state in Tensors that exist before the call, "
    "changed by `t.data = ...`; do the rest outside the function."
)


class Call(NamedTuple):
    """A function with its arguments, and which of the values that it reads are to be inputs."""

    function: Callable[..., Any]
    leaves: list[Any]
    structure: trees.Structure
    arrays: list[int]  # positions among the leaves
    numbers: Sequence[int] = ()
    tensor_places: Sequence[Place] = ()
    symbol_places: Sequence[Place] = ()
    #: The numbers, by position or by place, that have not varied enough to be more than indices.
    steady: Collection[Hashable] = ()
    #: Whether the numbers that `tk.live` reads, such as a learning rate, become inputs.
    follows_live: bool = False
    most_tiny_tensors: float = float("inf")
    #: Whether the lengths that the function reads are followed, so that they can vary.
    measures: bool = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def inputs(self) -> list[Any]:
        """The values for which the function gets Tensors."""
        return [self.leaves[i] for i in self.arrays] + [p.get() for p in self.tensor_places]


class Effect(NamedTuple):
    """What the function leaves behind in a Tensor, or in the input at a position."""

    kind: str  # "data", "in place" or "grad"
    holder: Tensor | int
    var: Var | None


class Computed(NamedTuple):
    """A result that is a symbol, by the launcher's variable."""

    variable: str


class Repeated(NamedTuple):
    """A result that is the very Tensor at an earlier position."""

    position: int


class TrialLock:
    """A trial changes shared state for a while, so compiled calls must not overlap one.

    They take no lock, but read `count` before and after. It is odd while a trial runs.
    """

    __slots__ = ("count", "lock")

    def __init__(self) -> None:
        self.count, self.lock = 0, tracing_lock

    @contextmanager
    def held(self) -> Iterator[None]:
        with self.lock:
            self.count += 1
            try:
                yield
            finally:
                self.count += 1


trial_lock = TrialLock()


class Trial:
    """`run` fills in what the function did. Tensors are put back then, and Python by `guards`."""

    def __init__(self, call: Call, earlier: Trial | None) -> None:
        self.call = call
        before = earlier.trace if earlier else None
        self.trace: Trace = Trace(call.follows_live, call.measures, call.most_tiny_tensors, before)
        self.guards = self.trace.guards
        self.stand_ins: list[Tensor] = []
        self.effects: list[Effect] = []
        self.results: list[Any] = []  # variables, `Computed`, `Repeated` and constants
        self.structure = trees.LEAF
        self.subclasses: dict[int, type[Tensor]] = {}  # by result
        self.differentiable: dict[int, bool] = {}  # by result; False if its backward pass raises
        self.tracked_state: list[Tensor] = []
        # A live number is replaced where it is kept, so that reading it directly cannot go stale.
        known = {place.identity for place in call.symbol_places}
        live = earlier.trace.live_places if earlier else {}
        self._live_places = [place for identity, place in live.items() if identity not in known]

    @property
    def positions(self) -> dict[Tensor, int]:
        """For each stand-in, its position among the call's inputs."""
        return {tensor: i for i, tensor in enumerate(self.stand_ins)}

    def run(self) -> None:
        call, trace = self.call, self.trace
        leaves, replacements = self._stand_ins()
        args, kwargs = tree = call.structure.build(leaves)
        containers = list(arguments.branches(tree, call.structure))
        originals = [(place, place.get(), new) for place, new in replacements]
        self.guards.originals.update((id(new), old) for _, old, new in originals)
        reach = Reach(self.guards, {place.identity for place, _ in replacements})
        token = shape_watcher.set(
            trace.script if isinstance(trace.script, MeasuringScript) else None
        )
        try:
            for place, _, new in originals:
                place.container[place.key] = new
            reach.watch(call.function, getattr(call.function, "__name__", "the function"))
            for position, leaf in enumerate(call.leaves):
                if leaves[position] is leaf:
                    reach.watch(leaf, f"argument {position}")
            for container, _ in containers:
                reach.watch(type(container), "an argument's class")
            has_symbols = bool(
                call.numbers or call.symbol_places or self._live_places or call.measures
            )
            with observing(trace):
                with Reads(reach, trace.script if has_symbols else None).watching():
                    result = call.function(*args, **kwargs)
                self._note_results(result, reach)
                self._note_effects()
            trace.restore()
            for source in trace.sources:
                if source.kind == "tensor" and trace.is_state(source.holder):
                    reach.watch(source.holder, source.holder.name or "a Tensor")
            for place, _, new in originals:
                if place.get() is not new:
                    raise JitError(f"{call.name} assigns to {place.key!r}. {ADVICE}")
            if any(arguments.has_changed(*container) for container in containers):
                raise MustRunEagerly("it changes a list, a dict or an object among its arguments")
        finally:
            shape_watcher.reset(token)
            trace.restore()
            for place, old, _ in originals:
                place.container[place.key] = old
            reach.finish()
            self.guards.originals.clear()

    def _stand_ins(self) -> tuple[list[Any], list[tuple[Place, Any]]]:
        """The arguments' leaves as the function gets them, and what it finds in other places."""
        call, script, leaves = self.call, self.trace.script, list(self.call.leaves)
        for position, value in enumerate(call.inputs()):
            stand_in = self.trace.stand_in(value, "argument", position)
            if isinstance(value, Tensor):
                stand_in.requires_grad_(value.requires_grad)._grad = value._grad
            self.stand_ins.append(stand_in)
        for index, stand_in in zip(call.arrays, self.stand_ins, strict=False):
            leaves[index] = stand_in
        for index in call.numbers:
            leaves[index] = script.symbol(
                f"a{index}", leaves[index], True, index not in call.steady
            )
        replacements: list[tuple[Place, Any]] = []
        replacements += zip(call.tensor_places, self.stand_ins[len(call.arrays) :], strict=True)
        for places, is_checked in ((call.symbol_places, True), (self._live_places, False)):
            for place in places:
                source, varies = self.guards.source_of(place), place.identity not in call.steady
                symbol = script.symbol(source, place.get(), is_checked, varies)
                replacements.append((place, symbol))
        return leaves, replacements

    def _note_results(self, result: Any, reach: Reach) -> None:
        def is_branch(value: Any) -> bool:
            if isinstance(value, Symbol):
                return False
            if type(value) not in (tuple, list, dict) and reach.has_seen(value):
                return False
            return trees.is_container(value) or arguments.is_record(value)

        trace, positions = self.trace, dict[Tensor, int]()
        leaves, self.structure = trees.flatten(result, is_branch=is_branch)
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Symbol):
                self.results.append(Computed(trace.script.name_of(leaf)))
            elif not isinstance(leaf, Tensor):
                self.results.append(leaf)
            elif positions.setdefault(leaf, index) != index:
                self.results.append(Repeated(positions[leaf]))
            else:
                self.results.append(trace.var_of(leaf))
                if type(leaf) not in (Tensor, Number) and not leaf.requires_grad:
                    self.subclasses[index] = type(leaf)
                if _has_whole_graph(leaf):
                    assert leaf._node is not None
                    nodes = ancestors([leaf._node])
                    observed = any(node.op and (node.hooks or node.owner) for node in nodes)
                    updated = any(node.owner and node.owner() in trace.written for node in nodes)
                    self.differentiable[index] = not observed and not updated

    def _note_effects(self) -> None:
        trace, positions = self.trace, self.positions
        for tensor in list(trace.written):
            kind = "in place" if tensor in trace.written_in_place else "data"
            self.effects.append(Effect(kind, positions.get(tensor, tensor), trace.var_of(tensor)))
            if not tensor.is_leaf and _has_whole_graph(tensor):
                self.tracked_state.append(tensor)
        for tensor in list(trace.grads_touched):
            grad, read = tensor.grad, trace.grads_read.get(tensor, tensor)
            if grad is not read or (grad is not None and grad in trace.written):
                var = None if grad is None else trace.var_of(grad)
                self.effects.append(Effect("grad", positions.get(tensor, tensor), var))


def _has_whole_graph(tensor: Tensor) -> bool:
    if tensor._node is None or not tensor.requires_grad:
        return False
    return not any(node.released for node in ancestors([tensor._node]))
