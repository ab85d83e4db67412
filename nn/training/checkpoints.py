"""Checkpoints: one safetensors file, whose weights keep the names that PyTorch gives them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.optim import Optimizer
from nn.optim.lr_scheduler import LRScheduler
from nn.training.files import PathLike, write_atomically
from tinygrad_ko import Array, Value

FORMAT = 1

_HEADER_KEY, _OPTIMIZER, _ARRAYS = "tinygrad_ko", "__optimizer__.", "__arrays__."
_DTYPES = {"BOOL": "?"} | {
    f"{kind.upper()}{8 * size}": f"<{kind}{size}"
    for kind in "fiu"
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
}


class Checkpoint(NamedTuple):
    """What a file holds. `arrays` and `metadata` are the extras that were given to `save`."""

    weights: dict[str, Array]
    arrays: dict[str, Array]
    metadata: dict[str, Any]
    optimizer: dict[str, Any] | None
    scheduler: dict[str, Any] | None
    random_state: int | None


def save(
    path: PathLike,
    model: Module,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    arrays: Mapping[str, Value] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write the state of all these and of the random stream. A crash leaves the old file whole.

    `arrays` and `metadata`, which must be fit for JSON, come back from `load`.
    """
    content = encode(model, optimizer, scheduler, arrays=arrays, metadata=metadata)
    write_atomically({Path(path): content})


def encode(
    model: Module,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    arrays: Mapping[str, Value] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> bytes:
    """The bytes that `save` writes."""
    import safetensors.numpy

    _check_is_module(model)
    tensors: dict[str, Value] = dict(model.state_dict())
    tensors |= {_ARRAYS + name: value for name, value in (arrays or {}).items()}
    header = {
        "format": FORMAT,
        "random_state": tk.get_rng_state().item(),
        "metadata": dict(metadata or {}),
    }
    if optimizer is not None:
        state = optimizer.state_dict()
        header["param_groups"] = state["param_groups"]
        for number, values in state["state"].items():
            tensors |= {f"{_OPTIMIZER}{number}.{name}": value for name, value in values.items()}
    if scheduler is not None:
        header["scheduler"] = {"kind": type(scheduler).__name__, "state": scheduler.state_dict()}
    return safetensors.numpy.save(
        {name: _storable(name, value) for name, value in tensors.items()},
        {_HEADER_KEY: json.dumps(header, default=_as_json)},
    )


def _check_is_module(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"Pass the path and then an nn.Module, not a {type(model).__name__}.")


def _storable(name: str, value: Value) -> Array:
    """safetensors writes an array's memory as it lies, so it must lie in C order."""
    array = np.asarray(value.numpy() if isinstance(value, tk.Tensor) else value, order="C")
    if array.dtype.kind not in "fiub" or array.itemsize > 8:
        raise TypeError(f"A checkpoint holds arrays of numbers, but {name} is {array.dtype}.")
    return array


def _as_json(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray | tk.Tensor):
        raise TypeError(f"A checkpoint's settings and metadata are JSON, which {value!r} is not.")
    return value.tolist()


def read_checkpoint(path: PathLike) -> Checkpoint:
    """The contents of one of our checkpoints, or of any safetensors file."""
    import safetensors

    content = Path(path).read_bytes()
    try:
        views = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        if content[:4] == b"PK\x03\x04":
            raise ValueError(
                f"{path} is a zip archive, as torch.save writes, and pickles are never opened. "
                "Write it with safetensors.torch.save_file(model.state_dict(), path)."
            ) from None
        raise ValueError(f"{path} is truncated, or is no safetensors file ({error}).") from None
    notes = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__")
    del content
    tensors = {name: _decoded(path, name, view) for name, view in sorted(views)}
    if _HEADER_KEY not in (notes or {}):
        return Checkpoint(tensors, {}, {}, None, None, None)
    try:
        header = json.loads(notes[_HEADER_KEY])
        if header["format"] <= FORMAT:
            return _sorted_out(tensors, header)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} has a damaged header ({error!r}).") from None
    raise ValueError(
        f"{path} has format {header['format']}, and this release reads up to {FORMAT}. "
        "Upgrade tinygrad_ko."
    )


def _decoded(path: PathLike, name: str, view: dict[str, Any]) -> Array:
    if view["dtype"] == "BF16":  # the upper half of a float32
        flat = (np.frombuffer(view["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif view["dtype"] in _DTYPES:
        flat = np.frombuffer(view["data"], _DTYPES[view["dtype"]])
    else:
        raise ValueError(f"{path} holds {name} as {view['dtype']}. Save it as float16 or wider.")
    return flat.reshape(view["shape"])


def _sorted_out(tensors: dict[str, Array], header: dict[str, Any]) -> Checkpoint:
    weights, arrays = {}, {}
    state: dict[int, dict[str, Array]] = {}
    for name, array in tensors.items():
        if name.startswith(_OPTIMIZER):
            number, _, key = name.removeprefix(_OPTIMIZER).partition(".")
            state.setdefault(int(number), {})[key] = array
        elif name.startswith(_ARRAYS):
            arrays[name.removeprefix(_ARRAYS)] = array
        else:
            weights[name] = array
    groups = header.get("param_groups")
    optimizer = None if groups is None else {"state": state, "param_groups": groups}
    random_state = int(header["random_state"]) % 2**64
    return Checkpoint(
        weights, arrays, dict(header["metadata"]), optimizer, header.get("scheduler"), random_state
    )


def load(
    path: PathLike,
    model: Module,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    *,
    strict: bool = True,
) -> Checkpoint:
    """Restore what is passed, and with an optimizer the random stream too, or on an error nothing.

    Unless `strict`, the file may lack weights of the model or have others.
    """
    checkpoint = read_checkpoint(path)
    restore(checkpoint, path, model, optimizer, scheduler, strict)
    return checkpoint


def restore(
    checkpoint: Checkpoint,
    path: PathLike,
    model: Module,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | None,
    strict: bool = True,
) -> None:
    """`load`, for a checkpoint that has been read already."""
    _check_is_module(model)
    problems = []
    if optimizer is not None:
        saved = checkpoint.optimizer
        found = ["the file holds none"] if saved is None else optimizer.differences(saved)
        problems += [f"optimizer: {difference}" for difference in found]
    schedule = checkpoint.scheduler or {"kind": "none"}
    if scheduler is not None and schedule["kind"] != type(scheduler).__name__:
        problems.append(f"schedule: the file holds {schedule['kind']}")
    before = model.state_dict()
    try:
        model.load_state_dict(checkpoint.weights, strict)
    except RuntimeError as error:
        problems = [line.strip() for line in str(error).splitlines()[1:]] + problems
    if problems:
        model.load_state_dict(before)
        raise ValueError("\n  ".join([f"{path} does not fit, so nothing was loaded:", *problems]))
    if scheduler is not None:
        scheduler.load_state_dict(schedule["state"])
    if optimizer is not None and checkpoint.optimizer is not None:
        optimizer.load_state_dict(checkpoint.optimizer)
        tk.set_rng_state(np.array(checkpoint.random_state, np.uint64))
