"""What a reader sees in a diagram, taken from Graphviz's own output."""

import html
import importlib.util
import json
import re
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

GALLERY_FILE = str(Path(__file__).parents[2] / "docs" / "examples" / "gallery.py")
GALLERY = runpy.run_path(GALLERY_FILE)
SVG = "{http://www.w3.org/2000/svg}"

needs_graphviz = pytest.mark.skipif(
    not shutil.which("dot") and not importlib.util.find_spec("pygraphviz"),
    reason="needs Graphviz or the render extra",
)


def lines(diagram):
    """Every line of text in the labels, without rendering."""
    found = re.findall(r"<FONT[^>]*>(?:<B>)?(.*?)(?:</B>)?</FONT>", diagram.source)
    return [html.unescape(line).strip() for line in found if line.strip()]


def wires(diagram):
    """(source, label, target) for each edge, read from the Mermaid text."""

    def plain(text):
        return re.sub(r"#(\d+);", lambda m: chr(int(m[1])), text).split("<br>")

    titles = {n: plain(t)[0] for n, t in re.findall(r'(n\d+)[\[(]+"(.*?)"', diagram.mermaid)}
    edges = re.findall(r'(n\d+) -\.?->(?:\|"(.*?)"\|)? (n\d+)', diagram.mermaid)
    return [(titles[a], " | ".join(plain(label)), titles[b]) for a, label, b in edges]


def count_boxes(diagram):
    return len(re.findall(r'^ *n\d+(?!\(\()[\[(]+"', diagram.mermaid, re.MULTILINE))


def svg(diagram):
    return ElementTree.fromstring(diagram.pipe("svg"))


def texts(tree):
    """Each line of text and its element. Graphviz keeps runs of spaces as no-break spaces."""
    return [((x.text or "").replace("\xa0", " "), x) for x in tree.iter(f"{SVG}text")]


def points_on_a_slide(tree):
    """The smallest text, when the picture is fitted to 13.33 × 7.5 inches."""
    _, _, width, height = map(float, tree.get("viewBox").split())
    smallest = min(float(element.get("font-size")) for _, element in texts(tree))
    return smallest * min(13.33 * 72 / width, 7.5 * 72 / height)


def node_places(diagram):
    """The left, bottom, right and top of each node."""
    places = {}
    for node in json.loads(diagram.pipe("json0"))["objects"]:
        if "pos" in node:
            x, y = map(float, node["pos"].split(","))
            w, h = 36 * float(node["width"]), 36 * float(node["height"])
            places[node["name"]] = x - w, y - h, x + w, y + h
    return places
