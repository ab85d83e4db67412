"""Describes the public names to mkdocstrings from the live objects.

Its own reading of the source would miss the ops and Tensor's methods, which are made at import.
"""

import inspect
import re

import griffe
import names
import numpy as np

import tinygrad_ko as tk

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class LiveObjects(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for part, things in names.contents().items():
            package, *path = part.namespace.split(".")
            if package == pkg.name:
                module = pkg
                for name in path:
                    if name not in module.members or module.members[name].is_alias:
                        module.members[name] = griffe.Module(name, parent=module)
                    module = module.members[name]
                for name, thing in things.items():
                    module.members[name] = described(name, thing, module)


def described(name, thing, parent):
    common = {"parent": parent, "docstring": docstring(name, thing)}
    if isinstance(thing, property):
        return griffe.Attribute(name, **common)
    if not isinstance(thing, type):
        return griffe.Function(name, **signature(thing), **common)
    bases = [
        base.__name__ for base in thing.__bases__ if names.home(base) and base.__name__[0] != "_"
    ]
    kind = griffe.Class(name, bases=bases, **common)
    if names.home(thing.__init__):
        kind.members["__init__"] = griffe.Function(
            "__init__", parameters=signature(thing.__init__)["parameters"], parent=kind
        )
    for member, value in names.members(thing).items():
        if getattr(value, "__doc__", None) or thing is tk.Tensor:  # else the base class tells
            kind.members[member] = described(member, value, kind)
    return kind


def docstring(name, thing):
    text = thing.__doc__
    if isinstance(thing, tk.Op):
        source = thing.body or thing.kernel
        text = source.__doc__ if names.home(source) else None
        if not text and hasattr(np, name):
            text = f"As `np.{name}`."
    if not text:
        return None
    text = EXAMPLE.sub(r"\n```pycon\n\g<0>\n```", inspect.cleandoc(text))
    return griffe.Docstring(text, parser="google", parser_options={"warnings": False})


def signature(thing):
    if isinstance(thing, tk.Op):
        thing = thing.body or thing.kernel
    if isinstance(thing, np.ufunc):
        operands = ["x"] if thing.nin == 1 else ["x1", "x2"]
        kind = griffe.ParameterKind.positional_only
        return {
            "parameters": griffe.Parameters(*(griffe.Parameter(x, kind=kind) for x in operands))
        }
    found = inspect.signature(thing)
    parameters = [
        griffe.Parameter(
            p.name,
            kind=griffe.ParameterKind(p.kind.description.replace("var-", "variadic ")),
            annotation=annotation(p.annotation),
            default=None if p.default is p.empty else default(p.default),
        )
        for p in found.parameters.values()
    ]
    return {
        "parameters": griffe.Parameters(*parameters),
        "returns": annotation(found.return_annotation),
    }


def annotation(value):
    if value is inspect.Signature.empty:
        return None
    return value if isinstance(value, str) else inspect.formatannotation(value)


def default(value):
    text = getattr(value, "__name__", None) or repr(value)
    return "..." if "<" in text else text
