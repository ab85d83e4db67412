"""The names of the types that all layers pass around."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy.typing
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tinygrad_ko.core.tensor import Tensor

Array: TypeAlias = NDArray[Any]
#: Values of `dtype.kind`. The one dtype of kind "V" that a Tensor can have is bfloat16.
INEXACT_KINDS = "fVc"
Shape: TypeAlias = tuple[int, ...]
#: Whatever can be made an array: a Tensor, an ndarray, a number or nested lists of them.
ArrayLike: TypeAlias = Union["Tensor", "numpy.typing.ArrayLike"]
#: A Tensor, an ndarray or a number. Ops return a Tensor if they are given one, else an ndarray.
Value: TypeAlias = Any
#: `rule(grad, out, *inputs, **params)` gives one input's gradient. It never reads values.
Rule: TypeAlias = Callable[..., Value]
#: The static parameters of one use of an op.
Params: TypeAlias = dict[str, Any]
