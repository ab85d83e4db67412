"""The update rules. Each formula is a composite: plain NumPy when eager, inlined by `tk.jit`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypedDict, Unpack

import tinygrad_ko as tk
from nn.optim.optimizer import Group, Optimizer, Parameters, widened
from tinygrad_ko import Tensor, Value


@tk.composite()
def add_scaled(x: Value, y: Value, scale: Value) -> Value:
    return y * scale + x


@tk.composite()
def running_mean(mean: Value, x: Value, decay: Value) -> Value:
    return (x - mean) * (1 - decay) + mean


@tk.composite()
def running_square(mean: Value, x: Value, decay: Value) -> Value:
    return (x * x - mean) * (1 - decay) + mean


@tk.composite()
def descend_normalized(x: Value, direction: Value, square: Value, lr: Value, eps: Value) -> Value:
    return direction / (tk.sqrt(square) + eps) * -lr + x


@tk.composite()
def descend_unbiased(
    x: Value, mean: Value, square: Value, step: Value, lr: Value, beta1: Value, **fixed: float
) -> Value:
    """Adam's bias corrections, folded into two scalars so that no element pays for them."""
    step = step[()]  # NumPy's power of scalars is the C library's, as compiled code's is
    root = tk.sqrt(1 - fixed["beta2"] ** step)
    rate, eps = lr * root / (1 - beta1**step), fixed["eps"] * root
    return descend_normalized(x, mean, square, rate.astype(mean.dtype), eps.astype(mean.dtype))


def _decayed(grad: Tensor, param: Tensor, group: Group) -> Tensor:
    decay = group["weight_decay"]
    return add_scaled(grad, widened(param), decay) if decay else grad


class Hints(TypedDict, total=False):
    """With these, PyTorch chooses among its implementations of a rule. They change nothing here."""

    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: Literal[False]


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` without what is no setting."""
    hints = arguments["hints"]
    if unknown := hints.keys() - Hints.__optional_keys__:
        raise TypeError(f"{type(arguments['self']).__name__} has no argument {min(unknown)!r}.")
    if hints.get("differentiable"):
        raise ValueError("differentiable=True is not supported. Write the update with tk.grad.")
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "hints", "__class__")}


class SGD(Optimizer, exact=True):
    """Stochastic gradient descent, with momentum, Nesterov's look-ahead and weight decay.

    For a parameter p and g = p.grad + weight_decay * p, a step is:

        v = momentum * v + (1 - dampening) * g    # v = g in the first step, or without momentum
        p = p - lr * v                            # with nesterov, p - lr * (g + momentum * v)

    `params` holds Tensors, or dicts with the key "params" and settings for that group.

    >>> p = nn.Parameter([1.0, 2.0])
    >>> optimizer = nn.optim.SGD([p], lr=0.25)
    >>> optimizer.zero_grad()
    >>> (p * p).sum().backward()
    >>> optimizer.step()
    >>> p.tolist()
    [0.5, 1.0]
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(params, _settings(locals()))

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        grad = _decayed(grad, param, group)
        if group["momentum"]:
            momentum, velocity = tk.live(group, "momentum"), self.buffer(param, "momentum_buffer")
            if group["dampening"]:  # of every step but the first
                later = (self.count_step(param) > 1).astype(grad.dtype)
                grad = grad * (1 - later * group["dampening"])
            velocity.data = add_scaled(grad, velocity, momentum)
            grad = add_scaled(grad, velocity, momentum) if group["nesterov"] else velocity
        param.data = add_scaled(param, grad, -lr)


class Adagrad(Optimizer, exact=True):
    """Divides each gradient by the root of the sum of all its squares so far.

    For a parameter p and g = p.grad + weight_decay * p, step number t is:

        s = s + g**2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    >>> p = nn.Parameter(1.0)
    >>> (5 * p).backward()
    >>> nn.optim.Adagrad([p], lr=0.1).step()
    >>> round(p.item(), 4)
    0.9
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(params, _settings(locals()))

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        grad = _decayed(grad, param, group)
        total = self.buffer(param, "sum", group["initial_accumulator_value"])
        total.data = add_scaled(total, grad, grad)
        rate = lr / (1 + (self.count_step(param) - 1) * group["lr_decay"])
        param.data = descend_normalized(param, grad, total, rate.astype(grad.dtype), group["eps"])


class Adadelta(Optimizer, exact=True):
    """Scales each gradient by the ratio of the recent steps' size to the recent gradients'.

    For a parameter p and g = p.grad + weight_decay * p, a step is:

        s = rho * s + (1 - rho) * g**2
        d = sqrt(u + eps) / sqrt(s + eps) * g
        u = rho * u + (1 - rho) * d**2
        p = p - lr * d

    >>> p = nn.Parameter(1.0)
    >>> (5 * p).backward()
    >>> nn.optim.Adadelta([p]).step()
    >>> round(p.item(), 4)
    0.9968
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        if not 0 <= rho <= 1:
            raise ValueError(f"rho must be from 0 to 1, but is {rho}.")
        super().__init__(params, _settings(locals()))

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        grad, rho, eps = _decayed(grad, param, group), group["rho"], group["eps"]
        square, step_square = self.buffer(param, "square_avg"), self.buffer(param, "acc_delta")
        square.data = running_square(square, grad, rho)
        step = tk.sqrt(step_square + eps) / tk.sqrt(square + eps) * grad
        step_square.data = running_square(step_square, step, rho)
        param.data = add_scaled(param, step, -lr)


class RMSprop(Optimizer, exact=True):
    """Divides each gradient by the root of a running mean of its squares.

    For a parameter p and g = p.grad + weight_decay * p, a step is:

        s = alpha * s + (1 - alpha) * g**2
        p = p - lr * g / (sqrt(s) + eps)

    `centered` subtracts the square of the mean gradient from s, and `momentum` is as in SGD.

    >>> p = nn.Parameter(1.0)
    >>> (5 * p).backward()
    >>> nn.optim.RMSprop([p], lr=0.01).step()
    >>> round(p.item(), 4)
    0.9
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(params, _settings(locals()))

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        grad = _decayed(grad, param, group)
        square = self.buffer(param, "square_avg")
        square.data = running_square(square, grad, group["alpha"])
        if group["centered"]:
            mean = self.buffer(param, "grad_avg")
            mean.data = running_mean(mean, grad, group["alpha"])
            square = tk.maximum(square - mean * mean, 0)  # rounding can take a variance below 0
        if group["momentum"]:
            velocity = self.buffer(param, "momentum_buffer")
            kept = velocity * tk.live(group, "momentum")
            velocity.data = descend_normalized(kept, grad, square, -1.0, group["eps"])
            param.data = add_scaled(param, velocity, -lr)
        else:
            param.data = descend_normalized(param, grad, square, lr, group["eps"])


class Adam(Optimizer, exact=True):
    """Follows a running mean of the gradients, divided by the root of one of their squares.

    For a parameter p, g = p.grad + weight_decay * p and betas = (b1, b2), step number t is:

        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        p = p - lr * m / (1 - b1**t) / (sqrt(v / (1 - b2**t)) + eps)

    `amsgrad` uses the largest v so far.

    >>> p = nn.Parameter([1.0, 1.0])
    >>> (p * [5.0, -0.01]).sum().backward()
    >>> nn.optim.Adam([p], lr=0.1).step()  # the first step is lr, whatever the gradient's size
    >>> print(p.numpy().round(4))
    [0.9 1.1]
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(params, _settings(locals()))

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        start, beta1, beta2 = param, tk.live(group["betas"], 0), group["betas"][1]
        if not group["decoupled_weight_decay"]:
            grad = _decayed(grad, param, group)
        elif group["weight_decay"]:
            start = widened(param) * (1 - lr * group["weight_decay"])
        mean, square = self.buffer(param, "exp_avg"), self.buffer(param, "exp_avg_sq")
        mean.data = running_mean(mean, grad, beta1)
        square.data = running_square(square, grad, beta2)
        if group["amsgrad"]:
            largest = self.buffer(param, "max_exp_avg_sq")
            largest.data = square = tk.maximum(largest, square)
        step = self.count_step(param)
        param.data = descend_unbiased(
            start, mean, square, step, lr, beta1, beta2=beta2, eps=group["eps"]
        )


class AdamW(Adam, exact=True):
    """Adam whose weight decay shrinks the weights directly instead of entering the gradient.

    A step is p = p * (1 - lr * weight_decay), and then Adam's.

    >>> p = nn.Parameter(1.0)
    >>> (5 * p).backward()
    >>> nn.optim.AdamW([p], lr=0.1, weight_decay=0.5).step()
    >>> round(p.item(), 4)
    0.85
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **hints: Unpack[Hints],
    ) -> None:
        super().__init__(params, **_settings(locals()), decoupled_weight_decay=True)

    def differences(self, state_dict: Mapping[str, Any]) -> list[str]:
        if any(g.get("decoupled_weight_decay") is False for g in state_dict["param_groups"]):
            return ["it is from Adam, whose weight decay is not AdamW's"]
        return super().differences(state_dict)
