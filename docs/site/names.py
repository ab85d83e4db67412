"""The public names, and the page of the API reference that each belongs to."""

import importlib
import inspect
from typing import NamedTuple

import nn  # noqa: F401  (it completes `tinygrad_ko.torch`)
import tinygrad_ko as tk


class Part(NamedTuple):
    """A page of the reference: the names in `namespace` that are defined under `homes`."""

    title: str
    namespace: str
    manual: str
    homes: tuple[str, ...] = ("",)


#: A name goes to the first part that takes it.
PARTS = [
    Part("Tensor", "tinygrad_ko", "autodiff.md", ("core.tensor", "core.modes", "core.undo")),
    Part("Transforms", "tinygrad_ko", "autodiff.md", ("autodiff", "control")),
    Part("Compiling", "tinygrad_ko", "jit.md", ("compiler",)),
    Part("Checking", "tinygrad_ko", "checking.md", ("checking",)),
    Part("Drawing", "tinygrad_ko", "diagrams.md", ("diagrams",)),
    Part("Extending the engine", "tinygrad_ko", "architecture.md", ("core", "ops.define")),
    Part("Ops", "tinygrad_ko", "ops.md"),
    Part("tk.linalg", "tinygrad_ko.linalg", "ops.md"),
    Part("tk.fft", "tinygrad_ko.fft", "science.md"),
    Part("tk.special", "tinygrad_ko.special", "science.md"),
    Part("tk.random", "tinygrad_ko.random", "ops.md"),
    Part("tk.trees", "tinygrad_ko.trees", "autodiff.md"),
    Part("tk.testing", "tinygrad_ko.testing", "checking.md"),
    Part("tk.testing.strategies", "tinygrad_ko.testing.strategies", "checking.md"),
    Part("tk.onnx", "tinygrad_ko.onnx", "export.md"),
    Part("torch", "tinygrad_ko.torch", "pytorch.md"),
    Part("Training and saving", "nn", "training.md", ("training", "export")),
    Part("Diagnosis", "nn", "initialization.md", ("diagnosis",)),
    Part("Modules and layers", "nn", "nn.md"),
    Part("nn.functional", "nn.functional", "nn.md"),
    Part("nn.init", "nn.init", "initialization.md"),
    Part("nn.optim", "nn.optim", "training.md"),
    Part("nn.optim.lr_scheduler", "nn.optim.lr_scheduler", "training.md"),
    Part("nn.utils", "nn.utils", "training.md"),
    Part("nn.utils.rnn", "nn.utils.rnn", "nn.md"),
    Part("nn.data", "nn.data", "data.md"),
    Part("nn.distributions", "nn.distributions", "distributions.md"),
    Part("nn.tables", "nn.tables", "tables.md"),
]


def resolve(path):
    """What a dotted path stands for."""
    package, *rest = path.split(".")
    found = importlib.import_module(package)
    for name in rest:
        found = getattr(found, name)
    return found


def home(thing):
    """The module of ours that defines `thing`, without its package. None if it is not ours."""
    if isinstance(thing, tk.Op):
        return "ops"
    package, _, module = str(getattr(thing, "__module__", "")).partition(".")
    return module if package in ("tinygrad_ko", "nn") else None


def public(namespace):
    """The functions, ops and classes that a namespace offers, by name."""
    module = resolve(namespace)
    names = [name for name in getattr(module, "__all__", dir(module)) if name[0] != "_"]
    found = {name: getattr(module, name) for name in sorted(set(names), key=str.lower)}
    found = {name: x for name, x in found.items() if callable(x) and home(x) is not None}
    if hasattr(module, "__all__") or hasattr(module, "__path__"):
        return found
    return {name: x for name, x in found.items() if inspect.getmodule(x) is module}


def members(kind):
    """The public methods and properties that a class defines itself, by name."""
    found = {name: getattr(kind, name) for name in sorted(vars(kind)) if name[0] != "_"}
    return {n: x for n, x in found.items() if isinstance(x, property) or inspect.isroutine(x)}


def contents():
    """For each part, the names on its page."""
    left = {part.namespace: public(part.namespace) for part in PARTS}
    pages = {}
    for part in PARTS:
        names = left[part.namespace]
        taken = [name for name, thing in names.items() if home(thing).startswith(part.homes)]
        pages[part] = {name: names.pop(name) for name in taken}
    return pages
