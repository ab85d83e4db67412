"""docs/api.md follows the docstrings, and leaves out no public name."""

import inspect
import re
import runpy
import typing
from pathlib import Path

import pytest

pytest.importorskip("pandas")
pytest.importorskip("sklearn")

DOCS = Path(__file__).parents[1] / "docs"
script = runpy.run_path(str(DOCS / "make_api.py"))


def test_the_page_is_current():
    is_current = (DOCS / "api.md").read_text("utf-8") == script["page"]()
    assert is_current, "Run: python docs/make_api.py"


@pytest.mark.parametrize(
    "path", ["tk", "nn", "tk.linalg", "nn.functional", "nn.optim", "nn.data", "nn.tables"]
)
def test_the_page_has_every_public_name(path):
    sections = re.split(r"^## ", (DOCS / "api.md").read_text("utf-8"), flags=re.MULTILINE)
    text = "".join(s for s in sections if s.startswith(f"{path}\n") or f"In `{path}`." in s)
    listed = set(re.findall(r"`(\w+)[(`]", text))
    module = script["namespace"](path)
    public = {
        name
        for name in getattr(module, "__all__", dir(module))
        if name[0] != "_" and name not in typing.__all__
        if not inspect.ismodule(getattr(module, name))
    }
    assert public and not public - listed
