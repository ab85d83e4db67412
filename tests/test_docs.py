"""The manual's examples run, print what it says they print, and its links lead somewhere."""

import ast
import doctest
import linecache
import re
import runpy
from pathlib import Path

import pytest

import tinygrad_ko as tk

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\s*```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    return EXAMPLE.findall(page.read_text("utf-8"))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and ".ko" not in p.name], ids=lambda page: page.name
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tk.manual_seed(0)
    namespace = {"__name__": "__main__"}
    for code, expected in examples(page):
        if "export_onnx(" in code:
            pytest.importorskip("onnx")
        lines = code.splitlines(keepends=True)
        monkeypatch.setitem(linecache.cache, "example.py", (len(code), None, lines, "example.py"))
        exec(compile(code, "example.py", "exec"), namespace)
        printed, flags = capsys.readouterr().out, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        if expected:
            assert doctest.OutputChecker().check_output(expected, printed, flags), (
                f"{code}\n{printed}"
            )


@pytest.mark.parametrize("korean", [p for p in PAGES if ".ko" in p.name], ids=lambda p: p.name)
def test_a_korean_page_has_the_same_examples(korean):
    def without_comments(page):
        return [(ast.unparse(ast.parse(code)), printed) for code, printed in examples(page)]

    english = korean.with_name(korean.name.replace(".ko", ""))
    assert examples(english) and without_comments(korean) == without_comments(english)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tutorial.md", "tutorial.ko.md"])
def test_a_tutorial_runs_as_a_notebook(name, tmp_path, monkeypatch):
    jupytext, nbclient = pytest.importorskip("jupytext"), pytest.importorskip("nbclient")
    monkeypatch.delenv("MPLBACKEND")
    notebook = jupytext.read(ROOT / "docs" / name)
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3", timeout=300)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    shown = {kind for cell in cells for output in cell.outputs for kind in output.get("data", ())}
    assert len(cells) == len(examples(ROOT / "docs" / name))
    assert {"image/svg+xml", "image/png"} <= shown and (tmp_path / "affine.html").exists()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if page.name not in readme] == []


def test_the_typed_script_runs(capsys):
    runpy.run_path(ROOT / "tests/typed_script.py")
    assert capsys.readouterr().out.startswith("pass digraph")
