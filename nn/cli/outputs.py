"""What `train` prints and writes. Under MPI, rank 0 alone does either."""

from __future__ import annotations

import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nn
import tinygrad_ko as tk
from nn.training.checkpoints import encode
from nn.training.files import write_atomically

MODEL_FILE = "model.safetensors"


def say(text: str) -> None:
    """Print one line of the report."""
    if nn.world().rank == 0:
        print(text, flush=True)


@contextmanager
def output_folder(out: Path | None) -> Iterator[Path]:
    """`out`, by default a new `runs/N`. Fails now if it could not be written to later."""
    if nn.world().rank:
        yield Path()
    elif out is not None:
        nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise NotADirectoryError(f"--out: {nearest} is not a folder that can be written to.")
        yield out
    else:
        out = _claim_new_folder()
        try:
            yield out
        finally:
            if not any(out.iterdir()):
                out.rmdir()


def _claim_new_folder() -> Path:
    """Made at once, so that runs side by side get one each."""
    Path("runs").mkdir(exist_ok=True)
    number = 0
    while True:
        number += 1
        with suppress(FileExistsError):
            Path("runs", str(number)).mkdir()
            return Path("runs", str(number))


def write_run(
    out: Path,
    model: nn.Module,
    example: tk.Array,
    history: nn.History,
    metrics: Mapping[str, Any],
    metadata: Mapping[str, Any],
    arrays: Mapping[str, tk.Array] | None = None,
) -> None:
    """Write the model, its metrics, its curves and its diagrams: all of them, or none."""
    if nn.world().rank:
        return
    with ThreadPoolExecutor(1) as other_core:
        drawing = other_core.submit(_diagrams, model, example)
        curves = history.png()
    diagrams, advice = drawing.result()
    report = tk.trees.map_leaves(_finite_or_none, dict(metrics))
    files: dict[str, bytes | Iterator[bytes | memoryview]] = {
        MODEL_FILE: encode(model, arrays=arrays, metadata=metadata),
        "metrics.json": (json.dumps(report, indent=2, ensure_ascii=False) + "\n").encode(),
        "curves.png": curves,
        **diagrams,
    }
    write_atomically({out / name: content for name, content in files.items()})
    say(f"Wrote {', '.join(files)} to {out}")
    if advice:
        for name in ("graph.svg", "graph.html"):
            (out / name).unlink(missing_ok=True)  # it would show an earlier run's model
        print(advice, file=sys.stderr)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _diagrams(model: nn.Module, example: tk.Array) -> tuple[dict[str, bytes], str | None]:
    """The files by name, and what to install if they cannot be rendered."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            diagram = tk.draw(model, example, to=Path(folder, "graph.html"))
            return {"graph.svg": diagram.pipe("svg"), "graph.html": diagram.html.encode()}, None
        except tk.RenderError as error:
            advice = f"graph.dot stands in for graph.svg and graph.html. {error}"
            return {"graph.dot": tk.draw(model, example).source.encode()}, advice
