"""Which arrays of a batch are the model's inputs and which the targets, and how they are passed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tinygrad_ko as tk
from nn.module import Module

Path: TypeAlias = tuple[Any, ...]

TARGET_KEYS = ("target", "targets", "label", "labels", "y", "t")


class Form(NamedTuple):
    """A batch travels as a flat tuple, with the targets last. The trees hold places in it."""

    paths: tuple[Path, ...]  # the keys that lead to each array
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any  # None for data without targets

    def flatten(self, item: Any) -> list[Any]:
        """The arrays of a batch as the user gave it."""
        found = _by_path(item)
        if found.keys() != set(self.paths):
            raise ValueError(
                f"All batches must have one form, but one holds {_shown(tuple(found))} and the "
                f"first {_shown(self.paths)}."
            )
        return [found[path] for path in self.paths]

    def call(self, model: Module, parts: Sequence[Any]) -> tuple[Any, Any]:
        """The model's output, and the targets."""
        args, kwargs = [_filled(x, parts) for x in self.args], _filled(self.kwargs, parts)
        return model(*args, **kwargs), self.targets(parts)

    def targets(self, parts: Sequence[Any]) -> Any:
        return _filled(self.target, parts)

    def first_input(self, parts: Sequence[Any]) -> Any:
        return _filled([*self.args, *self.kwargs.values()][0], parts)

    def is_target(self, place: int) -> bool:
        return place in tk.trees.flatten(self.target)[0]


def _filled(tree: Any, parts: Sequence[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _filled(value, parts) for key, value in tree.items()}
    return None if tree is None else parts[tree]


def _by_path(item: Any, path: Path = ()) -> dict[Path, Any]:
    """Only the outermost list is a batch's own: one inside it is an array's rows."""
    if isinstance(item, Mapping):
        pairs = item.items()
    elif isinstance(item, tuple | list) and not path:
        pairs = dict(enumerate(item)).items()
    else:
        return {path: item}
    return {p: x for key, value in pairs for p, x in _by_path(value, (*path, key)).items()}


def _shown(paths: Sequence[Path]) -> str:
    return ", ".join("".join(f"[{key!r}]" for key in path) or "one array" for path in paths)


def accepts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Whether `function`, or a Module's `forward`, can be called with these arguments."""
    try:
        _signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function.forward if isinstance(function, Module) else function)


def form_of(item: Any, model: Module, target: str | bool) -> Form:
    """The form of batches like `item`. `target` is as in `fit`."""
    paths = list(_by_path(item))
    if not paths:
        raise ValueError("The data gave an empty batch.")
    if paths == [()]:
        return Form(((),), (0,), {}, None)
    key = _target_key(item, target)
    paths.sort(key=lambda path: path[0] == key)
    tree: dict[Any, Any] = {}
    for place, (*above, last) in enumerate(paths):
        branch = tree
        for step in above:
            branch = branch.setdefault(step, {})
        branch[last] = place
    inputs = {name: value for name, value in tree.items() if name != key}
    if not inputs:
        raise ValueError(f"A batch holds only its targets, {key!r}, and no input for the model.")
    if isinstance(item, Mapping):
        args, kwargs = _arguments(model, inputs, tree)
    else:
        args, kwargs = tuple(inputs.values()), {}
        if len(args) == 1 and isinstance(args[0], dict):
            args, kwargs = _arguments(model, args[0], args[0], unwraps=False)
    return Form(tuple(paths), args, kwargs, tree.get(key))


def _target_key(item: Any, target: str | bool) -> Any:
    if isinstance(target, str):
        if not isinstance(item, Mapping) or target not in item:
            held = _shown(list(_by_path(item)))
            raise ValueError(f"target={target!r} is no key of the batches, which hold {held}.")
        return target
    if not target or len(item) < 2:
        return None
    if not isinstance(item, Mapping):
        return len(item) - 1
    keys = [key for key in TARGET_KEYS if key in item]
    if len(keys) > 1:
        raise ValueError(f"{keys[0]!r} and {keys[1]!r} could each be the targets. Pass target=.")
    return keys[0] if keys else None


def _arguments(
    model: Module, inputs: dict[Any, Any], whole: dict[Any, Any], unwraps: bool = True
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """How `forward` takes a dict. It gets the targets only where it asks for them by name."""
    names = list(_signature(model).parameters)
    if names == ["batch"]:
        return (whole,), {}
    given = whole if whole.keys() - inputs.keys() <= set(names) else inputs
    if all(isinstance(key, str) for key in given) and accepts(model, **given):
        return (), given
    if accepts(model, inputs):
        return (tuple(inputs.values()) if unwraps and len(inputs) == 1 else (inputs,)), {}
    raise TypeError(
        f"{type(model).__name__}.forward takes {', '.join(names)}, but a batch has the inputs "
        f"{', '.join(map(str, inputs))}. Name its parameters after the keys."
    )
