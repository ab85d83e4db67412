"""How a checkpoint lies in a safetensors file. docs/training.md describes each format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nn.training.tensor_files import NOTES, StoredTensors, check_storable, checksum_of, serialize
from tinygrad_ko import Array, Tensor, Value

FORMAT = 2

_HEADER, _HEADER_CHECKSUM = "tinygrad_ko", "tinygrad_ko_checksum"
_OPTIMIZER, _ARRAYS = "__optimizer__.", "__arrays__."


class Checkpoint(NamedTuple):
    """What a file holds. `arrays` and `metadata` are the extras that were given to `save`."""

    weights: dict[str, Array]
    arrays: dict[str, Array]
    metadata: dict[str, Any]
    optimizer: dict[str, Any] | None
    scheduler: dict[str, Any] | None
    random_state: int | None


def to_chunks(checkpoint: Checkpoint, keeps_nesting: bool) -> Iterator[bytes | memoryview]:
    """The file's content. With `keeps_nesting`, the weights may be any nested data."""
    tensors: dict[str, Array] = {}
    nesting = _take_apart(checkpoint.weights, "", tensors)
    for name, value in checkpoint.arrays.items():
        tensors[_ARRAYS + name] = _storable(name, value)
    header = {
        "format": FORMAT,
        "random_state": checkpoint.random_state,
        "metadata": checkpoint.metadata,
        "scheduler": checkpoint.scheduler,
        "nesting": nesting if keeps_nesting else None,
    }
    if checkpoint.optimizer is not None:
        header["param_groups"] = checkpoint.optimizer["param_groups"]
        header["optimizer_state"] = _take_apart(checkpoint.optimizer["state"], _OPTIMIZER, tensors)
    header["checksums"] = {name: checksum_of(array) for name, array in tensors.items()}
    text = as_json(header)
    return serialize(tensors, {_HEADER: text, _HEADER_CHECKSUM: str(zlib.crc32(text.encode()))})


def as_json(data: Any) -> str:
    def plain(value: Any) -> Any:
        if not isinstance(value, np.generic | np.ndarray | Tensor):
            raise TypeError(
                f"A checkpoint's settings and metadata are JSON, which {value!r} is not."
            )
        return value.tolist()

    return json.dumps(data, default=plain)


def from_json(saved: Any, like: Any) -> Any:
    """`saved`, with the types that `like` shows it had: JSON has only lists, and text as keys."""
    with suppress(TypeError):  # `like` is not fit for JSON, so it was something else that was saved
        if json.loads(as_json(like)) == saved:
            return like
        if isinstance(saved, dict) and isinstance(like, dict):
            keys = dict(zip(json.loads(as_json(dict.fromkeys(like))), like, strict=False))
            return {
                keys.get(key, key): from_json(value, like[keys[key]]) if key in keys else value
                for key, value in saved.items()
            }
        if isinstance(saved, list) and isinstance(like, list) and len(saved) == len(like):
            return list(map(from_json, saved, like))
    return saved


def _storable(name: str, value: Value) -> Array:
    array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    check_storable(name, array)
    return array


def _take_apart(data: Any, path: str, tensors: dict[str, Array]) -> Any:
    """`data` as JSON that keeps its types. Arrays go to `tensors`, under their dotted paths."""
    if isinstance(data, Tensor | np.ndarray):
        name = path.removesuffix(".")
        while name in tensors or name == NOTES:  # as for {"a.b": ..., "a": {"b": ...}}
            name += "_"
        tensors[name] = _storable(name, data)
        return {"tensor" if isinstance(data, Tensor) else "array": name}
    if isinstance(data, Mapping):
        pairs = [
            (_take_apart(k, path, tensors), _take_apart(v, f"{path}{k}.", tensors))
            for k, v in data.items()
        ]
        return {"dict": pairs}
    if isinstance(data, list | tuple):
        items = [_take_apart(item, f"{path}{i}.", tensors) for i, item in enumerate(data)]
        return {"tuple": items} if isinstance(data, tuple) else items
    return data


def _put_together(
    data: Any, read: Callable[[str], Array], as_tensor: Callable[[Array], Any]
) -> Any:
    def build(data: Any) -> Any:
        match data:
            case {"tensor": name}:
                return as_tensor(read(name))
            case {"array": name}:
                return np.array(read(name))
            case {"dict": pairs}:
                return {build(key): build(value) for key, value in pairs}
            case {"tuple": items}:
                return tuple(map(build, items))
        return list(map(build, data)) if isinstance(data, list) else data

    return build(data)


class CheckpointFile:
    """A file whose checksums have been verified. Its arrays are read when they are asked for."""

    def __init__(self, tensors: StoredTensors) -> None:
        self._tensors, self.path = tensors, tensors.path
        self._header = header = _verified_header(tensors)
        extras = (_OPTIMIZER, _ARRAYS) if header else ()
        self.weights = tensors.part([name for name in tensors if not name.startswith(extras)])
        self.metadata: dict[str, Any] = header.get("metadata", {})
        self.scheduler: dict[str, Any] | None = header.get("scheduler")
        self.random_state: int | None = header.get("random_state")
        self.param_groups: list[dict[str, Any]] | None = header.get("param_groups")

    def _under(self, prefix: str) -> dict[str, str]:
        names = (name for name in self._tensors if name not in self.weights)
        return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}

    def arrays(self) -> dict[str, Array]:
        return {key: self._tensors[name].copy() for key, name in self._under(_ARRAYS).items()}

    def optimizer(self, keep: Callable[[Array], Array]) -> dict[str, Any] | None:
        """Its state dict. `keep` may copy the arrays, which are views of the file."""
        if self.param_groups is None:
            return None
        if self._header["format"] > 1:
            state = _put_together(self._header["optimizer_state"], self._tensors.__getitem__, keep)
        else:
            state = {}
            for path, name in self._under(_OPTIMIZER).items():
                number, _, key = path.partition(".")
                state.setdefault(int(number), {})[key] = keep(self._tensors[name])
        return {"state": state, "param_groups": self.param_groups}

    def state_dict(self) -> dict[Any, Any]:
        """The dict that was saved, or else the weights as Tensors."""
        flat = {"dict": [(name, {"tensor": name}) for name in self.weights]}
        nesting = self._header.get("nesting") or flat
        return dict(_put_together(nesting, self._tensors.__getitem__, Tensor))

    def read(self, loaded: Mapping[str, Array]) -> Checkpoint:
        """All of it, in memory. The weights in `loaded` are there already."""
        weights = {n: loaded[n] if n in loaded else self.weights[n].copy() for n in self.weights}
        optimizer = self.optimizer(np.array)
        return Checkpoint(
            weights, self.arrays(), self.metadata, optimizer, self.scheduler, self.random_state
        )


def _verified_header(tensors: StoredTensors) -> dict[str, Any]:
    """Empty for a file of another program."""
    path, notes = tensors.path, tensors.notes
    if _HEADER not in notes and _HEADER_CHECKSUM not in notes:
        return {}
    try:
        header: dict[str, Any] = json.loads(notes[_HEADER])
        version = int(header["format"])
        has_checksums = version > 1 or _HEADER_CHECKSUM in notes
        if version <= FORMAT:
            if has_checksums and int(notes[_HEADER_CHECKSUM]) != zlib.crc32(
                notes[_HEADER].encode()
            ):
                raise ValueError("wrong checksum")
            header["random_state"] = int(header["random_state"]) % 2**64
            header["metadata"] = dict(header["metadata"])
            checksums = dict(header["checksums"]) if has_checksums else {}
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} has a damaged header ({error!r}).") from None
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade tinygrad_ko."
        )
    for name in {**checksums, **dict.fromkeys(tensors)} if has_checksums else ():
        if name not in tensors or checksums.get(name) != checksum_of(tensors[name]):
            raise ValueError(
                f"{path} is damaged, or was changed by another program: {name} does not match "
                "its checksum. Use another copy of the file."
            )
    return header
