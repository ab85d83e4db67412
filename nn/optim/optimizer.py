"""What all optimizers share: parameter groups, state, and the loop over parameters."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Tensor, Value

Group: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Iterable[Tensor] | Iterable[Group]

_NEVER_NEGATIVE = (
    "lr", "momentum", "weight_decay", "eps", "alpha", "lr_decay", "initial_accumulator_value",
)  # fmt: skip


_BUILT_IN = "nn.optim.rules"


class _EagerUpdates:
    """Once an eager loop has spent a while on updates, they are compiled, for one pass over memory.

    The built-in rules use only exactly rounded arithmetic, so not a bit changes with that.
    """

    SECONDS_BEFORE_COMPILING, MOST_COMPILATIONS = 0.02, 8

    def __init__(self) -> None:
        self.seconds = 0.0
        self.steps = 0
        self.compiled: Any = None

    def run(self, optimizer: Optimizer) -> None:
        if self.compiled is not None and self.compiled.compilations < self.MOST_COMPILATIONS:
            self.compiled(optimizer)
            return
        start = time.perf_counter()
        optimizer._update_all()
        self.seconds += time.perf_counter() - start
        self.steps += 1
        if (
            self.compiled is None
            and self.seconds > self.SECONDS_BEFORE_COMPILING
            and self.steps >= 10
        ):
            self.compiled = tk.jit(Optimizer._update_all, threads=1)  # the BLAS has the other cores


class Optimizer:
    """The base of all optimizers. A subclass writes its rule once, in `update`.

    Whatever changes from step to step lives in the Tensors of `state`, so that `tk.jit` can
    compile `step` along with the rest.
    """

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                "An optimizer takes Tensors in a list, such as model.parameters() or [w], "
                f"but got a {type(params).__name__}."
            )
        items: list[Any] = list(params)
        if not items:
            raise ValueError("The optimizer got no parameters.")
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        self._eager_updates = _EagerUpdates()
        for group in items if isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Take on more parameters, with settings of their own: `{"params": ..., "lr": ...}`."""
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("Pass parameters in a list: a set's order changes from run to run.")
        params = [given] if isinstance(given, Tensor) else list(given)
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"An optimizer updates Tensors, but got a {type(param).__name__}.")
            if not param.is_leaf:
                raise ValueError("An optimizer updates leaves, but got the result of an op.")
        if any(param in self.state for param in params):
            raise ValueError("A parameter appears in more than one group.")
        group = {**self.defaults, **param_group, "params": list(dict.fromkeys(params))}
        _check_settings(group)
        self.state.update({param: {} for param in params})
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients. Until then, each `backward` adds to them."""
        for group in self.param_groups:
            for param in group["params"]:
                if set_to_none:
                    param.grad = None
                elif param.grad is not None:
                    param.grad = np.zeros(param.shape, param.dtype)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update each parameter that has a gradient. `closure` may compute the loss first."""
        loss = None if closure is None else tk.enable_grad()(closure)()
        with tk.no_grad():
            if tk.is_traced() or type(self).__module__ != _BUILT_IN:
                self._update_all()
            else:
                self._eager_updates.run(self)
        return loss

    def _update_all(self) -> None:
        for group in self.param_groups:
            lr = tk.live(group, "lr")
            for param in group["params"]:
                grad = param.grad
                if grad is not None:
                    self.update(param, -grad if group.get("maximize") else grad, lr, group)

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        """Set `param.data` to its next value. `lr` is for arithmetic, never for branching."""
        raise NotImplementedError(f"{type(self).__name__} must define update() or step().")

    def buffer(self, param: Tensor, name: str, start: float = 0.0) -> Tensor:
        """The state `name` of `param`, shaped like it and filled with `start` at first."""
        state = self.state[param]
        if name not in state:
            state[name] = Tensor(np.full(param.shape, start, param.dtype))
        return state[name]

    def count_step(self, param: Tensor) -> Tensor:
        """The number of this update of `param`, from 1, as a float64 scalar."""
        state = self.state[param]
        if "step" not in state:
            state["step"] = Tensor(0.0)
        state["step"].data = step = state["step"] + 1
        return step

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of state and settings, with each parameter replaced by its number."""
        numbers = {param: number for number, param in enumerate(parameters_of(self))}
        state = {
            number: {name: value.detach() for name, value in self.state[param].items()}
            for param, number in numbers.items()
            if self.state[param]
        }
        groups = [{**g, "params": [numbers[p] for p in g["params"]]} for g in self.param_groups]
        return {"state": state, "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`, whose values may be ndarrays. On an error nothing changes."""
        if differences := self.differences(state_dict):
            raise ValueError("The optimizer's state does not fit: " + "; ".join(differences) + ".")
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, value in copy.deepcopy(saved).items():
                if name != "params":  # JSON has turned tuples into lists
                    group[name] = tuple(value) if isinstance(group.get(name), tuple) else value
        for number, param in enumerate(parameters_of(self)):
            self.state[param] = {
                name: Tensor(value, dtype=np.float64 if name == "step" else param.dtype)
                for name, value in state_dict["state"].get(number, {}).items()
            }

    def differences(self, state_dict: Mapping[str, Any]) -> list[str]:
        """What keeps `state_dict` from being loaded, in words."""
        groups = state_dict["param_groups"]
        theirs, ours = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if theirs != ours:
            return [f"it has groups of {theirs} parameters, and this optimizer of {ours}"]
        if absent := [name for name in self.defaults if any(name not in g for g in groups)]:
            return [f"it is not from {type(self).__name__}, as it lacks {', '.join(absent)}"]
        return [
            f"{name} of parameter {number} has shape {value.shape}, not {param.shape}"
            for number, param in enumerate(parameters_of(self))
            for name, value in state_dict["state"].get(number, {}).items()
            if value.shape not in (param.shape, ())
        ]

    def __repr__(self) -> str:
        groups = [
            ", ".join(f"{name}={value}" for name, value in group.items() if name != "params")
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def _check_settings(group: Group) -> None:
    for name in _NEVER_NEGATIVE:
        if name in group:
            if not 0 <= group[name] < np.inf:
                raise ValueError(f"{name} must be a number from 0 up, but is {group[name]}.")
            group[name] = float(group[name])  # a NumPy float64 would promote float32 parameters
    if "betas" in group:
        group["betas"] = betas = tuple(map(float, group["betas"]))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, but are {betas}.")
    if group.get("nesterov") and (not group["momentum"] or group["dampening"]):
        raise ValueError("nesterov=True needs a momentum above 0 and no dampening.")
