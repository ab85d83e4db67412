"""`jit`: finds the compiled variant that fits a call, or makes one."""

from __future__ import annotations

import functools
import math
import os
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.capture.places import Place
from tinygrad_ko.compiler.capture.trace import MustRunEagerly
from tinygrad_ko.compiler.capture.trials import Call, Capture, capture
from tinygrad_ko.compiler.explain import Explanation
from tinygrad_ko.compiler.profiling import Profile, profile
from tinygrad_ko.compiler.runtime.executable import Executable, Plan
from tinygrad_ko.compiler.runtime.launcher import ALARM, MISS, Launcher, Variant
from tinygrad_ko.compiler.target import host
from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.process import collection_paused
from tinygrad_ko.core.tensor import Tensor, as_tensor, check_dtype
from tinygrad_ko.core.undo import all_or_nothing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_VARIANTS = 64
_MOST_IDLE_BYTES = 256 << 20
_RETRACES_BEFORE_WARNING = 10
_FAILED_CHECK = (
    "the compiled code met a case that it leaves to eager mode, such as a NaN in a matrix "
    "gradient, or a changed Tensor that is also reached another way"
)


class _Report(Explanation):
    def __init__(self, plan: Plan | None, reason: str | None, fallbacks: Counter[str]) -> None:
        self.kernels, self.through_numpy, self.ops = [], [], []
        if plan is not None:
            super().__init__(plan)
        self.reason, self.fallbacks = reason, dict(fallbacks)

    def __str__(self) -> str:
        now = f"This call runs eagerly, since {self.reason}." if self.reason else super().__str__()
        past = [f"{n} call(s) ran eagerly, since {why}." for why, n in self.fallbacks.items()]
        return "\n".join([now, *past])

    __repr__ = __str__


def _never(args: Any, kwargs: Any, records: bool) -> Any:
    return MISS


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubc"
    )


def _changes_to_vary(value: Any) -> float:
    """After how many changes a value becomes an input. An int is often a size, so it waits."""
    if type(value) is float or (type(value) is np.ndarray and value.dtype.kind in "fiub"):
        return 1
    is_data = type(value) is Tensor and not value.requires_grad
    return 2 if is_data or type(value) is int or isinstance(value, np.number) else math.inf


class Compiled(Generic[Arguments, Result]):
    """A function that `jit` has wrapped."""

    def __init__(
        self, function: Callable[Arguments, Result], most_threads: int | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._most_threads = function, most_threads
        #: How many times the function has been traced and compiled.
        self.compilations = 0
        self._fallbacks: Counter[str] = Counter()  # by reason
        self._latest: Launcher = _never
        self._variants: list[Variant] = []  # the most recently used first
        self._newest: Variant | None = None
        self._locks: dict[int, threading.RLock] = {}
        self._places: dict[tuple[int, Any], Place] = {}
        self._numbers_seen: dict[int, set[float]] = defaultdict(set)
        self._retraces: dict[str, int] = defaultdict(int)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        mode = current_mode.get()
        if mode.observers or mode.differentiating:  # the outer transform sees each op
            return self._call_with_tensors(args, kwargs)
        result = self._latest(args, kwargs, mode.records)
        if result is MISS:
            result = self._dispatch(args, kwargs, mode.records)
        if result is ALARM:
            gives_arrays = self._variants[0].capture.gives_arrays
            result = self._run_eagerly(args, kwargs, gives_arrays, _FAILED_CHECK)
        return result  # type: ignore[no-any-return]

    @property
    def fallbacks(self) -> int:
        """How many calls ran eagerly. `explain` says why."""
        return self._fallbacks.total()

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.__wrapped__, self._most_threads)

    def explain(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Explanation:
        """Describe the kernels that this call would run, without running it."""
        try:
            return _Report(self._plan(self._capture(args, kwargs)), None, self._fallbacks)
        except MustRunEagerly as reason:
            return _Report(None, str(reason), self._fallbacks)

    def profile(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Profile:
        """Time each kernel of this call, without keeping its effects."""
        captured = self._capture(args, kwargs)
        return profile(Executable(self._plan(captured)), captured)

    def _dispatch(self, args: Any, kwargs: Any, records: bool) -> Any:
        result = self._try_each(args, kwargs, records)
        if result is not MISS:
            return result
        # A trial run changes state for a while, so another thread must not begin one meanwhile.
        # A forked child takes a lock of its own, as the holder of this one would not be there.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            result = self._try_each(args, kwargs, records)
            if result is not MISS:
                return result
            try:
                variant = self._compile(args, kwargs, records)
            except MustRunEagerly as reason:
                return self._run_eagerly(args, kwargs, False, str(reason))
        result = variant.launch(args, kwargs, records)
        return ALARM if result is MISS else result

    def _try_each(self, args: Any, kwargs: Any, records: bool) -> Any:
        for variant in self._variants:
            result = variant.launch(args, kwargs, records)
            if result is not MISS:
                self._put_first(variant)
                return result
        return MISS

    def _compile(self, args: Any, kwargs: Any, records: bool) -> Variant:
        self._learn_what_varies()
        with collection_paused():
            captured = self._capture(args, kwargs)
            variant = Variant(captured, Executable(self._plan(captured)), records, Compiled)
        captured.forget_arguments()
        self.compilations += 1
        self._newest = variant
        self._put_first(variant)
        return variant

    def _put_first(self, variant: Variant) -> None:
        """The least recently used variants lose their working memory, and at last their code."""
        others = [other for other in self._variants if other is not variant][: _MOST_VARIANTS - 1]
        self._latest, self._variants = variant.launch, [variant, *others]
        idle_bytes = 0
        for other in others[1:]:  # two often take turns, as training and evaluation do
            idle_bytes += other.session_bytes * len(other.sessions)
            if idle_bytes > _MOST_IDLE_BYTES:
                other.sessions.clear()

    def _plan(self, captured: Capture) -> Plan:
        available = threads.get_num_threads()
        return Plan(
            captured.program, host(), max(min(available, self._most_threads or available), 1)
        )

    def _learn_what_varies(self) -> None:
        """A number or an array that changes becomes an input, so that it can change freely."""
        if self._newest is None:
            return
        for condition in self._newest.capture.guards.broken():
            place = condition.place
            self._retraces[condition.subject] += 1
            changes = self._retraces[condition.subject]
            if place is not None and changes >= _changes_to_vary(place.get()):
                self._places[place.identity] = place
            if changes == _RETRACES_BEFORE_WARNING:
                self._warn(f"{condition.subject} changes")
        if self.compilations == 2 * _MOST_VARIANTS:
            self._warn("its arguments keep differing in shape, or are new objects each time")

    def _warn(self, cause: str) -> None:
        warnings.warn(
            f"jit keeps tracing {getattr(self, '__name__', 'a function')} again because {cause}. "
            "The results are right but slow. Pass what varies as arrays of a few fixed shapes.",
            stacklevel=6,
        )

    def _capture(self, args: Any, kwargs: Any) -> Capture:
        leaves, structure = trees.flatten((args, kwargs))
        arrays, numbers = [], []
        for index, leaf in enumerate(leaves):
            if _is_array(leaf):
                check_dtype(leaf.dtype)
                arrays.append(index)
            elif type(leaf) in (int, float):
                seen = self._numbers_seen[index]
                if len(seen) < 3:
                    seen.add(leaf)
                if len(seen) > _changes_to_vary(leaf):
                    numbers.append(index)
        plain = Call(self.__wrapped__, leaves, structure, arrays, [], follows_live=False)
        places = [p for p in self._places.values() if _changes_to_vary(p.get()) < math.inf]
        live = plain._replace(follows_live=True)
        varying = live._replace(varying=sorted(arrays + numbers), places=places)
        attempts = [varying, live, plain] if numbers or places else [live, plain]
        with collection_paused():  # the finalizers that it runs are no part of the function
            return capture(attempts)

    def _run_eagerly(self, args: Any, kwargs: Any, gives_arrays: bool, reason: str) -> Any:
        """Eager mode raises the right error, or finds the result that native code could not."""
        with all_or_nothing():
            result = self._call_with_tensors(args, kwargs)
        self._fallbacks[reason] += 1
        if gives_arrays:
            return trees.map_leaves(
                lambda x: np.array(x)[()] if isinstance(x, Tensor) else x, result
            )
        return result

    def _call_with_tensors(self, args: Any, kwargs: Any) -> Result:
        """Arrays become Tensors, as in a trace, since the function may count on that."""
        leaves, structure = trees.flatten((args, kwargs))
        given = [as_tensor(leaf) if _is_array(leaf) else leaf for leaf in leaves]
        copies = [
            (x, y, y._array)
            for x, y in zip(leaves, given, strict=True)
            if type(x) is np.ndarray and x is not y
        ]
        args, kwargs = structure.build(given)
        result = self.__wrapped__(*args, **kwargs)
        for array, tensor, before in copies:
            if tensor._array is not before:
                array[...] = tensor.numpy()
        return result
