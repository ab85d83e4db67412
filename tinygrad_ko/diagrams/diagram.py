"""The `graphviz.Digraph` that `draw` returns."""

from __future__ import annotations

import html
import os
from pathlib import Path
from typing import Any

import graphviz

from tinygrad_ko.diagrams import rendering
from tinygrad_ko.diagrams.deadline import RenderError, time_limit

_PNG_DPI = 144
_FORMATS = ("html", "svg", "png", "pdf", "dot", "gv", "mmd")


def format_of(path: str | os.PathLike[str]) -> str:
    """The format that the suffix of `path` names."""
    format = Path(path).suffix[1:].lower()
    if format not in _FORMATS:
        raise ValueError(
            f"Cannot write {Path(path).name!r}: end it in .html, .svg, .png, .pdf, .dot or .mmd."
        )
    return format


class Diagram(graphviz.Digraph):  # type: ignore[misc]
    """A Digraph that also renders without a system Graphviz, and within `timeout` seconds."""

    #: The same picture as a Mermaid flowchart.
    mermaid = ""
    #: The page to explore, if `draw` was asked for an .html file.
    html = ""
    timeout = 20.0

    def pipe(
        self,
        format: str | None = None,
        *,
        engine: str | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> Any:
        """The picture as bytes, or as text if `encoding` is given."""
        if any(options.get(name) for name in ("renderer", "formatter", "neato_no_op")):
            return super().pipe(format, engine=engine, encoding=encoding, **options)
        format, source = format or self.format, self.source
        if format == "png" and "dpi" not in self.graph_attr:
            source = source.replace("{\n", f"{{\n\tdpi={_PNG_DPI}\n", 1)
        with time_limit(self.timeout):
            data = rendering.render(source, format, engine or self.engine)
        return data if encoding is None else data.decode(encoding)

    def _render(
        self, engine: str, format: str, filepath: str, outfile: Any = None, **options: Any
    ) -> str:
        """What `render` and `view` call once they have saved the source."""
        path = Path(outfile or f"{filepath}.{format}")
        if options.get("raise_if_result_exists") and path.exists():
            raise graphviz.FileExistsError(f"output file exists: {os.fspath(path)!r}")
        path.write_bytes(self.pipe(format, engine=engine, **options))
        return os.fspath(path)

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> Any:
        if self.html:
            look = (
                'title="diagram" sandbox="allow-scripts" style="width:100%;height:640px;border:0"'
            )
            return {"text/html": f'<iframe {look} srcdoc="{html.escape(self.html)}"></iframe>'}
        try:
            return super()._repr_mimebundle_(*args, **kwargs)
        except RenderError as error:
            return {"text/plain": str(error)}

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the file, in the format that its suffix names."""
        path, format = Path(path), format_of(path)
        texts = {"dot": self.source, "gv": self.source, "mmd": self.mermaid, "html": self.html}
        if format == "html" and not self.html:
            raise ValueError(
                f"A page holds more than this picture. Ask draw for it, with to={path.name!r}."
            )
        data = texts[format].encode() if format in texts else self.pipe(format)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
