"""Modules that hold other modules. Members are attributes, named as in PyTorch's state dicts."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from nn.module import Module, Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    _kind: ClassVar[type] = Module

    def _members(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if isinstance(item, self._kind)}

    def _check(self, item: Any) -> None:
        if not isinstance(item, self._kind):
            hint = ""
            if isinstance(item, type):
                hint = f" Call it: {item.__name__}()."
            elif isinstance(item, list | tuple):
                hint = " Unpack it with a star: *layers."
            elif callable(item):
                hint = " Use its layer, such as nn.ReLU(), or call it in a Module's forward()."
            raise TypeError(
                f"{type(self).__name__} holds instances of nn.{self._kind.__name__}, "
                f"but got {item!r}.{hint}"
            )

    def _put(self, name: str, item: Any) -> None:
        self._check(item)
        if "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} cannot name a member: it has a dot, or names an attribute.")
        setattr(self, name, item)

    def __len__(self) -> int:
        return len(self._members())


class ModuleList(_Container):
    """A list of modules. A plain list works as well.

    >>> blocks = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))
    >>> list(blocks.state_dict())
    ['0.weight', '1.weight']
    """

    def __init__(self, modules: Iterable[Any] | None = None) -> None:
        self.extend(modules or ())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members().values())

    def __getitem__(self, index: int | slice) -> Any:
        items = list(self)
        return type(self)(items[index]) if isinstance(index, slice) else items[index]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(list(self._members())[operator.index(index)], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def _renumber(self, items: list[Any]) -> None:
        for name in self._members():
            delattr(self, name)
        self.extend(items)

    def extend(self, items: Iterable[Any]) -> Self:
        """Add `items` at the end."""
        number = len(self)
        for item in list(items):
            while hasattr(self, str(number)):  # a slice keeps its members' numbers
                number += 1
            self._put(str(number), item)
        return self

    __iadd__ = extend

    def append(self, item: Any) -> Self:
        """Add `item` at the end."""
        return self.extend([item])

    def insert(self, index: int, item: Any) -> Self:
        """Add `item` before position `index`."""
        self._check(item)
        items = list(self)
        items.insert(index, item)
        self._renumber(items)
        return self

    def pop(self, index: int = -1) -> Any:
        """Remove and return the member at `index`."""
        item = self[index]
        del self[index]
        return item


class Sequential(ModuleList):
    """Calls its modules in turn. Give them one by one, or as a dict to name them.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> model(tk.ones(5, 4)).shape, model[:2](tk.ones(5, 4)).shape
    ((5, 3), (5, 8))
    """

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(modules)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._members().items())[index]))
        return super().__getitem__(index)

    def forward(self, input: Any) -> Any:
        for member in vars(self).values():
            if isinstance(member, Module):
                input = member(input)
        return input


class ModuleDict(_Container):
    """A dict of modules, which are attributes too. A plain dict works as well."""

    def __init__(
        self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        self.update(modules or {})

    def __iter__(self) -> Iterator[str]:
        return iter(self._members())

    def __getitem__(self, name: str) -> Any:
        return self._members()[name]

    def __setitem__(self, name: str, item: Any) -> None:
        self._put(name, item)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def keys(self) -> Iterable[str]:
        return self._members().keys()

    def values(self) -> Iterable[Any]:
        return self._members().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._members().items()

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Add or replace members."""
        for name, item in dict(items).items():
            self._put(name, item)

    def pop(self, name: str) -> Any:
        """Remove and return a member."""
        item = self[name]
        delattr(self, name)
        return item


class ParameterList(ModuleList):
    """A list of Parameters. A plain list works as well."""

    _kind = Parameter


class ParameterDict(ModuleDict):
    """A dict of Parameters. A plain dict works as well."""

    _kind = Parameter
