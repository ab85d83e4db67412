"""L-BFGS: a quasi-Newton method for losses that are the same at each evaluation."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

import tinygrad_ko as tk
from nn.optim.line_search import Trial, strong_wolfe
from nn.optim.optimizer import Group, Optimizer, Parameters, parameters_of, real_pairs, widened
from tinygrad_ko import Array, Tensor


class LBFGS(Optimizer):
    """Estimates the curvature from the last `history_size` steps. `step` needs a closure.

    One `step` makes up to `max_iter` iterations and `max_eval` evaluations. Each iteration moves
    by `lr` times the estimated Newton step, or searches along it with "strong_wolfe".

    >>> p = nn.Parameter(0.0)
    >>> optimizer = nn.optim.LBFGS([p])
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = (p - 3) ** 2
    ...     loss.backward()
    ...     return loss
    >>> first_loss = optimizer.step(closure)
    >>> round(p.item(), 4)
    3.0
    """

    needs_closure = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
    ) -> None:
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f'line_search_fn is None or "strong_wolfe", not {line_search_fn!r}.')
        if min(max_iter, history_size) < 1:
            raise ValueError("max_iter and history_size must be at least 1.")
        settings = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, settings)

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS moves all parameters together, so it takes just one group.")
        super().add_param_group(param_group)

    def _fits(self, shape: tk.Shape, param: Tensor) -> bool:
        return shape in ((sum(map(_length, parameters_of(self))),), ())

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:
        """`closure` zeroes the gradients, computes the loss, calls `backward` and returns it.

        Returns the loss from before the step.
        """
        if closure is None:
            raise TypeError("LBFGS evaluates the loss many times. Call step(closure).")
        group, params = self.param_groups[0], parameters_of(self)
        state, least_change = self.state[params[0]], group["tolerance_change"]
        first_loss = tk.enable_grad()(closure)()
        loss, gradient, evaluations = _as_number(first_loss), _flat_gradient(params), 1

        def try_at(start: Array, direction: Array, length: float) -> Trial:
            nonlocal evaluations
            evaluations += 1
            _assign(params, start + length * direction)
            value, found = _as_number(tk.enable_grad()(closure)()), _flat_gradient(params)
            return Trial(length, value, found, float(found @ direction))

        for iteration in range(1, group["max_iter"] + 1):
            if abs(gradient).max() <= group["tolerance_grad"]:
                break
            # With no curvature known yet, a large gradient says nothing about the distance.
            length = group["lr"] * (1 if state else min(1, 1 / float(abs(gradient).sum())))
            direction = _direction(state, gradient, group["history_size"])
            here = Trial(0.0, loss, gradient, float(gradient @ direction))
            state["gradient"], state["move"] = Tensor(gradient), Tensor(0 * direction)
            if here.slope > -least_change:
                break
            start = _flat(params)
            attempt = functools.partial(try_at, start, direction)
            if group["line_search_fn"]:
                resolution = 1e-9 / float(abs(direction).max())
                trials = group["max_eval"] - evaluations
                found = strong_wolfe(attempt, here, length, resolution, trials)
            elif iteration < group["max_iter"]:
                found = attempt(length)
            else:  # the next call evaluates the loss there anyway
                found = here._replace(length=length)
            move = found.length * direction
            _assign(params, start + move)
            state["move"] = Tensor(move)
            has_settled = abs(move).max() <= least_change or abs(found.loss - loss) < least_change
            loss, gradient = found.loss, found.gradient
            if has_settled or evaluations >= group["max_eval"]:
                break
        return first_loss


def _as_number(loss: Tensor) -> float:
    return float(tk.as_tensor(loss).detach())


def _length(param: Tensor) -> int:
    return param.size * (2 if param.dtype.kind == "c" else 1)


def _flat(tensors: list[Tensor]) -> Array:
    return np.concatenate([real_pairs(widened(x.detach())).numpy().ravel() for x in tensors])


def _flat_gradient(params: list[Tensor]) -> Array:
    return _flat([tk.zeros_like(p) if p.grad is None else p.grad for p in params])


def _assign(params: list[Tensor], flat: Array) -> None:
    parts = np.split(flat, np.cumsum([*map(_length, params[:-1])], dtype=int))
    for param, part in zip(params, parts, strict=True):
        values = tk.view_as_complex(part.reshape(-1, 2)) if param.dtype.kind == "c" else part
        param.data = values.reshape(param.shape)


def _direction(state: dict[str, Any], gradient: Array, history_size: int) -> Array:
    """Minus the gradient times the inverse Hessian that the past moves imply, in two loops."""
    history = state.setdefault("history", [])
    if "move" in state:
        change = gradient - state["gradient"].numpy()
        if change @ state["move"].numpy() > 1e-10:  # or the estimate would not be convex
            history[:] = [*history, (state["move"], Tensor(change))][-history_size:]
    pairs = [(move.numpy(), change.numpy()) for move, change in history]
    curvatures = [move @ change for move, change in pairs]
    direction, shares = -gradient, []
    for (move, change), curvature in zip(pairs[::-1], curvatures[::-1], strict=True):
        shares.append(move @ direction / curvature)
        direction -= shares[-1] * change
    if pairs:
        direction *= curvatures[-1] / (pairs[-1][1] @ pairs[-1][1])
    for (move, change), curvature, share in zip(pairs, curvatures, shares[::-1], strict=True):
        direction += (share - change @ direction / curvature) * move
    return direction
