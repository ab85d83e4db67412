"""`gradcheck` and `check_layer`, which choose the check that suits what they are given."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.checking.bypassed import bypassed_backward
from tinygrad_ko.checking.given import GivenGradient
from tinygrad_ko.checking.handwritten import HandwrittenCheck
from tinygrad_ko.checking.jax_layers import JaxLayer, is_jax
from tinygrad_ko.checking.numpy_layers import NumpyLayer
from tinygrad_ko.checking.report import GradcheckReport
from tinygrad_ko.checking.searching import generators_of
from tinygrad_ko.checking.snapshot import Snapshot
from tinygrad_ko.checking.torch_layers import check_torch, is_torch
from tinygrad_ko.checking.whole import WholeCheck
from tinygrad_ko.core.modes import using
from tinygrad_ko.core.undo import dry_run


def gradcheck(
    f: Callable[..., Any],
    /,
    *args: Any,
    order: int = 1,
    forward: bool = False,
    gradient: Any = ...,
    upstream: Any = None,
    rtol: float = 1e-5,
) -> GradcheckReport:
    """Check the gradients of `f(*args)`, and of each op in it, against central differences.

    The check runs in float64, repeats random draws, and changes no Tensor. For a layer that has a
    `backward` of its own, and for PyTorch and JAX, use `check_layer`.

    Args:
        f: A function or a Module. All the parameters that it uses are checked.
        *args: Its arguments, which may be nested. The float ones are checked; if some of them
            require a gradient, then only those are.
        order: 2 checks the second derivatives too.
        forward: Whether to check forward mode too.
        gradient: For a plain NumPy `f`, the gradients that you computed: one for each argument,
            nested in the same way, with None for any to skip. It may also be a function of
            `args` that returns them.
        upstream: The incoming gradient from which `gradient` was computed, if `f` returns an
            array. For several results, pass a tuple.
        rtol: The relative error that is allowed.

    Returns:
        A report, which is true only for a pass.

    Examples:
        >>> x = np.array([0.5, 2.0])
        >>> tk.gradcheck(lambda x: tk.tanh(x).sum(), x)
        gradcheck passed: checked 2 ops and the gradient of x.
        >>> tk.gradcheck(lambda x: np.sum(x**2), x, gradient=-2 * x).pattern
        'wrong sign'
    """
    if not callable(f):
        advice = " Use tk.check_layer for a hand-written layer." * _is_handwritten(f)
        kind = type(f).__name__
        raise TypeError(f"gradcheck needs a function or a Module first, not a {kind}.{advice}")
    if order not in (1, 2) or not rtol >= 0:
        raise ValueError(f"order must be 1 or 2 and rtol at least 0, not {order} and {rtol}.")
    if gradient is ... and upstream is not None:
        raise TypeError("upstream= goes with gradient=. Without that, it is drawn at random.")
    if gradient is not ... and (forward or order == 2):
        raise TypeError("A hand-written gradient= can be checked only to first order, in reverse.")
    with _isolated(f, args):
        if gradient is not ...:
            layer = GivenGradient(f, args, gradient, upstream)
            if not layer.variables:
                return layer.blank_report()
            return HandwrittenCheck(layer, rtol).report()
        if is_torch(f, args) or is_jax(f, args):
            raise TypeError("gradcheck cannot run PyTorch's or JAX's backward. Use tk.check_layer.")
        if backward := bypassed_backward(f, args):
            raise TypeError(
                f"gradcheck would differentiate the forward pass by itself, and never run "
                f"{backward.__qualname__}. Use tk.check_layer on the layer that has it, or on the "
                "pair (forward, backward)."
            )
        return WholeCheck(f, args, rtol, order, forward).report()


def check_layer(
    layer: Any, /, *inputs: Any, skip: Collection[str] = (), rtol: float = 1e-5, **settings: Any
) -> GradcheckReport:
    """Run a layer's own backward pass, and check what it gives against central differences.

    Every call of the layer starts from the same state and repeats the same random draws. The layer
    and the inputs are left as they were.

    Args:
        layer: One of the following.

            - An object with `forward(*inputs)` and `backward(*douts)`. Its parameters are pairs
              of attributes such as `W` and `dW`, or `params` and `grads` as lists or dicts.
            - A pair `(forward, backward)`, where `forward` returns `(out, cache)` and `backward`
              takes `(dout, cache)`.
            - A `torch.autograd.Function`, a `torch.nn.Module` or a function of torch tensors.
            - A JAX function, with or without `custom_vjp`.
            - A Module or a function of Tensors, which goes to `gradcheck`.
        *inputs: The arguments of the forward pass.
        skip: The names of inputs and parameters that need no gradient.
        rtol: The relative error that is allowed. It is widened for code that rounds to float32.
        **settings: Keyword arguments for the forward pass.

    Returns:
        A report, which is true only for a pass. Its `inputs` has a status for each gradient.

    Examples:
        >>> class Scale:
        ...     def __init__(self, w):
        ...         self.w, self.dw = w, None
        ...
        ...     def forward(self, x):
        ...         self.x = x
        ...         return x * self.w
        ...
        ...     def backward(self, dout):
        ...         self.dw = (dout * self.x).mean(axis=0)  # this should be a sum
        ...         return dout * self.w
        >>> tk.check_layer(Scale(np.array([2.0, 3.0])), np.array([[1.0, 2.0], [3.0, 5.0]])).inputs
        {'x': 'pass', 'w': 'fail'}
    """
    if not rtol >= 0:
        raise ValueError(f"rtol must be at least 0, not {rtol}.")
    skip = [skip] if isinstance(skip, str) else skip
    owner = getattr(layer, "__self__", None)
    if _is_handwritten(owner) and layer == owner.forward:  # type: ignore[union-attr]
        layer = owner
    with _isolated(layer, inputs):
        if _is_handwritten(layer):
            state = Snapshot([layer, owner, inputs, settings])
            try:
                return HandwrittenCheck(NumpyLayer(layer, inputs, settings), rtol, skip).report()
            finally:
                state.restore()
        if isinstance(layer, type) and not hasattr(layer, "apply"):
            raise TypeError(f"check_layer needs an instance, such as {layer.__name__}(...).")
        if not callable(layer):
            raise TypeError(
                "check_layer needs an object with forward and backward, a pair (forward, "
                f"backward), a Module or a function, not a {type(layer).__name__}."
            )
        values = _inputs_and_result(layer, inputs, settings)
        if is_torch(layer, values):
            return check_torch(layer, inputs, settings, rtol, skip)
        if is_jax(layer, values):
            return HandwrittenCheck(JaxLayer(layer, inputs, settings), rtol, skip).report()
    if skip:
        raise TypeError("skip= is for hand-written layers. Here, set requires_grad on the inputs.")
    function = layer.apply if isinstance(layer, type) else layer  # type: ignore[attr-defined]
    if settings:
        function = functools.partial(function, **settings)
    return gradcheck(function, *inputs, rtol=rtol)


def _is_handwritten(layer: Any) -> bool:
    """Whether `layer` is a pair of functions, or an object whose `backward` one calls by hand."""
    if isinstance(layer, tuple | list):
        return len(layer) == 2 and all(map(callable, layer))
    has_both = all(callable(getattr(layer, name, None)) for name in ("forward", "backward"))
    return has_both and not isinstance(layer, type) and not _is_autograd_function(layer)


def _is_autograd_function(layer: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(layer, torch.autograd.Function)


def _inputs_and_result(layer: Any, inputs: Sequence[Any], settings: dict[str, Any]) -> list[Any]:
    """Given ndarrays, a plain function shows only by its result that it is written in JAX."""
    values = [inputs, settings]
    if "jax" in sys.modules and not is_torch(layer, values) and not is_jax(layer, values):
        copies = trees.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, inputs)
        with suppress(Exception), _isolated(layer, inputs):
            values.append(layer(*copies, **settings))
    return values


@contextmanager
def _isolated(*roots: Any) -> Iterator[None]:
    """Hide the check from the caller's transforms, and undo its writes and random draws."""
    with (
        dry_run(generators_of(*roots)),
        using(observers=(), records=True, differentiating=False, compiles=False),
        np.errstate(all="ignore"),
    ):
        yield
