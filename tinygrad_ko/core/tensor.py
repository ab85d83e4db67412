"""`Tensor`: an array that records what is done to it."""

from __future__ import annotations

import math
import numbers
import operator
import warnings
import weakref
from collections.abc import Callable, Sequence
from sys import _getframe
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from tinygrad_ko.core.cuts import Reading, is_formatting, is_live
from tinygrad_ko.core.dtypes import RAW_TYPES, check_cast, check_dtype, unmasked
from tinygrad_ko.core.modes import current_mode, no_grad
from tinygrad_ko.core.node import Node, new_leaf
from tinygrad_ko.core.origin import is_library, shape_watcher, watcher_of_caller
from tinygrad_ko.core.types import INEXACT_KINDS, Array, ArrayLike, Shape, Value
from tinygrad_ko.core.views import ViewOf, rebind

if TYPE_CHECKING:
    from tinygrad_ko.methods.operators import Operators
else:
    Operators = object  # the ops stand on Tensor, so `methods` adds them to it afterwards


class TensorLike:
    """Stands for a number or an ndarray that a tracer follows. To an op, it is a Tensor."""

    __slots__ = ()

    def as_operand(self, varies: bool = False) -> Value:
        """A Tensor; or the plain value, if that has not varied yet and is not expected to."""
        raise NotImplementedError


class Tensor(Operators):
    """An array that follows NumPy's rules and records its ops, so that it can be differentiated.

    Args:
        data: An array, a number or nested lists of numbers. It is copied.
        requires_grad: Whether `backward` fills this Tensor's `.grad`. Integers cannot have one.
        dtype: By default the dtype that NumPy gives `data`, so Python's floats become float64.
        name: What diagrams and reports call this Tensor.

    >>> w = tk.Tensor([1.0, 2.0], requires_grad=True)
    >>> np.sum(w * w).backward()
    >>> w.grad
    Tensor([2., 4.])
    """

    __slots__ = (
        "__weakref__", "_array", "_grad", "_is_scalar", "_is_state", "_node", "_swept", "_view_of",
        "_views",
    )  # fmt: skip

    _array: Array  # never written to while anything else refers to it
    _node: Node | None
    _grad: Tensor | Array | None  # an array, or what converts to one, is wrapped on first use
    _is_scalar: bool  # where NumPy would have a number, not an array; else usually left unset
    _is_state: bool  # set for a `.grad`, and by `as_state`; else unset
    _swept: int  # the serial of the node from which `backward` last started; else unset
    _view_of: ViewOf | None
    _views: dict[int, weakref.ReferenceType[Tensor]] | None

    def __init__(
        self,
        data: ArrayLike,
        requires_grad: bool = False,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> None:
        self._node = self._grad = self._view_of = self._views = None
        source = as_operand(data) if isinstance(data, list | tuple | TensorLike) else data
        if isinstance(source, Tensor):
            source._refuse_to_cut("Tensor(...)")
            if source is not data and not requires_grad and source._is_live():
                raise TypeError(
                    "Tensor([...]) would cut the graph of the Tensors in the list. "
                    "Use tk.array or tk.stack to keep it, or .detach() them first."
                )
            source = source.detach()
            self._array = (source if dtype is None else source.astype(dtype))._array
        else:
            if dtype is not None and np.iscomplexobj(source):
                check_cast(np.dtype(complex), np.dtype(dtype))
            self._array = np.array(unmasked(source), dtype=dtype, order="C")
        check_dtype(self._array.dtype)
        if not self._array.dtype.isnative:
            self._array = self._array.astype(self._array.dtype.newbyteorder())
        if requires_grad or name is not None:
            self._become_leaf(requires_grad, name)
        for observer in current_mode.get().observers:
            observer.create(self)

    @property
    def shape(self) -> Shape:
        if shape_watcher.get() and (watcher := watcher_of_caller()):
            return watcher.shape(self._array.shape)
        return self._array.shape

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...

    else:  # every layer asks for these, and a getter in C is twice as quick
        ndim = property(operator.attrgetter("_array.ndim"))
        dtype = property(operator.attrgetter("_array.dtype"))

    def __len__(self) -> int:
        if shape_watcher.get() and (watcher := watcher_of_caller()):
            watcher.fix(self._array.shape[:1])
        return len(self._array)

    @property
    def name(self) -> str | None:
        """What diagrams and reports call this Tensor."""
        return None if self._node is None else self._node.name

    @name.setter
    def name(self, name: str | None) -> None:
        if self._node is None:
            self._become_leaf(False, name)
        else:
            self._node.name = name

    # The graph

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this Tensor."""
        return self._node is None or self._node.op is None

    @property
    def grad_fn(self) -> Node | None:
        """The node of the op that made this Tensor; None for a leaf."""
        node = self._node
        return None if node is None or node.op is None else node

    @property
    def requires_grad(self) -> bool:
        return self._node is not None and self._node.requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self.requires_grad_(flag)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Start or stop collecting a gradient for this leaf."""
        if requires_grad != self.requires_grad:
            if self.requires_grad and not self.is_leaf:
                raise RuntimeError("Only a leaf can stop requiring a gradient. Use .detach().")
            self._become_leaf(requires_grad, self.name)
            self._view_of, self._is_scalar = None, False
        return self

    def _become_leaf(self, requires_grad: bool, name: str | None) -> None:
        if requires_grad and self.dtype.kind not in INEXACT_KINDS:
            raise TypeError(
                f"Only floating-point Tensors can require a gradient, and this is {self.dtype}: "
                "integers have no derivative. Write 1.0 for 1, or pass dtype=float."
            )
        leaf = new_leaf()
        leaf.requires_grad, leaf.name, leaf.owner = bool(requires_grad), name, weakref.ref(self)
        leaf.hooks = None if self._node is None else self._node.hooks
        self._node = leaf

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` here too, although this is not a leaf."""
        self._tracked_node("retain_grad").owner = weakref.ref(self)

    def register_hook(self, hook: Callable[[Tensor], Value]) -> HookHandle:
        """Call `hook(grad)` in each backward pass. A result other than None replaces `grad`."""
        node = self._tracked_node("register_hook")
        if node.hooks is None:
            node.hooks = []
        node.hooks.append(hook)
        return HookHandle(node.hooks, hook)

    def _tracked_node(self, caller: str) -> Node:
        if self._node is None or not self._node.requires_grad:
            raise RuntimeError(
                f"{caller}() needs a Tensor that requires a gradient. Compute it from one made "
                "with requires_grad=True, outside no_grad(), without .detach() or .numpy()."
            )
        return self._node

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated."""
        for observer in current_mode.get().observers:
            observer.read_grad(self)
        grad = self._grad
        if grad is not None:
            if not isinstance(grad, Tensor):
                # In C order, so that a write through `p.grad.reshape(-1)` reaches it.
                grad = self._grad = wrap(np.asarray(grad, order="C"))
            grad._is_state = True
        elif not self.is_leaf and not is_library[_getframe(1).f_code.co_filename]:
            assert self._node is not None
            if self._node.owner is None:
                warnings.warn(
                    "Only a leaf gets a .grad, and this Tensor is the result of an op. Update a "
                    "leaf with `w.data -= ...`, not `w = w - ...`; or call retain_grad().",
                    stacklevel=2,
                )
        return grad

    @grad.setter
    def grad(self, grad: Value) -> None:
        if grad is not None:
            grad = as_tensor(grad).astype(self.dtype, copy=False)
            if grad.shape != self.shape:
                raise ValueError(
                    f"A Tensor of shape {self.shape} cannot take a .grad of {grad.shape}."
                )
            grad._is_scalar = False
        for observer in current_mode.get().observers:
            observer.write_grad(self, grad)
        self._grad = grad

    # The numbers

    def cast_(self, dtype: DTypeLike) -> Self:
        """Change this Tensor's dtype, and its gradient's, keeping its identity."""
        if self.requires_grad and np.dtype(dtype).kind not in INEXACT_KINDS:
            raise TypeError(f"A Tensor that requires a gradient cannot become {np.dtype(dtype)}.")
        with no_grad():
            rebind(self, self.astype(dtype))
            self._view_of, self.grad = None, self.grad
        return self

    def _read(self, how: str) -> Array:
        for observer in current_mode.get().observers:
            observer.read(self, how)
        return self._array

    def _refuse_to_cut(self, how: str) -> None:
        mode = current_mode.get()
        if mode.differentiating and mode.records and self.requires_grad:
            raise TypeError(
                f"{how} would cut the graph of a value that is being differentiated. Use the "
                "value as it is, with tk or NumPy functions, or call .detach() first."
            )

    def _is_live(self) -> bool:
        """Whether this value's gradient is still to be taken."""
        node = self._node
        return node is not None and getattr(self, "_swept", None) != node.serial and is_live(node)

    def numpy(self) -> Array:
        """The present values as a read-only ndarray, which no later update changes."""
        self._refuse_to_cut(".numpy(), a pickle or the copy module")
        return self._snapshot(".numpy()")

    def _snapshot(self, how: str) -> Array:
        array = self._read(how).view()
        array.flags.writeable = False
        return array

    def item(self) -> Any:
        """The one element, as a Python number."""
        self._refuse_to_cut(".item()")
        return self._read(".item()").item()

    def tolist(self) -> Any:
        self._refuse_to_cut(".tolist()")
        return self._read(".tolist()").tolist()

    def __float__(self) -> float:
        return float(self._number("float()", _getframe(1)))

    def __complex__(self) -> complex:
        return complex(self._number("complex()", _getframe(1)))

    def _number(self, how: str, caller: FrameType) -> Any:
        self._refuse_to_cut(f"{how} or a function of the math module")
        if self._is_live() and not is_formatting(caller):
            # For `array[i] = self`, NumPy raises a ValueError of its own, with this as the cause.
            raise TypeError(
                f"{how}, the math module and storing into an ndarray would cut the graph of a "
                "Tensor that requires a gradient. Compute with tk or NumPy functions and store "
                "into tk.zeros to keep it, or call .item() for the number alone."
            )
        return self._read(how).item()

    def __floor__(self) -> int:
        return math.floor(self._read("math.floor()").item())  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self._read("math.ceil()").item())  # type: ignore[no-any-return]

    def __int__(self) -> int:
        return int(self._read(Reading.INT).item())

    __trunc__ = __int__

    def __index__(self) -> int:
        return self._decide(operator.index, "using it as a Python index")

    def __bool__(self) -> bool:
        return bool(self._decide(bool, Reading.BOOL))

    def _decide(self, convert: Callable[[Array], int], how: str) -> int:
        convert(self._array)  # NumPy refuses a wrong shape or dtype
        for observer in current_mode.get().observers:
            observer.decide(self, convert, how)
        return convert(self._array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._is_live():
            raise TypeError(
                "Turning a Tensor that requires a gradient into an ndarray would cut its graph. "
                "Use tk.array, tk.stack or tk.zeros to keep it, or .numpy() for the values alone."
            )
        return np.array(self._snapshot("converting it to an ndarray"), dtype=dtype, copy=copy)

    def __format__(self, spec: str) -> str:
        return format(self._read(Reading.FORMAT), spec) if spec else str(self)

    def __repr__(self) -> str:
        prefix = f"{type(self).__name__}("
        parts = [np.array2string(self._read(Reading.PRINT), separator=", ", prefix=prefix)]
        if self.dtype not in (np.float64, np.complex128, np.int64, np.bool_):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return prefix + ", ".join(parts) + ")"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are leaves: the graph behind a Tensor does not travel."""
        grad = None if self.grad is None else self.grad.numpy()
        state = (type(self), self.numpy(), self.requires_grad, self.name, grad)
        return _restore, (*state, hasattr(self, "_is_state")), getattr(self, "__dict__", None)


def _restore(
    kind: type[Tensor],
    array: Array,
    requires_grad: bool,
    name: str | None,
    grad: Array | None,
    is_state: bool = False,
) -> Tensor:
    tensor = object.__new__(kind)
    Tensor.__init__(tensor, array, requires_grad, name=name)
    tensor.grad = grad
    return as_state(tensor) if is_state else tensor


class HookHandle:
    """Undoes the registration of a hook."""

    def __init__(self, hooks: list[Any], hook: Any) -> None:
        self._hooks, self._hook = hooks, hook

    def remove(self) -> None:
        if self._hook in self._hooks:
            self._hooks.remove(self._hook)


def wrap(array: Any, node: Node | None = None) -> Tensor:
    """A Tensor over `array` itself, which nothing may write to afterwards."""
    tensor = object.__new__(Tensor)
    tensor._array = array if type(array) is ndarray else np.asarray(array)
    tensor._node = node
    tensor._grad = tensor._view_of = tensor._views = None
    return tensor


def as_tensor(value: Any) -> Tensor:
    """`value` itself if it is a Tensor, else a Tensor with a copy of it."""
    operand = value if isinstance(value, Tensor) else as_operand(value)
    if isinstance(operand, Tensor):
        return operand.copy() if isinstance(value, TensorLike) else operand
    tensor = wrap(np.array(operand, order="C"))
    check_dtype(tensor.dtype)
    for observer in current_mode.get().observers:
        observer.converted(tensor)
    return tensor


def as_state(value: Any) -> Tensor:
    """`as_tensor` for a model's state: from now on, a write to its `detach()` changes it too."""
    tensor = as_tensor(value)
    tensor._is_state = True
    return tensor


def needs_grad(value: Value) -> bool:
    """Whether `value` is a Tensor that a gradient can flow to."""
    return isinstance(value, Tensor) and value.requires_grad


def as_operand(value: Any) -> Value:
    """A Tensor, an ndarray or a number. A nested list that holds Tensors is stacked."""
    if type(value) in RAW_TYPES or isinstance(value, Tensor):
        return value
    if isinstance(value, TensorLike):
        return value.as_operand()
    if isinstance(value, int):  # such as `x.size`, which must not widen float32 as an int64 would
        return int(value)
    if isinstance(value, list | tuple) and _holds_tensor(value):
        return Tensor._stacked([as_operand(item) for item in value])
    array = np.asarray(unmasked(value))
    check_dtype(array.dtype)
    return array


def as_array(value: Any) -> Value:
    """`value` as a Tensor if it is or holds one, else as an ndarray."""
    if type(value) is ndarray or isinstance(value, Tensor):
        return value
    operand = as_tensor(value) if isinstance(value, TensorLike) else as_operand(value)
    return operand if isinstance(operand, Tensor) else np.asarray(operand)


def _holds_tensor(items: Sequence[Any]) -> bool:
    return any(
        isinstance(item, Tensor | TensorLike)
        or (isinstance(item, list | tuple) and _holds_tensor(item))
        for item in items
    )


def raw(value: Value) -> Any:
    """The array in a Tensor; anything else as it is."""
    return value._array if isinstance(value, Tensor) else value


def to_numpy(tensor: Tensor) -> Any:
    """The values as NumPy's own functions give them: a new ndarray, or a scalar."""
    return tensor._array.copy() if tensor.ndim else tensor._array[()]


def is_scalar(value: Any) -> bool:
    """Whether `value` is a number, or a Tensor that stands for one: `+=` then makes a new one."""
    return isinstance(value, numbers.Number) or getattr(value, "_is_scalar", False)
