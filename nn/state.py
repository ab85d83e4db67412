"""Loading named values into Tensors: all of them, or none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Array, Tensor


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(strict=False)` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class StateMismatch(RuntimeError):
    """A state dict does not fit. `problems` has each reason."""

    problems: list[str]


def load_state(
    targets: Mapping[str, Tensor], values: Mapping[str, Any], strict: bool, owner: str
) -> IncompatibleKeys:
    """Values are fetched one at a time and not kept, so `values` may read them from a file."""

    def fetch(name: str) -> Tensor | Array:
        """A Tensor stays one, so that `jit` can follow it."""
        value = values[name]
        return value.detach() if isinstance(value, Tensor) else np.asarray(value)

    sources: dict[Tensor, str] = {}
    problems = []
    for name, target in targets.items():
        if name not in values:
            continue
        array, first = fetch(name), sources.setdefault(target, name)
        if array.shape != target.shape:
            problems.append(f"{name} has shape {array.shape}, but the model's is {target.shape}")
        elif not np.can_cast(_plain(array.dtype), _plain(target.dtype), "same_kind"):
            problems.append(f"{name} holds {array.dtype}, but the model's is {target.dtype}")
        elif first != name and values[first] is not values[name] and _differ(fetch(first), array):
            problems.append(f"{first} and {name} differ, but are tied in the model")
    keys = IncompatibleKeys(
        [name for name, target in targets.items() if target not in sources],
        [name for name in values if name not in targets],
    )
    if strict:
        labelled = zip(("missing", "unexpected"), keys, strict=True)
        problems += [f"{kind}: {', '.join(map(str, names))}" for kind, names in labelled if names]
    if problems:
        heading = f"The state does not fit this {owner}, so nothing was loaded:"
        error = StateMismatch("\n  ".join([heading, *problems]))
        error.problems = problems
        raise error
    # The module's own Tensors may be among the values, under other names.
    taken = {name: fetch(name) for name in sources.values() if isinstance(values[name], Tensor)}
    for target, name in sources.items():
        array = taken[name] if name in taken else fetch(name)
        if array.nbytes > 2**24:  # frees the old values first
            target.data = tk.broadcast_to(tk.zeros((), target.dtype), target.shape)
        target.data = array.astype(target.dtype, copy=False)
    return keys


def _differ(a: Tensor | Array, b: Tensor | Array) -> bool:
    return a.shape != b.shape or bool(((a != b) & ((a == a) | (b == b))).any())  # NaN equals NaN


def _plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy does not count bfloat16 among the floats."""
    return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype
