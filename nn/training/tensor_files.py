"""safetensors files, read and written one tensor at a time, so that no model is in memory twice."""

from __future__ import annotations

import copy
import json
import math
import mmap
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Array, view_as_real

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("float", "int", "uint")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_DTYPES["C64"] = "complex64"
_CODES = {name: code for code, name in _DTYPES.items()}
#: The key of the metadata in a header, which no tensor may have.
NOTES = "__metadata__"
#: The format has no complex128. This note names the tensors stored as float64 of shape (..., 2).
_PAIRED = "complex128"


def _bytes_of(array: Array) -> memoryview:
    little = array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
    return np.ascontiguousarray(little).reshape(-1).view(np.uint8).data


def checksum_of(array: Array) -> int:
    """The CRC-32 of the dtype's name, the shape and the bytes."""
    layout = f"{array.dtype.name}{list(array.shape)}".encode()
    return zlib.crc32(_bytes_of(array), zlib.crc32(layout))


def check_storable(name: str, array: Array) -> None:
    if array.dtype.name not in _CODES and array.dtype != np.complex128:
        raise TypeError(f"A checkpoint holds arrays of numbers, but {name} is {array.dtype}.")


def serialize(
    arrays: Mapping[str, Array], notes: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """A file's content, in pieces that share the arrays' memory."""
    if paired := [name for name, array in arrays.items() if array.dtype == np.complex128]:
        arrays = {**arrays, **{name: view_as_real(arrays[name]) for name in paired}}
        notes = {**notes, _PAIRED: json.dumps(paired)}
    widest_first = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # keeps all aligned
    header: dict[str, Any] = {NOTES: dict(notes), **dict.fromkeys(arrays)}
    end = 0
    for name in widest_first:
        array = arrays[name]
        start, end = end, end + array.nbytes
        code = _CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (_bytes_of(arrays[name]) for name in widest_first)


class _Entry(NamedTuple):
    memory: mmap.mmap
    offset: int
    dtype: np.dtype[Any]
    shape: list[int]


class StoredTensors(Mapping[str, Array]):
    """The tensors of a file, of the shards that an index names, or of a folder with either.

    Each is a read-only view of the file. `notes` is the metadata of a single file.
    """

    def __init__(self, path: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        self._last_read: mmap.mmap | None = None
        self.notes: dict[str, str] = {}
        self.path = path = _file_in(path) if path.is_dir() else path
        if not path.name.endswith(".index.json"):
            self.notes = self._add(path)
            return
        shards = _read_index(path)
        for shard in dict.fromkeys(shards.values()):
            self._add(path.with_name(shard))
        if absent := [name for name in shards if name not in self._entries]:
            raise ValueError(f"{path} lists {absent[0]}, but {shards[absent[0]]} lacks it.")

    def _add(self, path: Path) -> dict[str, str]:
        with path.open("rb") as file:
            _validate(path, file.read(4))
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 8 + int.from_bytes(memory[:8], "little")
        header = json.loads(memory[8:start])
        notes: dict[str, str] = header.pop(NOTES, None) or {}
        paired = json.loads(notes.pop(_PAIRED, "[]"))
        for name, entry in header.items():
            if name in self._entries:
                raise ValueError(f"{name} is in {path} and in another shard too.")
            offset, dtype = start + entry["data_offsets"][0], _dtype(path, name, entry["dtype"])
            shape = entry["shape"]
            if name in paired and dtype == np.float64 and shape[-1:] == [2]:
                dtype, shape = np.dtype(np.complex128), shape[:-1]
            self._entries[name] = _Entry(memory, offset, dtype, shape)
        return notes

    def __getitem__(self, name: str) -> Array:
        memory, offset, dtype, shape = self._entries[name]
        if self._last_read is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._last_read.madvise(mmap.MADV_DONTNEED)  # or the whole file would stay resident
        self._last_read = memory
        return np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def part(self, names: list[str]) -> StoredTensors:
        """Only these tensors."""
        part = copy.copy(self)
        part._entries = {name: self._entries[name] for name in names}
        return part

    def close(self) -> None:
        """Let go of the files, which Windows cannot replace while they are mapped."""
        for memory in {entry.memory for entry in self._entries.values()}:
            with suppress(BufferError):  # a view is still in use, and closes it when it goes
                memory.close()


def _validate(path: Path, beginning: bytes) -> None:
    import safetensors

    if beginning == b"PK\x03\x04":
        raise ValueError(
            f"{path} is a zip archive, as torch.save writes, and pickles are never opened. "
            "Write it with safetensors.torch.save_file(model.state_dict(), path)."
        )
    try:
        if not beginning:
            raise ValueError("it is empty")
        with safetensors.safe_open(path, "numpy"):  # checks the header against the file's length
            pass
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is truncated, or is no safetensors file ({error}).") from None


def _dtype(path: Path, name: str, code: str) -> np.dtype[Any]:
    if code not in _DTYPES:
        raise ValueError(f"{path} holds {name} as {code}. Save it as float16 or wider.")
    return np.dtype(tk.bfloat16 if code == "BF16" else _DTYPES[code])


def _file_in(folder: Path) -> Path:
    for pattern in ("model.safetensors", "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise ValueError(f"{folder} holds {found[0].name} and {found[1].name}. Name one.")
        if found:
            return found[0]
    raise FileNotFoundError(f"{folder} holds no .safetensors file.")


def _read_index(path: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    try:
        shards = dict(json.loads(path.read_bytes())["weight_map"])
        elsewhere = [shard for shard in shards.values() if Path(shard).name != shard]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is no index of shards ({error!r}).") from None
    if elsewhere:
        raise ValueError(f"{path} names {elsewhere[0]}, but shards must lie beside their index.")
    return shards
