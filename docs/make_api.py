"""Writes api.md from the signatures and docstrings: `python docs/make_api.py`."""

import enum
import functools
import inspect
from collections import defaultdict
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, after `import tinygrad_ko as tk` and `import nn`. `help(name)` often says more.
A function with `axis=` also takes PyTorch's `dim=`, with [a few exceptions](pytorch.md).
`python docs/make_api.py` writes this page from the docstrings."""

#: A heading, its page of the manual, the namespace, and the packages or modules that it gathers.
SECTIONS = [
    ("Tensors", "autodiff.md", "tk", ("core.tensor", "core.modes", "core.undo")),
    ("Transforms", "autodiff.md", "tk", "autodiff"),
    ("Compiling", "jit.md", "tk", "compiler"),
    ("Checking", "checking.md", "tk", "checking"),
    ("tk.testing", "checking.md", "tk.testing", "testing"),
    ("tk.testing.strategies", "checking.md", "tk.testing.strategies", "testing"),
    ("Diagrams", "diagrams.md", "tk", "diagrams"),
    ("Ops", "ops.md", "tk", "ops"),
    ("tk.linalg", "ops.md", "tk.linalg", "ops.linalg"),
    ("tk.random", "ops.md", "tk.random", "ops.random"),
    ("Extending the engine", "architecture.md", "tk", ("core.op", "core.origin")),
    ("tk.trees", "autodiff.md", "tk.trees", "trees"),
    ("Modules", "nn.md", "nn", "module"),
    ("Layers and losses", "nn.md", "nn", "layers"),
    ("nn.functional", "nn.md", "nn.functional", ("functional", "ops")),
    ("nn.init", "initialization.md", "nn.init", "init"),
    ("nn.optim", "training.md", "nn.optim", "optim"),
    ("nn.optim.lr_scheduler", "training.md", "nn.optim.lr_scheduler", "optim.lr_scheduler"),
    ("nn.utils", "training.md", "nn.utils", "optim"),
    ("Training", "training.md", "nn", "training"),
    ("nn.data", "training.md", "nn.data", "data"),
    ("Diagnosis", "initialization.md", "nn", "diagnosis"),
    ("nn.tables", "tables.md", "nn.tables", "tables"),
]
#: What has no docstring to speak for it, by section.
NOTES = {
    "Tensors": "`Array` (an ndarray), `Shape` and `Value` (a Tensor, an ndarray or a number) are "
    "types for annotations. From NumPy come `bool`, `uint8`, `int8`, `int16`, `int32`, `int64` "
    "(also `long`), `float16`, `float32`, `float64`, `e`, `pi`, `inf`, `nan` and `newaxis`. "
    '`device("cpu")` and a Tensor\'s `.device` are the string `"cpu"`.',
    "Compiling": "A compiled function also has `.explain(*args)`, `.profile(*args)` and "
    "`.compilations`.",
    "tk.testing.strategies": "The ready domains are `REALS`, `POSITIVE`, `NONZERO`, `UNIT` and "
    "`PROBABILITIES`.",
    "nn.tables": "All but `TableError` are attributes of `nn` too.",
}
#: The ops that have neither a docstring nor a namesake in NumPy.
PRIMITIVES = {
    tk.contract: ("(a, b, spec=)", "The two-operand einsum under every product."),
    tk.embed: ("(*pieces, keys=, shape=)", "Zeros of `shape`, with each piece added at its key."),
    tk.gather: ("(x, *indices)", "`x[indices]`. PyTorch's is the method `Tensor.gather`."),
    tk.scatter_add: ("(values, *indices, shape=)", "Zeros, with `values` added at `indices`."),
    tk.stop_gradient: ("(x)", "The values of `x`, outside the graph."),
    tk.windows: ("(x, size=, stride=, dilation=)", "Sliding windows over the last axes."),
}
#: The classes whose methods get rows too, and those of their methods that only we call.
OPENED = {
    "CustomOp", "Diagnosis", "History", "LRScheduler", "Module", "Optimizer", "TableModel",
    "TablePreparer", "Tensor", "TwoLayerNet",
}  # fmt: skip
INTERNAL = {
    "add_epoch", "differences", "draw_histograms", "draw_trend", "has_rule", "histogram_count",
}  # fmt: skip


def home(thing):
    """The module of ours that defines `thing`, without its top package; else the empty string."""
    if isinstance(thing, tk.Op):
        return "ops"
    package, _, rest = str(getattr(thing, "__module__", "")).partition(".")
    return rest if package in ("tinygrad_ko", "nn") and callable(thing) else ""


def source(thing):
    """What holds the signature and the docstring of `thing`. None for a bare NumPy kernel."""
    if isinstance(thing, tk.Op):
        return thing.body or (thing.kernel if home(thing.kernel) else None)
    return inspect.unwrap(thing, stop=lambda outer: not home(outer.__wrapped__))


def spelled(parameter):
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    if parameter.default is parameter.empty:
        return stars + parameter.name
    default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
    return f"{parameter.name}={'...' if len(default) > 20 else default}"


def signature(thing):
    """The parameters with their defaults, and without annotations."""
    if isinstance(thing, type):
        if issubclass(thing, Exception | enum.Enum | tuple | dict):
            return ""
        if not home(thing := thing.__init__):
            return "()"
    parts = []
    for parameter in inspect.signature(source(thing), follow_wrapped=False).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in parts):
            parts.append("*")
        if parameter.name not in ("self", "cls"):
            parts.append(spelled(parameter))
    return f"({', '.join(parts)})"


def entry(thing):
    """The signature and the first paragraph of the docstring, or None if that says nothing."""
    if thing in PRIMITIVES:
        return PRIMITIVES[thing]
    text = source(thing) and source(thing).__doc__
    if not text or text.startswith("See `tk."):
        return None
    text = " ".join(inspect.cleandoc(text).split("\n\n")[0].split()).replace("|", r"\|")
    return "" if isinstance(thing, property) else signature(thing), text


def table(members, prefix=""):
    """Names with the same entry share a row. Those without one are listed below."""
    groups = defaultdict(list)
    for name in sorted(members, key=lambda n: (n != getattr(source(members[n]), "__name__", n), n)):
        groups[entry(members[name])].append(name)
    bare, rows = sorted(groups.pop(None, [])), []
    for (call, text), (name, *others) in sorted(groups.items(), key=lambda g: g[1][0].lower()):
        also = "".join(f", `{prefix}{other}`" for other in others)
        rows.append(f"| `{prefix}{name}{call}`{also} | {text} |")
    parts = ["\n".join(["| Name | Meaning |", "|---|---|", *rows])]
    for label, in_numpy in (("As in NumPy", True), ("As in PyTorch", False)):
        if names := [n for n in bare if hasattr(np.ndarray if prefix else np, n) is in_numpy]:
            parts.append(f"{label}: {', '.join(f'`{prefix}{name}`' for name in names)}.")
    return parts


def methods(kind):
    """The public methods and properties that our own classes give to `kind`."""
    return {
        name: getattr(kind, name)
        for base in filter(home, kind.__mro__)
        for name, member in vars(base).items()
        if name[0] != "_" and name not in INTERNAL
        if isinstance(member, property | classmethod) or inspect.isfunction(member)
    }


def namespace(path):
    top, *rest = path.split(".")
    return functools.reduce(getattr, rest, {"tk": tk, "nn": nn}[top])


def section(title, manual, path, homes):
    members = {
        name: thing
        for name, thing in inspect.getmembers(namespace(path))
        if name[0] != "_" and home(thing).startswith(homes)
    }
    if path == "tk.linalg":  # it also holds the ops that it is written from
        members = {name: members[name] for name in tk.linalg.__all__}
    where = "" if title == path else f"In `{path}`. "
    parts = [f"## {title}", f"{where}See [the manual]({manual}). {NOTES.get(title, '')}".strip()]
    parts += table(members)
    for name in sorted(OPENED & members.keys()):
        parts += [f"### {name}", *table(methods(members[name]), ".")]
    return "\n\n".join(parts)


def page():
    anchors = {title: title.lower().replace(".", "").replace(" ", "-") for title, *_ in SECTIONS}
    contents = " · ".join(f"[{title}](#{anchor})" for title, anchor in anchors.items())
    return "\n\n".join([INTRODUCTION, contents, *(section(*row) for row in SECTIONS)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
