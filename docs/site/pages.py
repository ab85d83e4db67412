"""MkDocs hooks that add the pages which are not in docs/: `mkdocs build --strict`."""

import inspect
import re
import runpy
import sys
import tempfile
from pathlib import Path

import jupytext
from mkdocs.structure.files import File

import tinygrad_ko as tk

HERE = Path(__file__).parent
DOCS, ROOT = HERE.parent, HERE.parents[1]
FROM_ROOT = ["README.md", "README.ko.md", "CONTRIBUTING.md", "CHANGELOG.md", "LICENSE"]
NOTEBOOKS = {"tutorial.md": "Download as a notebook", "tutorial.ko.md": "노트북으로 내려받기"}
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
GALLERY = """# Gallery

These are pages written by `tk.draw(..., to="name.html")`. See [Diagrams](diagrams.md).

## Step through a backward pass

<iframe src="live/shop.html" title="The backward pass of a bill for fruit"></iframe>

## Explore a model

<iframe src="live/transformer.html" title="A transformer block"></iframe>

## Pictures

Each is drawn by the function below it, from [gallery.py](examples/gallery.py).
"""

names = runpy.run_path(str(HERE / "names.py"))


def page_of(part):
    return f"api/{part.title.lower().replace(' ', '-')}.md"


def on_config(config):
    sys.path.append(str(HERE))  # for reference.py, which mkdocstrings loads by its path
    reference = next(entry["API reference"] for entry in config.nav if "API reference" in entry)
    reference += [{part.title: page_of(part)} for part in names["PARTS"]]


def on_files(files, config):
    made = {name: (ROOT / name).read_text("utf-8").replace("](docs/", "](") for name in FROM_ROOT}
    for path, content in (made | reference_pages() | gallery_pages() | notebooks()).items():
        files.append(File.generated(config, path, content=content))


def on_page_markdown(markdown, page, **_):
    name = page.file.src_uri
    if name == "api.md":
        markdown += "\n" + "".join(f"- [{p.title}]({page_of(p)})\n" for p in names["PARTS"])
    if name in NOTEBOOKS:
        link = f"[{NOTEBOOKS[name]}]({Path(name).with_suffix('.ipynb')})"
        markdown = markdown.replace("\n", f"\n\n{link}\n", 1)
    return markdown if name.startswith("api/") else markdown.replace("](../", "](")


def reference_pages():
    pages = {}
    for part, things in names["contents"]().items():
        short = re.sub("^tinygrad_ko", "tk", part.namespace)
        opening = f"# {part.title}\n\nThese names are in `{short}`. [The manual](../{part.manual})"
        entries = "".join(f"::: {part.namespace}.{name}\n\n" for name in things)
        pages[page_of(part)] = f"{opening} shows them in use.\n\n{entries}"
    return pages


def gallery_pages():
    gallery = runpy.run_path(str(DOCS / "examples/gallery.py"))
    text = GALLERY
    for picture in gallery["PICTURES"]:
        name, source = picture.__name__, inspect.getsource(picture)
        title = name.replace("_", " ")
        text += f"\n### {title}\n\n![{title}](images/{name}.svg)\n\n```python\n{source}```\n"
    return {
        "gallery.md": text,
        "live/shop.html": live(gallery["shop"], 100, 2, 150, 3, 1.1),
        "live/transformer.html": live(gallery["Block"](64, 4), gallery["batch"](16, 32, 64)),
    }


def live(*args):
    with tempfile.TemporaryDirectory() as folder:
        tk.draw(*args, to=Path(folder, "page.html"))
        return Path(folder, "page.html").read_text("utf-8")


def notebooks():
    made = {}
    for name in NOTEBOOKS:
        notebook = jupytext.read(DOCS / name)
        notebook.metadata["kernelspec"] = KERNEL
        made[str(Path(name).with_suffix(".ipynb"))] = jupytext.writes(notebook, "ipynb")
    return made
