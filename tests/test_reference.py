"""The API reference has every public name, and the examples in their docstrings run."""

import ast
import doctest
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.optional import import_tables

ROOT = Path(__file__).parents[1]
SOURCES = sorted([*ROOT.glob("tinygrad_ko/**/*.py"), *ROOT.glob("nn/**/*.py")])


def docstrings(path):
    """The strings of a source file that hold examples, with their lines."""
    source = path.read_text("utf-8")
    nodes = list(ast.walk(ast.parse(source))) if ">>> " in source else []
    pieces = {piece for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
    whole = [node for node in nodes if isinstance(node, ast.Constant) and node not in pieces]
    return [(node.lineno, node.value) for node in whole if ">>> " in str(node.value)]


EXAMPLES = {str(path.relative_to(ROOT)): found for path in SOURCES if (found := docstrings(path))}
# Some of Tensor's methods have their docstrings filled in at import.
EXAMPLES["Tensor"] = [(1, x.__doc__) for x in vars(tk.Tensor).values() if callable(x) and x.__doc__]


@pytest.mark.parametrize("source", EXAMPLES)
def test_the_examples_in_docstrings(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    complaints = []
    for line, text in EXAMPLES[source]:
        for library in re.findall("onnx|pandas|scipy", text):
            pytest.importorskip(library)
        tk.manual_seed(0)
        imports = {"np": np, "tk": tk, "nn": nn, "F": nn.functional}
        test = doctest.DocTestParser().get_doctest(text, imports, source, source, line - 1)
        runner.run(test, out=complaints.append)
    assert runner.tries and not complaints, "".join(complaints)


def test_the_reference_has_every_public_name():
    import_tables()
    names = runpy.run_path(str(ROOT / "docs/site/names.py"))
    listed = [thing for page in names["contents"]().values() for thing in page.values()]
    assert len(listed) > 1000 and all(names["contents"]().values())

    # Every module that the manual reaches by a dot, such as nn.optim.lr_scheduler, has a page.
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    for path in sorted(set(re.findall(r"`((?:tk|nn)(?:\.\w+)+)", manual))):
        try:
            thing = names["resolve"](re.sub("^tk", "tinygrad_ko", path))
        except AttributeError as error:
            pytest.fail(f"The manual names {path}: {error}")
        if inspect.ismodule(thing):
            assert thing.__name__ in {
                names["resolve"](p.namespace).__name__ for p in names["PARTS"]
            }

    for package in (tk, nn):
        for name in dir(package):
            thing = getattr(package, name)
            if name[0] != "_" and callable(thing) and names["home"](thing) is not None:
                assert any(thing is other for other in listed), name
