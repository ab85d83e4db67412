"""The names of the types that all layers pass around."""

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
#: A Tensor, an ndarray or a number. Ops return a Tensor if they are given one, else an ndarray.
Value: TypeAlias = Any
#: `rule(grad, out, *inputs, **params)` gives one input's gradient. It never reads values.
Rule: TypeAlias = Callable[..., Value]
#: The static parameters of one use of an op.
Params: TypeAlias = dict[str, Any]
