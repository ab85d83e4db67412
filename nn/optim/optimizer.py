"""What all optimizers share: parameter groups, state, and the loop over parameters."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Tensor, Value

Group: TypeAlias = dict[str, Any]
Parameters: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]

_NEVER_NEGATIVE = (
    "lr", "momentum", "weight_decay", "eps", "alpha", "rho", "lr_decay",
    "initial_accumulator_value",
)  # fmt: skip
#: Eager updates are compiled for this many elements in all, and in the average parameter.
_COMPILED_SIZE, _COMPILED_MEAN_SIZE = 2**15, 2**8
#: Each set of parameters that have gradients takes a compilation.
_MOST_COMPILATIONS = 8


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32: half precision has no room for `eps` or a gradient's square."""
    return x if x.dtype.itemsize > 2 else x.astype(np.float32)


def real_pairs(x: Tensor) -> Tensor:
    """`x`, or for complex numbers (...) their parts (..., 2)."""
    return tk.as_tensor(tk.view_as_real(x)) if x.dtype.kind == "c" else x


def _state_dtype(param: Tensor) -> np.dtype[Any]:
    if param.dtype.kind == "c":
        return np.finfo(param.dtype).dtype
    return param.dtype if param.dtype.itemsize > 2 else np.dtype(np.float32)


class Optimizer:
    """The base of all optimizers. A subclass writes its rule once, in `update`.

    Whatever changes from step to step lives in the Tensors of `state`, so that `tk.jit` can
    compile `step` along with the rest. `class Rule(Optimizer, exact=True)` states that `update`
    treats each element alone, by exactly rounded arithmetic, with no state but that of `buffer` and
    `count_step`. Eager updates then give the same bits in less time: large ones are compiled, and
    small parameters are updated together, as one vector.
    """

    #: Whether `step` evaluates the loss several times, and so must be given a closure.
    needs_closure: ClassVar[bool] = False
    _is_exact: ClassVar[bool] = False
    #: Those made with a `last_epoch` since the last load, which act on the rates together.
    replayed_schedules: Sequence[Any] = ()

    def __init_subclass__(cls, exact: bool = False) -> None:
        cls._is_exact = exact  # not inherited, as a subclass may change the rule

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
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self._compiled_update: Any = None
        for group in items if isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Take on more parameters, with settings of their own: `{"params": ..., "lr": ...}`."""
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("Pass parameters in a list: a set's order changes from run to run.")
        params = [given] if isinstance(given, Tensor) else list(given)
        names = {}
        if params and all(isinstance(item, tuple) for item in params):  # from named_parameters()
            names = {param: name for name, param in params}
            params = list(names)
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"An optimizer updates Tensors, but got a {type(param).__name__}.")
            if not param.is_leaf:
                raise ValueError("An optimizer updates leaves, but got the result of an op.")
        if not set(params).isdisjoint(parameters_of(self)):
            raise ValueError("A parameter appears in more than one group.")
        group = {**self.defaults, **param_group, "params": list(dict.fromkeys(params))}
        if names:
            group["param_names"] = list(names.values())
        _check_settings(group)
        self.state.update({param: {} for param in params})
        self.param_groups.append(group)
        if self._is_exact and self._compiled_update is None:
            sizes = [param.size for param in parameters_of(self)]
            if sum(sizes) >= max(_COMPILED_SIZE, _COMPILED_MEAN_SIZE * len(sizes)):
                self._compiled_update = tk.jit(Optimizer._update_all)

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
            compiled = self._compiled_update
            if tk.is_traced() or compiled is None or compiled.compilations >= _MOST_COMPILATIONS:
                self._update_all()
            else:
                compiled(self)
        return loss

    def _update_all(self) -> None:
        for group in self.param_groups:
            lr = tk.live(group, "lr")
            # Schedules move these too, which must cost no new trace in a group without gradients.
            if "momentum" in group:
                tk.live(group, "momentum")
            if "betas" in group:
                tk.live(group["betas"], 0)
            is_small = self._is_exact and self._compiled_update is None and len(group["params"]) > 2
            if not (is_small and self._update_together(lr, group)):
                for param in group["params"]:
                    self._update_one(param, lr, group)

    def _update_one(self, param: Tensor, lr: Value, group: Group) -> None:
        grad = param.grad
        if grad is not None:
            grad = widened(grad)
            update = self._update_pairs if param.dtype.kind == "c" else self.update
            update(param, -grad if group.get("maximize") else grad, lr, group)

    def _update_together(self, lr: Value, group: Group) -> bool:
        """Gives False, with nothing changed, if the parameters or their states are unlike."""
        params = tk.Bundle.with_gradients(group["params"])
        if params is None or params.dtype.kind != "f":
            return False
        states = [self.state[param] for param in params.members]
        bundles = _bundled(states) if any(states) else {}
        if bundles is None:
            return False
        state = self.state[params] = dict(bundles)
        if "step" in state:
            state["step"] = bundles["step"][0].copy()
        try:
            self._update_one(params, lr, group)
        finally:
            del self.state[params]
        if state.keys() != bundles.keys():  # the first step makes the state
            return False
        if "step" in state:
            bundles["step"].data = np.full(len(states), state["step"].item())
        for bundle in (params, *bundles.values()):
            bundle.spread()
        return True

    def _update_pairs(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        """To a rule, a complex parameter is real, with a last axis for its two parts."""
        pairs = real_pairs(param).copy()
        self.state[pairs] = self.state[param]
        try:
            self.update(pairs, real_pairs(grad), lr, group)
        finally:
            del self.state[pairs]
        param.data = tk.view_as_complex(pairs)

    def update(self, param: Tensor, grad: Tensor, lr: Value, group: Group) -> None:
        """Set `param.data` to its next value. `lr` is for arithmetic, never for branching."""
        raise NotImplementedError(f"{type(self).__name__} must define update() or step().")

    def buffer(self, param: Tensor, name: str, start: float = 0.0) -> Tensor:
        """The state `name` of `param`, shaped like it and filled with `start` at first."""
        state: dict[str, Tensor] = self.state[param]
        if name not in state:
            state[name] = Tensor(np.broadcast_to(start, param.shape), dtype=_state_dtype(param))
        return state[name]

    def count_step(self, param: Tensor) -> Tensor:
        """The number of this update of `param`, from 1, as a float64 scalar."""
        state: dict[str, Tensor] = self.state[param]
        if "step" not in state:
            state["step"] = Tensor(0.0)
        state["step"].data = step = state["step"] + 1
        return step

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of state and settings, with each parameter replaced by its number."""
        numbers = {param: number for number, param in enumerate(parameters_of(self))}
        state = {
            number: tk.trees.map_leaves(_snapshot, self.state[param])
            for param, number in numbers.items()
            if self.state.get(param)
        }
        groups = [
            {**copy.deepcopy(settings_of(g)), "params": [numbers[p] for p in g["params"]]}
            | ({"param_names": list(g["param_names"])} if "param_names" in g else {})
            for g in self.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`, whose values may be ndarrays. On an error nothing changes.

        State follows the parameters' names if both optimizers were given `named_parameters()`.
        """
        if differences := self.differences(state_dict):
            raise ValueError("The optimizer's state does not fit: " + "; ".join(differences) + ".")
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, value in copy.deepcopy(settings_of(saved)).items():
                # JSON has turned tuples into lists.
                group[name] = tuple(value) if isinstance(group.get(name), tuple) else value
        self.replayed_schedules = ()
        for param, number in self._numbers_in(state_dict).items():
            self.state[param] = {
                name: _restored(value, np.dtype(float) if name == "step" else _state_dtype(param))
                for name, value in state_dict["state"].get(number, {}).items()
            }

    def _numbers_in(self, state_dict: Mapping[str, Any]) -> dict[Tensor, int]:
        numbers: dict[Tensor, int] = {}
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            numbers |= zip(
                group["params"], saved_numbers(saved, group.get("param_names")), strict=True
            )
        return numbers

    def differences(self, state_dict: Mapping[str, Any]) -> list[str]:
        """What keeps `state_dict` from being loaded, in words."""
        groups = state_dict["param_groups"]
        theirs, ours = ([len(g["params"]) for g in side] for side in (groups, self.param_groups))
        if theirs != ours:
            return [f"it has groups of {theirs} parameters, and this optimizer of {ours}"]
        if absent := [name for name in self.defaults if any(name not in g for g in groups)]:
            return [f"it is not from {type(self).__name__}, as it lacks {', '.join(absent)}"]
        try:
            numbers = self._numbers_in(state_dict)
        except ValueError as error:
            return [str(error)]
        return [
            f"{name} of parameter {number} has shape {value.shape}, not {param.shape}"
            for param, number in numbers.items()
            for name, value in state_dict["state"].get(number, {}).items()
            if not self._fits(getattr(value, "shape", ()), param)
        ]

    def _fits(self, shape: tk.Shape, param: Tensor) -> bool:
        """Whether a piece of the state of `param` can have this shape."""
        return shape in (param.shape + (2,) * (param.dtype.kind == "c"), ())

    def __repr__(self) -> str:
        groups = [
            ", ".join(f"{name}={value}" for name, value in settings_of(group).items())
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"


def _bundled(states: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """A bundle for each name, if all states have the same names and the same step count."""
    names = states[0].keys()
    if any(state.keys() != names for state in states):
        return None
    bundles: dict[str, Any] = {name: tk.Bundle.of([x[name] for x in states]) for name in names}
    if any(bundle is None for bundle in bundles.values()):
        return None
    return None if "step" in names and len(set(bundles["step"].tolist())) > 1 else bundles


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def settings_of(group: Group) -> Group:
    """`group` without its parameters."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def saved_numbers(saved: Group, names: Sequence[str] | None) -> list[int]:
    """The numbers of a saved group's parameters, in the order of `names` if it has names too."""
    if names is None or saved.get("param_names", names) == names:
        return list(saved["params"])
    numbers = dict(zip(saved["param_names"], saved["params"], strict=True))
    if sorted(numbers) != sorted(names):
        odd = ", ".join(sorted(set(numbers) ^ set(names))) or "parameters of one name"
        raise ValueError(f"its parameter groups differ from this optimizer's in {odd}")
    return [numbers[name] for name in names]


def _snapshot(value: Any) -> Any:
    return tk.snapshot(value) if isinstance(value, Tensor) else copy.deepcopy(value)


def _restored(state: Any, dtype: np.dtype[Any]) -> Any:
    def restore(value: Any) -> Any:
        if not isinstance(value, Tensor | np.ndarray):
            return copy.deepcopy(value)
        return Tensor(value, dtype=None if value.dtype.kind in "iub" else dtype)

    return tk.trees.map_leaves(restore, state)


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
