"""Where Python keeps a value that a traced function reads."""

from __future__ import annotations

from types import CellType
from typing import Any, NamedTuple


class CellAsMapping(NamedTuple):
    """Lets a closure's variable be read and replaced like a dict's entry."""

    cell: CellType

    def __getitem__(self, key: Any) -> Any:
        return self.cell.cell_contents

    def __setitem__(self, key: Any, value: Any) -> None:
        self.cell.cell_contents = value


class Place(NamedTuple):
    """`container[key]`, where a number or an array is kept."""

    container: Any
    key: Any

    @property
    def identity(self) -> tuple[int, Any]:
        holder = self.container.cell if type(self.container) is CellAsMapping else self.container
        return id(holder), self.key

    def get(self) -> Any:
        """The value here, or None if it has gone."""
        try:
            return self.container[self.key]
        except (LookupError, ValueError):
            return None
