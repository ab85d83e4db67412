"""`jit`: finds the compiled variant that fits a call, or makes one, or runs the call eagerly."""

from __future__ import annotations

import copy
import functools
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from tinygrad_ko.compiler import fallback, threads
from tinygrad_ko.compiler.capture import arguments
from tinygrad_ko.compiler.capture.comparison import Capture, capture
from tinygrad_ko.compiler.capture.errors import (
    JitError,
    MustRunEagerly,
    TooManyTensors,
    UnknownUse,
)
from tinygrad_ko.compiler.capture.guards import role_of
from tinygrad_ko.compiler.capture.inputs import Inputs
from tinygrad_ko.compiler.capture.trace import is_tracing
from tinygrad_ko.compiler.capture.trials import trial_lock
from tinygrad_ko.compiler.deferral import MOST_TINY_TENSORS, Deferral, Kind
from tinygrad_ko.compiler.explain import Explanation
from tinygrad_ko.compiler.padding.buckets import Bucket, Place, Shapes
from tinygrad_ko.compiler.padding.probing import padded_capture
from tinygrad_ko.compiler.profiling import Profile, profile
from tinygrad_ko.compiler.runtime.admission import INTERRUPTED, MISS, Miss
from tinygrad_ko.compiler.runtime.executable import Executable, Plan
from tinygrad_ko.compiler.runtime.launcher import Launcher, Variant
from tinygrad_ko.compiler.runtime.sessions import Shared
from tinygrad_ko.compiler.runtime.sparse import with_sparse_gradients
from tinygrad_ko.compiler.runtime.updates import roles_of
from tinygrad_ko.compiler.target import host
from tinygrad_ko.core.modes import current_mode, observing
from tinygrad_ko.core.origin import current_source
from tinygrad_ko.core.process import collection_paused
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.undo import all_or_nothing
from tinygrad_ko.program.lengths import CannotVary

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_VARIANTS = 256
_MOST_IDLE_BYTES = 256 << 20
_RETRACES_BEFORE_WARNING = 10
_UNSETTLED = "a condition in it is so close that compiled code decides it the other way"


def _always_miss(args: Any, kwargs: Any, records: bool) -> Any:
    return MISS


class Compiled(Generic[Arguments, Result]):
    """A function that `jit` has wrapped."""

    def __init__(
        self,
        function: Callable[Arguments, Result],
        most_threads: int | None = None,
        defer: bool = True,
        pad: Mapping[Place, int] | None = None,
    ) -> None:
        self._most_threads, self._defers, self._pad = most_threads, defer, pad
        #: How many times the function has been traced and compiled.
        self.compilations = 0
        self._fallbacks: Counter[str] = Counter()  # by reason
        self._latest: Launcher = _always_miss
        self._variants: list[Variant] = []  # the most recently used first
        self._newest: Variant | None = None
        self._inputs, self._deferral, self._shared = Inputs(), Deferral(defer, pad), Shared()
        self._writes_state = False
        self._warnings: set[str] = set()
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        mode = current_mode.get()
        if mode.observers or mode.differentiating:  # the outer transform sees each op
            return self._call_with_tensors(args, kwargs)  # type: ignore[no-any-return]
        result = self._latest(args, kwargs, mode.records)
        if type(result) is Miss:
            result = self._dispatch(args, kwargs, mode.records, result)
        return result  # type: ignore[no-any-return]

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function goes by its name, under which the plain one cannot be found."""
        found: Any = sys.modules.get(self.__module__)
        for name in (qualified := vars(self).get("__qualname__", "")).split("."):
            found = getattr(found, name, None)
        if found is self:
            return str(qualified)
        return type(self), (self.__wrapped__, self._most_threads, self._defers, self._pad)

    @property
    def fallbacks(self) -> int:
        """How many calls ran eagerly. `explain` says why."""
        return self._fallbacks.total()

    def explain(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Explanation:
        """Describe the kernels of this call, or why it runs eagerly, without running it."""
        form, shapes = _signature(args, kwargs, current_mode.get().records)
        kind = copy.copy(self._deferral.kind(form, shapes, self._shared.runs))
        if self._defers and not kind.compilations:
            self._deferral.consider(kind, self._shared.runs)
        try:
            captured = self._capture(args, kwargs, self._most_tiny_tensors(kind), kind.bucket)
        except CannotVary as refusal:
            self._refuse_padding(kind, refusal)
            return self.explain(*args, **kwargs)
        except TooManyTensors:
            kind.wait_for_tiny_tensors()
            return Explanation(None, kind.reason, self._fallbacks)
        except MustRunEagerly as refusal:
            return Explanation(None, str(refusal), self._fallbacks)
        reason = kind.reason if kind.wait and kind.is_deferred else None
        padding = str(captured.padding.bucket) if captured.padding else None
        return Explanation(self._plan(captured), reason, self._fallbacks, padding)

    def profile(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Profile:
        """Time each kernel of this call, without keeping its effects."""
        try:
            captured = self._capture(args, kwargs)
        except MustRunEagerly as reason:
            raise JitError(f"This call has no kernels: it runs eagerly, since {reason}.") from None
        return profile(Executable(self._plan(captured)), captured)

    # Finding or making a variant

    def _dispatch(self, args: Any, kwargs: Any, records: bool, miss: Miss) -> Any:
        if is_tracing():  # by a custom op's kernel, which this thread's trial is waiting for
            return self._call_with_tensors(args, kwargs)
        compilations = self.compilations
        result = miss if miss.reason else self._try_each(args, kwargs, records, miss)
        if type(result) is not Miss:
            return result
        with self._shared.lock:
            form, shapes = _signature(args, kwargs, records)
            kind = self._deferral.kind(form, shapes, self._shared.runs)
            kind.family.note(shapes)
            if not result.reason and compilations != self.compilations:  # by another thread
                result = self._try_each(args, kwargs, records, MISS)
            try:
                has_compiled = result is MISS and self._compile_if_due(kind, args, kwargs, records)
            except CannotVary as refusal:
                self._refuse_padding(kind, refusal)
                return self._dispatch(args, kwargs, records, MISS)
            if has_compiled:
                result = self._try_each(args, kwargs, records, MISS)
                result = Miss(_UNSETTLED) if result is MISS else result
        if type(result) is not Miss:
            return result
        return self._run_eagerly(args, kwargs, kind, result.reason)

    def _try_each(self, args: Any, kwargs: Any, records: bool, miss: Miss) -> Any:
        """A variant that ran and found another path tells which others are worth running."""
        path = miss.path
        for variant in self._variants:
            if variant.path[: len(path)] == path:
                result = variant.launch(args, kwargs, records)
                if result is INTERRUPTED:
                    with self._shared.lock, trial_lock.lock:
                        result = variant.launch(args, kwargs, records)
                if type(result) is not Miss or result.reason:
                    self._put_first(variant)
                    return result
                path = result.path or path
        return MISS

    def _compile_if_due(self, kind: Kind, args: Any, kwargs: Any, records: bool) -> bool:
        """Gives whether it has compiled. Otherwise `kind` says why not."""
        if self._defers:
            self._deferral.consider(kind, self._shared.runs)
        if not kind.wait:
            try:
                self._compile(kind, args, kwargs, records)
                return True
            except TooManyTensors:
                kind.wait_for_tiny_tensors()
            except MustRunEagerly as reason:
                if isinstance(reason, UnknownUse):
                    self._complain(f"compile {self._name}", f"runs {self._name} eagerly", reason)
                kind.retry_later(str(reason), self._defers)
        kind.wait = max(kind.wait - 1, 0)
        return False

    def _refuse_padding(self, kind: Kind, refusal: CannotVary) -> None:
        assert kind.bucket is not None
        if self._pad is not None:
            self._complain(f"pad {self._name}", f"does not pad {self._name}", refusal)
        kind.family.refuse(kind.bucket, str(refusal))

    def _complain(self, what_fails: str, what_happens: str, reason: BaseException) -> None:
        if not self._defers:
            raise JitError(f"jit cannot {what_fails}, since {reason}.") from None
        self._warn(f"jit {what_happens}, since {reason}.")

    def _compile(self, kind: Kind, args: Any, kwargs: Any, records: bool) -> None:
        if self._newest is not None:
            self._inputs.learn(self._newest.capture.guards)
            for subject, changes in self._inputs.changes.items():
                if changes >= _RETRACES_BEFORE_WARNING:
                    self._warn(
                        f"jit keeps tracing {self._name} again because {subject} changes. The "
                        "results are right but slow. Pass what varies as an array or a number."
                    )
        with collection_paused():
            captured = self._capture(args, kwargs, self._most_tiny_tensors(kind), kind.bucket)
            executable = Executable(self._plan(captured))
            shapes = _signature(args, kwargs, records)[1]
            calls = self._deferral.note_compiled(kind, shapes, executable.plan)
            padding = captured.padding
            extents = kind.family.counting(padding.extents, calls) if padding else None
            variant = Variant(captured, executable, records, Compiled, self._shared, extents)
        captured.forget_arguments()
        kind.gives_arrays = captured.gives_arrays
        self._writes_state |= variant.writes_state
        self.compilations += 1
        self._newest = variant
        self._put_first(variant)

    def _most_tiny_tensors(self, kind: Kind) -> float:
        return MOST_TINY_TENSORS if self._defers and not kind.waits_begun else math.inf

    def _capture(
        self,
        args: Any,
        kwargs: Any,
        most_tiny_tensors: float = math.inf,
        bucket: Bucket | None = None,
    ) -> Capture:
        with collection_paused():  # the finalizers that it runs are no part of the function
            attempts = self._inputs.attempts(self.__wrapped__, args, kwargs, most_tiny_tensors)
            found = capture(attempts) if bucket is None else padded_capture(attempts, bucket)
            return with_sparse_gradients(found)

    def _plan(self, captured: Capture) -> Plan:
        available = threads.get_num_threads()
        count = max(min(available, self._most_threads or available), 1)
        return Plan(captured.program, host(), count, roles_of(captured))

    def _put_first(self, variant: Variant) -> None:
        """The least recently used variants lose their working memory, and at last their code."""
        others = [other for other in self._variants if other is not variant][: _MOST_VARIANTS - 1]
        self._latest, self._variants = variant.launch, [variant, *others]
        idle_bytes = 0
        for other in others[1:]:  # two often take turns, as training and evaluation do
            idle_bytes += other.session_bytes * len(other.sessions)
            if idle_bytes > _MOST_IDLE_BYTES:
                other.sessions.clear()

    @property
    def _name(self) -> str:
        return str(vars(self).get("__name__", type(self.__wrapped__).__name__))

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            file, line = current_source()
            warnings.warn_explicit(message, UserWarning, file, line)

    # Running eagerly

    def _run_eagerly(self, args: Any, kwargs: Any, kind: Kind, failure: str | None) -> Any:
        """After a `failure` of compiled code, this raises the right error or finds the result."""
        if kind.gives_arrays is None and self._involves_tensors(args, kwargs):
            kind.gives_arrays = False
        finder = fallback.TensorFinder() if kind.gives_arrays is None else None
        with (
            self._shared.lock if self._writes_state else nullcontext(),
            all_or_nothing() if failure else nullcontext(),
            observing(finder) if finder else nullcontext(),
        ):
            result = self._call_with_tensors(args, kwargs)
        self._fallbacks[failure or kind.reason] += 1
        if finder is not None:
            kind.gives_arrays = not finder.found_any()
        return fallback.with_arrays(result) if kind.gives_arrays else result

    def _involves_tensors(self, args: Any, kwargs: Any) -> bool:
        """As far as is known before the call."""
        if self._newest is not None and self._newest.capture.finds_tensors:
            return True
        return any(isinstance(leaf, Tensor) for leaf in arguments.flatten(args, kwargs)[0])

    def _call_with_tensors(self, args: Any, kwargs: Any) -> Any:
        return fallback.call_with_tensors(self.__wrapped__, args, kwargs)


class CompiledObject(Compiled[Arguments, Result]):
    """A Module, or another callable object, that `jit` has wrapped. It keeps its attributes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this too, so a model finds a compiled member, and trains it."""
        return self.__wrapped__.__class__

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self.__wrapped__, name)
        if not isinstance(value, MethodType):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            return self if result is self.__wrapped__ else result  # `.eval()` stays compiled

        return method

    def __getitem__(self, key: Any) -> Any:
        return cast("Any", self.__wrapped__)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(cast("Iterable[Any]", self.__wrapped__))

    def __len__(self) -> int:
        return len(cast("Any", self.__wrapped__))

    def __bool__(self) -> bool:
        return True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "__wrapped__" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)


def _signature(args: Any, kwargs: Any, records: bool) -> tuple[Hashable, Shapes]:
    """All that tells kinds of call apart but the shapes, and then those."""
    leaves, structure = arguments.flatten(args, kwargs)
    arrays = [leaf for leaf in leaves if arguments.is_array(leaf)]
    roles = [role_of(x._node)[:1] for x in arrays if isinstance(x, Tensor)]
    form = records, structure, *roles, *[(type(x), x.ndim, x.dtype) for x in arrays]
    return form, tuple([x.shape for x in arrays])
