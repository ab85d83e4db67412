"""`gradcheck`: is this gradient right, and if not, which op is to blame?"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko.checking.handwritten import HandwrittenCheck
from tinygrad_ko.checking.replay import generators_of
from tinygrad_ko.checking.report import GradcheckReport
from tinygrad_ko.checking.whole import WholeCheck
from tinygrad_ko.core.modes import using
from tinygrad_ko.core.undo import dry_run


def gradcheck(
    f: Callable[..., Any],
    /,
    *args: Any,
    order: int = 1,
    forward: bool = False,
    gradient: Any = None,
    upstream: Any = None,
    rtol: float = 1e-5,
) -> GradcheckReport:
    """Check the gradients of `f(*args)`, and of each op in it, against central differences.

    `f` is a function or a Module, and `args` may be nested. The check covers the float arguments
    (if some require a gradient, only those) and all parameters that `f` uses. It runs in float64,
    replays random draws, and changes no Tensor. `order=2` adds second derivatives, and
    `forward=True` forward mode. Relative errors below `rtol` are forgiven.

    For a plain NumPy `f`, pass your own `gradient`: one per argument, nested alike, with None for
    any to skip, or a function of `args` that gives them. If `f` returns an array, `upstream` is
    the incoming gradient that yours was computed from.
    """
    if not callable(f):
        raise TypeError(f"gradcheck needs a function or a Module first, not a {type(f).__name__}.")
    if order not in (1, 2) or not rtol >= 0:
        raise ValueError(f"order must be 1 or 2 and rtol at least 0, not {order} and {rtol}.")
    if gradient is None and upstream is not None:
        raise TypeError("upstream= goes with gradient=. Without that, it is drawn at random.")
    if gradient is not None and (forward or order == 2):
        raise TypeError("A hand-written gradient= can be checked only to first order, in reverse.")
    with (
        dry_run(generators_of(f, args)),
        using(observers=(), records=True, differentiating=False),
        np.errstate(all="ignore"),
    ):
        if gradient is not None:
            return HandwrittenCheck(f, args, gradient).report(upstream, rtol)
        return WholeCheck(f, args, rtol, order, forward).report()
