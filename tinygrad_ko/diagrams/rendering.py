"""Runs Graphviz: the system's if there is one, else the one in pygraphviz's wheel."""

from __future__ import annotations

import functools
import html
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from tinygrad_ko.diagrams.deadline import RenderError, seconds_left
from tinygrad_ko.diagrams.wording import is_wide

#: In a process of its own, so that a layout can be stopped, and a crash ends only that process.
#: It also stops itself, in case its parent has been killed.
_BUNDLED = """
import faulthandler, os, sys
engine, format, seconds, unloadable = sys.argv[1:]
faulthandler.dump_traceback_later(float(seconds), exit=True)
try:
    import pygraphviz
except (ImportError, OSError) as error:
    print(error, file=sys.stderr)
    sys.exit(int(unloadable))
for source in sys.stdin.buffer.read().split(bytes(1)):
    graph = pygraphviz.AGraph().from_string(source)
    sys.stdout.buffer.write(graph.draw(prog=engine, format=format))
sys.stdout.flush()
os._exit(0)
"""
_UNLOADABLE = 97  # the exit status
_LIBRARIES = """pygraphviz is installed, but cannot be loaded: {}
On Linux it needs libglib and libX11, with libXext, libXrender and libexpat. Run one of:
    apt install libglib2.0-0 libx11-6 libxext6 libxrender1 libexpat1
    apt install graphviz
Files that end in .dot or .mmd need neither."""
_FONT_CONFIG = Path("/etc/fonts/fonts.conf")
_INSTALL = """Nothing here can turn a diagram into a picture. Install one of these:
    pip install "pygraphviz>=2"    (the `render` extra; it brings its own Graphviz)
    apt install graphviz           (or: brew install graphviz, winget install graphviz)
Files that end in .dot or .mmd need neither."""


def render(source: str, format: str, engine: str) -> bytes:
    """The DOT text `source` as a picture."""
    picture = _run([source], format, engine)
    _check_fonts(source)
    return picture


def render_svgs(sources: Sequence[str]) -> list[str]:
    """Many pictures for a browser."""
    # pygraphviz is slow to start. `dot` is quick, and 2.43 crashes on a second graph with rows.
    batches = [[source] for source in sources] if shutil.which("dot") else [sources]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = [pool.submit(copy_context().run, _run, batch, "svg", "dot") for batch in batches]
    text = b"".join(run.result() for run in runs).decode()
    return re.findall(r"<svg\b.*?</svg>", text, re.DOTALL)


def _run(sources: Sequence[str], format: str, engine: str) -> bytes:
    if program := shutil.which("dot"):
        command = [program, f"-K{engine}", f"-T{format}"]
    elif importlib.util.find_spec("pygraphviz"):
        options = [engine, format, str(seconds_left() + 1), str(_UNLOADABLE)]
        command = [sys.executable, "-P", "-c", _BUNDLED, *options]
    else:
        raise RenderError(_INSTALL)
    # Files, because a pipe would be waited for as long as any child of the program held it open.
    with _environment() as env, TemporaryFile() as out, TemporaryFile() as errors:
        seconds = seconds_left()
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=out, stderr=errors, env=env
        ) as process:
            # With a timeout of its own, `communicate` would poll at ever longer intervals.
            (timer := threading.Timer(seconds, process.kill)).start()
            try:
                process.communicate("\0".join(sources).encode())
            finally:
                timer.cancel()
                process.kill()
        if status := process.returncode:
            seconds_left()  # which raises if the timer has ended it
        out.seek(0)
        errors.seek(0)
        picture, lines = out.read(), errors.read().decode(errors="replace").splitlines()
    complaint = " ".join(x for x in lines if not x.startswith(("Fontconfig", " ", "Traceback")))
    if status == _UNLOADABLE and not program:
        raise RenderError(_LIBRARIES.format(complaint))
    if status or not picture:
        raise RenderError(f"Graphviz could not make {format}: {complaint or 'it crashed'}")
    return picture


@contextmanager
def _environment() -> Iterator[dict[str, str] | None]:
    """A bare Linux, such as a slim container, has no font at all. Lend it matplotlib's."""
    if sys.platform != "linux" or _FONT_CONFIG.exists() or "FONTCONFIG_FILE" in os.environ:
        yield None
        return
    import matplotlib

    folders = (
        f"<dir>{html.escape(matplotlib.get_data_path())}/fonts/ttf</dir><dir>/usr/share/fonts</dir>"
    )
    with TemporaryDirectory() as folder:
        config = Path(folder, "fonts.conf")
        config.write_text(
            f"<fontconfig>{folders}<cachedir>{folder}</cachedir></fontconfig>", "utf-8"
        )
        yield {**os.environ, "FONTCONFIG_FILE": str(config)}


def _check_fonts(source: str) -> None:
    # A tooltip, which may quote a comment in the user's source, is never part of the picture.
    wide = {c for c in set(re.sub(r'\btooltip="[^"]*"', "", source)) if is_wide(c)}
    if missing := _without_font("".join(sorted(wide))) if wide else "":
        warnings.warn(
            f"No font on this machine has {missing[:8]!r}, so a PNG or PDF shows boxes in their "
            "place. Install Noto Sans CJK (apt install fonts-noto-cjk) or, for Korean alone, "
            "NanumGothic (apt install fonts-nanum).",
            stacklevel=2,
        )


@functools.lru_cache(maxsize=64)
def _without_font(characters: str) -> str:
    from matplotlib import font_manager, ft2font

    for path in font_manager.findSystemFonts():
        seconds_left()
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):  # a file that FreeType cannot read serves nobody
            continue
        characters = "".join(c for c in characters if not font.get_char_index(ord(c)))
        if not characters:
            break
    return characters
