"""Object code on disk. Whatever goes wrong here costs a compilation, and nothing else."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from tinygrad_ko.core.process import cache_folder

MOST_BYTES = 256 << 20
_DIGEST_BYTES = 32


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    """The code stored under `key`, if it is there and whole."""
    path = cache_folder() / "kernels" / f"{key}.o"
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used go first
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _seal(key, code) else None


def write(key: str, code: bytes) -> None:
    """Store `code`, so that other processes see all of it or none."""
    folder = cache_folder() / "kernels"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{key}.{os.urandom(8).hex()}.part"
        draft.write_bytes(_seal(key, code) + code)
        draft.replace(folder / f"{key}.o")
        # Listing the folder is slow, so only large files and one key in 16 lead to it.
        if key.startswith("0") or len(code) > MOST_BYTES >> 8:
            _trim(folder)


def _trim(folder: Path) -> None:
    total = 0
    files = [(entry.stat(), entry.path) for entry in os.scandir(folder)]
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += max(status.st_size, 4096)
        if total > MOST_BYTES:
            os.remove(path)
