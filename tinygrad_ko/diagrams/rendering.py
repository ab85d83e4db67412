"""Runs Graphviz: the system's if there is one, else the one in pygraphviz's wheel."""

from __future__ import annotations

import functools
import html
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tinygrad_ko.diagrams.wording import is_wide

#: In a process of its own, so that a layout can be stopped, and a crash ends only that process.
_BUNDLED = """
import sys, pygraphviz
graph = pygraphviz.AGraph().from_string(sys.stdin.buffer.read())
sys.stdout.buffer.write(graph.draw(prog=sys.argv[1], format=sys.argv[2]))
"""
_FONT_CONFIG = Path("/etc/fonts/fonts.conf")
_INSTALL = """Nothing here can turn a diagram into a picture. Install one of these:
    pip install "pygraphviz>=2"    (the `render` extra; it brings its own Graphviz)
    apt install graphviz           (or: brew install graphviz, winget install graphviz)
Files that end in .dot or .mmd need neither."""


class RenderError(RuntimeError):
    """Graphviz is missing, has failed, or has run out of time."""


def render(source: str, format: str, engine: str, timeout: float) -> bytes:
    """The DOT text `source` as a picture."""
    if program := shutil.which("dot"):
        command = [program, f"-K{engine}", f"-T{format}"]
    elif importlib.util.find_spec("pygraphviz"):
        command = [sys.executable, "-P", "-c", _BUNDLED, engine, format]
    else:
        raise RenderError(_INSTALL)
    _check_fonts(source)
    try:
        with _environment() as env:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=timeout, env=env
            )
    except subprocess.TimeoutExpired:
        raise RenderError(
            f"The layout took more than {timeout:g} s. Lower max_nodes or depth, or raise timeout."
        ) from None
    if done.returncode or not done.stdout:
        lines = done.stderr.decode(errors="replace").splitlines()
        complaints = [
            line for line in lines if not line.startswith(("Fontconfig", " ", "Traceback"))
        ]
        raise RenderError(
            f"Graphviz could not make {format}: {' '.join(complaints) or 'it crashed'}"
        )
    return done.stdout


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
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "fonts.conf")
        config.write_text(
            f"<fontconfig>{folders}<cachedir>{folder}</cachedir></fontconfig>", "utf-8"
        )
        yield {**os.environ, "FONTCONFIG_FILE": str(config)}


def _check_fonts(source: str) -> None:
    wide = {c for c in set(source) if is_wide(c)}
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
        try:
            font = ft2font.FT2Font(path)
        except (OSError, RuntimeError):  # a file that FreeType cannot read serves nobody
            continue
        characters = "".join(c for c in characters if not font.get_char_index(ord(c)))
        if not characters:
            break
    return characters
