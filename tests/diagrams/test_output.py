import importlib.util
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import graphviz
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tinygrad_ko as tk
from tests.diagrams.reading import (
    GALLERY,
    GALLERY_FILE,
    SVG,
    needs_graphviz,
    node_places,
    points_on_a_slide,
    svg,
    texts,
    wires,
)
from tinygrad_ko.diagrams import rendering

STARTS = {"svg": b"<?xml", "PNG": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph", "mmd": b"flow"}
STARTS["html"] = b"<!doctype html>"
TITLE = "{http://www.w3.org/1999/xlink}title"

pytestmark = pytest.mark.filterwarnings("ignore:No font on this machine")


def named(name):
    return tk.draw(tk.exp(tk.Tensor(1.0, requires_grad=True, name=name)))


@needs_graphviz
@pytest.mark.parametrize(("suffix", "start"), STARTS.items())
def test_formats(tmp_path, suffix, start):
    path = tmp_path / "새 폴더" / f"g.{suffix}"
    assert isinstance(tk.draw(tk.exp, 1.0, to=path), graphviz.Digraph)
    assert path.read_bytes().startswith(start)


@needs_graphviz
def test_it_is_a_digraph_that_renders_and_shows_in_jupyter(tmp_path):
    drawn = named("w").copy()
    drawn.node("mine", "added later")
    assert "added later" in drawn._repr_mimebundle_()["image/svg+xml"]
    assert "added later" in Path(drawn.render(tmp_path / "g", cleanup=True)).read_text("utf-8")
    assert Path(drawn.render(outfile=tmp_path / "h.png")).read_bytes().startswith(b"\x89PNG")


def test_without_graphviz_the_error_gives_both_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    (tmp_path / "g.svg").write_text("earlier")
    with pytest.raises(tk.RenderError, match="(?s)pip install.*apt install graphviz"):
        tk.draw(tk.exp, 1.0, to=tmp_path / "g.svg")
    assert (tmp_path / "g.svg").read_text() == "earlier"
    drawn = tk.draw(tk.exp, 1.0, to=tmp_path / "g.dot")
    assert "pip install" in drawn._repr_mimebundle_()["text/plain"]


@needs_graphviz
def test_layout_has_a_time_limit(tmp_path):
    with pytest.raises(tk.RenderError, match="max_nodes"):
        tk.draw(tk.exp, 1.0, to=tmp_path / "g.svg", timeout=1e-4)


def test_the_time_limit_also_stops_the_work_before_graphviz():
    y = tk.Tensor(0.5, requires_grad=True)
    for _ in range(3000):
        y = tk.sin(y)
    with pytest.raises(tk.RenderError, match="0.05 s"):
        tk.draw(y, fold=False, max_nodes=10_000, timeout=0.05)


def test_missing_system_libraries_are_named(tmp_path, monkeypatch):
    (tmp_path / "pygraphviz.py").write_text("raise ImportError('libXext.so.6: cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tk.RenderError, match="(?s)libXext.so.6.*libglib and libX11.*apt install"):
        tk.draw(tk.exp, 1.0, to=tmp_path / "g.svg")


@needs_graphviz
def test_tooltips_give_the_source_line():
    y = tk.Tensor(1.0, requires_grad=True) * 2  # "here" <&> \N
    tips = "\n".join(link.get(TITLE, "") for link in svg(tk.draw(y)).iter(f"{SVG}a"))
    assert str(Path(__file__).parent) not in tips
    assert re.search(
        r'test_output.py:\d+: y = .* \* 2\s+# "here" <&> \\N', tips.replace("\xa0", " ")
    )


AWKWARD = [*"\"'<>\\:\n|{]`# ", "&amp;", "&#65;", "\\N", "\\n", "\\G", "--", "가중치", "<b>", "%%"]
visible = st.characters(exclude_categories=["Cc", "Cs", "Cn", "Z"])
names = st.lists(st.sampled_from(AWKWARD) | visible, min_size=1, max_size=10).map("".join)


@needs_graphviz
@settings(max_examples=15)
@given(st.lists(names, min_size=5, max_size=5))
@example(["".join(AWKWARD[start::5]) for start in range(5)])
@example(["a]", "[", "]", "]]>", "]"])
@example(["a\\", "\\\\", "\n", "</FONT>", '"]; evil [label="'])
def test_any_name_stays_text(given_names):
    first, second, between, last, module = given_names
    a, b = (tk.Tensor(1.0, requires_grad=True, name=name) for name in (first, second))
    total = tk.call_in_scope(type(module, (), {})(), tk.sin, a + b)
    total.name = between
    drawn = tk.draw({last: tk.exp(total)}, depth=0)
    tree = svg(drawn)
    shown = [text for text, _ in texts(tree)]
    for name in (first, second, f"{between} = 0.909", last, module):
        assert {line for line in name.split("\n") if line.strip()} <= set(shown)
    tips = [link.get(TITLE, "").replace("\xa0", " ") for link in tree.iter(f"{SVG}a")]
    assert any(tip.startswith(first) for tip in tips)
    assert wires(drawn)[0][0] == (first.split("\n")[0] or " ")


@needs_graphviz
def test_what_no_format_can_hold_is_spelled_out():
    assert "a\\x00\\t\\ud800" in [text for text, _ in texts(svg(named("a\0\t\ud800")))]
    assert "n" * 79 + "…" in [text for text, _ in texts(svg(named("n" * 100_000)))]


@needs_graphviz
def test_korean_names_get_a_full_em_for_each_letter():
    def width(name):
        left, _, right, _ = node_places(named(name))["n0"]
        return right - left

    assert width("가" * 20) - width("가" * 10) == pytest.approx(10 * 14, rel=0.1)


@needs_graphviz
def test_a_missing_font_is_named_unless_only_a_comment_needs_it(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    rendering._without_font.cache_clear()
    with pytest.warns(UserWarning, match="fonts-nanum"):
        named("가중치").pipe("svg")
    y = tk.Tensor(1.0, requires_grad=True) * 2  # 두 배
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "두 배" in tk.draw(y).pipe("svg", encoding="utf-8")
    rendering._without_font.cache_clear()


@needs_graphviz
def test_a_machine_without_fonts_still_has_letters(tmp_path, monkeypatch):
    monkeypatch.setattr(rendering, "_FONT_CONFIG", tmp_path / "absent")
    narrow, wide = (node_places(named(letter * 20))["n0"][2] for letter in "im")
    assert wide > 1.5 * narrow  # the boxes that stand for missing letters are all alike


@needs_graphviz
def test_rows_read_from_top_to_bottom():
    y = tk.Tensor(0.5, requires_grad=True)
    for number in range(2, 42):
        y = y + number
    shown = texts(svg(tk.draw(y, fold=False)))
    places = {t: (round(float(x.get("y"))), float(x.get("x"))) for t, x in shown if t[:2] == "+ "}
    assert len({row for row, _ in places.values()}) > 2
    assert sorted(places, key=places.get) == [f"+ {number}" for number in range(2, 42)]


@needs_graphviz
@pytest.mark.parametrize("picture", GALLERY["PICTURES"])
def test_the_gallery_keeps_ten_points_on_a_slide(picture):
    assert points_on_a_slide(svg(picture())) >= 10


@pytest.mark.slow
def test_dot_is_the_same_in_every_process():
    script = (
        f"import runpy, tinygrad_ko as tk; tk.manual_seed(0)\n"
        f"for picture in runpy.run_path({GALLERY_FILE!r})['PICTURES']:\n"
        "    print(ascii(picture().source))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and first.count(b"digraph") == len(GALLERY["PICTURES"])
