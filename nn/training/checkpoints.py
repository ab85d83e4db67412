"""Checkpoints: one safetensors file, whose weights keep the names that PyTorch gives them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.optim import Optimizer
from nn.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from nn.optim.optimizer import saved_numbers
from nn.state import StateMismatch, load_state
from nn.training.checkpoint_format import Checkpoint as Checkpoint
from nn.training.checkpoint_format import CheckpointFile, from_json, to_chunks
from nn.training.files import PathLike, write_atomically
from nn.training.tensor_files import StoredTensors
from nn.training.two_layer_net import TwoLayerNet
from tinygrad_ko import Array, Tensor, Value

Model: TypeAlias = Module | Mapping[Any, Any]


def save(
    path: PathLike | Model | TwoLayerNet,
    model: Model | TwoLayerNet | PathLike,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    arrays: Mapping[str, Value] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write the state of all these and of the random stream. A crash leaves the old file whole.

    `model` is a Module, a state dict, or any nested dict of arrays and plain data. It may come
    before the path, as in PyTorch. `arrays` and `metadata`, which must be fit for JSON, come
    back from `load`.

    >>> nn.save("model.safetensors", nn.Linear(3, 2), metadata={"epoch": 5})
    >>> nn.read_checkpoint("model.safetensors").metadata
    {'epoch': 5}
    """
    if isinstance(model, str | os.PathLike):
        path, model = model, path
    model = model.params if isinstance(model, TwoLayerNet) else model
    if not isinstance(path, str | os.PathLike) or not isinstance(model, Module | Mapping):
        kinds = f"{type(path).__name__} and a {type(model).__name__}"
        raise TypeError(f"Pass a path and an nn.Module or a dict, not a {kinds}.")
    content = encode(model, optimizer, scheduler, arrays=arrays, metadata=metadata)
    write_atomically({Path(path): content})


def encode(
    model: Model,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    arrays: Mapping[str, Value] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Iterator[bytes | memoryview]:
    """The bytes that `save` writes, in pieces."""
    state = schedule = None
    if optimizer is not None:
        state = optimizer.state_dict()
        for group, names in zip(state["param_groups"], _names(model, optimizer), strict=False):
            group["param_names"] = names
    if scheduler is not None:
        schedule = {"kind": type(scheduler).__name__, "state": scheduler.state_dict()}
    weights: Any = model.state_dict() if isinstance(model, Module) else model
    random_state = tk.get_rng_state().item()
    checkpoint = Checkpoint(
        weights, dict(arrays or {}), dict(metadata or {}), state, schedule, random_state
    )
    return to_chunks(checkpoint, keeps_nesting=isinstance(model, Mapping))


def _names(model: Model, optimizer: Optimizer) -> list[list[str]]:
    """What `model` calls each group's parameters. Those that it does not hold are numbered."""
    if not isinstance(model, Module):
        return []
    known: dict[Tensor, str] = {}
    # The first name in the alphabet, so that a tied weight's does not depend on the order either.
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        known.setdefault(tensor, name)
    numbers = itertools.count()
    return [
        [
            known.get(param) or f"parameter {next(numbers)} outside the model"
            for param in group["params"]
        ]
        for group in optimizer.param_groups
    ]


@contextmanager
def opened(path: PathLike) -> Iterator[CheckpointFile]:
    with closing(StoredTensors(Path(path))) as tensors:
        yield CheckpointFile(tensors)


def read_checkpoint(path: PathLike) -> Checkpoint:
    """The contents of one of our checkpoints, or of any safetensors file or index of shards."""
    with opened(path) as file:
        return file.read({})


@overload
def load(path: PathLike) -> dict[Any, Any]: ...
@overload
def load(
    path: PathLike,
    model: Model | TwoLayerNet,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    strict: bool = True,
) -> Checkpoint: ...
def load(
    path: PathLike,
    model: Model | TwoLayerNet | None = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    strict: bool = True,
) -> Checkpoint | dict[Any, Any]:
    """Restore what is passed, and with an optimizer the random stream too, or on an error nothing.

    `path` is a file, an index of shards, or a folder with either. `model` is a Module or a state
    dict. Unless `strict`, the file may lack weights of the model or have others. Given a path
    alone, `load` returns the saved dict, or else the weights as a state dict.

    >>> trained, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    >>> nn.save("model.safetensors", trained)
    >>> checkpoint = nn.load("model.safetensors", fresh)
    >>> fresh.weight.tolist() == trained.weight.tolist()
    True
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Pass the path first, not a {type(path).__name__}.")
    model = model.params if isinstance(model, TwoLayerNet) else model
    if not isinstance(model, Module | Mapping) and (model, optimizer, scheduler) != (None,) * 3:
        raise TypeError(f"Pass the path and then an nn.Module, not a {type(model).__name__}.")
    with opened(path) as file:
        if model is None:
            return file.state_dict()
        restore(file, model, optimizer, scheduler, strict)
        state = model.state_dict() if isinstance(model, Module) else {}
        return file.read({name: tensor.numpy() for name, tensor in state.items()})


def restore(
    file: CheckpointFile,
    model: Model,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | None,
    strict: bool = True,
) -> None:
    """`load`, for a file that is open already."""
    problems, state = [], None
    if optimizer is not None:
        try:
            state = _state_by_name(file, model, optimizer)
            problems += [f"optimizer: {found}" for found in optimizer.differences(state)]
        except ValueError as error:
            problems.append(f"optimizer: {error}")
    if scheduler is not None:
        problems += [f"schedule: {found}" for found in _schedule_differences(file, scheduler)]
    try:
        with tk.dry_run() if problems else nullcontext():  # to list the model's problems too
            _load_weights(model, file.weights, strict, keep=not problems)
    except StateMismatch as error:
        problems = error.problems + problems
    if problems:
        heading = f"{file.path} does not fit, so nothing was loaded:"
        raise ValueError("\n  ".join([heading, *problems]))
    if scheduler is not None:
        _load_schedule(file, scheduler)
    if optimizer is not None and state is not None:
        optimizer.load_state_dict(state)
        tk.set_rng_state(np.array(file.random_state, np.uint64))


def _load_weights(model: Model, weights: Mapping[str, Array], strict: bool, keep: bool) -> None:
    if isinstance(model, Module):
        model.load_state_dict(weights, strict)
        return
    if not all(isinstance(value, Tensor | np.ndarray) for value in model.values()):
        raise TypeError("Only a flat dict of arrays can be filled. Use `state = nn.load(path)`.")
    with tk.no_grad():
        loaded = {name: Tensor(value) for name, value in model.items()}
        load_state(loaded, weights, strict, "dict")
        for name, value in loaded.items() if keep else ():
            model[name][...] = value.numpy()


def _state_by_name(file: CheckpointFile, model: Model, optimizer: Optimizer) -> dict[str, Any]:
    """The saved state, with each group's parameters in the order of this optimizer's."""
    state = file.optimizer(keep=lambda view: view)
    if state is None:
        raise ValueError("the file holds none")
    groups = list(map(dict, state["param_groups"]))
    for group, names in zip(groups, _names(model, optimizer), strict=False):
        group["params"] = saved_numbers(group, names)
        group.pop("param_names", None)
    return {**state, "param_groups": groups}


def _schedule_differences(file: CheckpointFile, scheduler: LRScheduler) -> list[str]:
    saved = file.scheduler or {"kind": "none"}
    if saved["kind"] != type(scheduler).__name__:
        return [f"the file holds {saved['kind']}"]
    return scheduler.differences(saved["state"])


def _load_schedule(file: CheckpointFile, scheduler: LRScheduler) -> None:
    assert file.scheduler is not None
    state = from_json(file.scheduler["state"], like=scheduler.state_dict())
    if "_last_lr" not in state and file.param_groups:  # format 1 kept the rates only there
        state = {**state, "_last_lr": [group["lr"] for group in file.param_groups]}
    scheduler.load_state_dict(state)
    if "_last_lr" not in state and not isinstance(scheduler, ReduceLROnPlateau):
        scheduler.replay(scheduler.last_epoch)
