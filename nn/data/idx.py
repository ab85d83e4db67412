"""IDX, the file format of MNIST: four bytes of type and rank, the lengths, then the numbers."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import numpy as np

from tinygrad_ko import Array

Examples: TypeAlias = tuple[Array, Array]

#: Twice the largest set in use (MNIST8M). A header that promises more is damaged.
MAX_BYTES = 16 * 2**30

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_FILE_NAME = (
    r"(?:.+[-_.])?(train|t10k|test)[-_.](images|labels)(?:[-_.]idx\d)?(?:[-_.]u?byte)?"
    r"(?: ?\(\d\))?(\.gz)?"  # browsers number a second download
)


def read_idx(path: str | os.PathLike[str]) -> Array:
    """The array in an IDX file, gzipped or not."""
    import gzip
    import zlib

    with open(path, "rb") as file:
        zipped = file.peek(2)[:2] == b"\x1f\x8b"  # browsers unpack files and leave the name
        try:
            return _parse(cast(BinaryIO, gzip.open(file)) if zipped else file, path)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error}). Get it again.") from None


def _parse(stream: BinaryIO, path: object) -> Array:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 0 < magic[3] <= 32:
        raise ValueError(f"{path} is not an IDX file: it starts with {magic!r}.")
    lengths = stream.read(4 * magic[3])
    if len(lengths) < 4 * magic[3]:
        raise EOFError("it ends inside its header")
    shape, dtype = tuple(np.frombuffer(lengths, ">u4").tolist()), np.dtype(_DTYPES[magic[2]])
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES:
        raise ValueError(f"{path} claims a shape of {shape}, over the limit of 16 GiB.")
    content = bytearray()  # grows with what is really there, whatever the header says
    while len(content) <= size and (piece := stream.read(2**20)):
        content += piece
    if len(content) < size:
        raise EOFError(f"shape {shape} needs {size:,} bytes, and {len(content):,} are there")
    if len(content) > size:
        raise ValueError(f"{path} holds more than the {size:,} bytes of its shape, {shape}.")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def read_images(path: str | os.PathLike[str]) -> Array:
    """Like `read_idx`, for a file that must hold images."""
    images = read_idx(path)
    if images.ndim < 2:
        raise ValueError(f"{path} should hold images, but has shape {images.shape}, like labels.")
    if images.size == 0:
        raise ValueError(f"{path} holds no images.")
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        number = np.isfinite(images).argmin() // images[0].size + 1
        raise ValueError(f"{path} has NaN or infinity in image {number}.")
    return images


def _read_examples(images_path: Path, labels_path: Path) -> Examples:
    images, labels = read_images(images_path), read_idx(labels_path)
    if labels.ndim != 1 or labels.dtype.kind == "f" or (labels < 0).any():
        raise ValueError(
            f"{labels_path} should hold labels, whole numbers from 0 up, "
            f"but has {labels.dtype} values of shape {labels.shape}."
        )
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images):,} images, but {labels_path} {len(labels):,} labels."
        )
    return images, labels.astype(np.int64)


def _find(folder: Path, split: str, kind: str) -> Path:
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir(), reverse=True):  # a plain file replaces its own .gz
        match = re.fullmatch(_FILE_NAME, path.name.lower())
        visible = match and not path.name.startswith(".")
        if match and visible and (match[1] == "train", match[2]) == (split == "train", kind):
            file = path / path.name if path.is_dir() else path  # as some unzip programs leave it
            if file.is_file():
                found[re.sub(r"[-_.]|gz$", "", path.name.lower())] = file
    if not found:
        example = f"{split}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise FileNotFoundError(f"{folder} has no file named like {example} or {example}.gz.")
    if len(found) > 1:
        names = ", ".join(sorted(path.name for path in found.values()))
        raise ValueError(f"{folder} holds several data sets ({names}). Keep one in a folder.")
    return found.popitem()[1]


def read_idx_folder(folder: str | os.PathLike[str]) -> tuple[Examples, Examples]:
    """`(images, labels)` for training and for testing, from four files named as MNIST's are."""
    folder = Path(folder)
    if list(folder.iterdir()) == [folder / "raw"]:  # as torchvision keeps them
        folder /= "raw"
    paths = [[_find(folder, s, k) for k in ("images", "labels")] for s in ("train", "t10k")]
    train, test = (_read_examples(*pair) for pair in paths)
    kinds = [f"{images.dtype} images of {images.shape[1:]}" for images, _ in (train, test)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"{paths[0][0]} has {kinds[0]}, but {paths[1][0]} {kinds[1]}.")
    return train, test
