"""Files that are replaced whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def write_atomically(contents: Mapping[Path, bytes | Iterable[bytes | memoryview]]) -> None:
    """Write each file beside its place, and move them in only once all are on the disk."""
    moves = []
    try:
        for given, content in contents.items():
            path = given.resolve()  # keeps a symbolic link a link
            if path.is_dir():
                raise IsADirectoryError(f"{given} is a folder, so it cannot be written as a file.")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
            with open(partial, "xb") as file:
                moves.append((partial, path))
                if path.exists():
                    partial.chmod(path.stat().st_mode)
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
        for partial, path in moves:
            partial.replace(path)
    finally:
        for partial, _ in moves:
            partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Delete what killed processes left of their attempts to write `path`."""
    import glob

    path = path.resolve()
    for partial in path.parent.glob(f".{glob.escape(path.name)}.????????.partial"):
        partial.unlink(missing_ok=True)
