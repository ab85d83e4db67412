"""The options that `train` and `predict` have for tables. Loading this needs no pandas."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

import nn

Command = Callable[..., None]


def _option(help: str, metavar: str | None = None, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Tables", **limits)


def _flag(name: str, help: str) -> Any:
    return _option(help, None, name)


@dataclass(frozen=True)
class FileOptions:
    """How to read the file."""

    encoding: Annotated[str, _option("The file's encoding, such as cp949.", "NAME")] = "utf-8"
    sheet: Annotated[str | None, _option("The sheet of a workbook.", "NAME")] = None
    decimal: Annotated[str | None, _option("The decimal mark, where unclear.", ".|,")] = None
    dates: Annotated[str | None, _option("day-first, month-first or year-first.", "ORDER")] = None
    earliest_year: Annotated[int | None, _option("For years of two digits.", "YEAR")] = None

    def read(
        self, path: Path, expect: list[str], as_text: list[str], note: Callable[[str], object]
    ) -> Any:
        """`read_table` with these options."""
        options = {field.name: getattr(self, field.name) for field in fields(FileOptions)}
        return nn.read_table(path, expect=expect, as_text=as_text, note=note, **options)


@dataclass(frozen=True)
class TrainOptions(FileOptions):
    """What to learn, and from which columns."""

    target: Annotated[str | None, _option("The column to predict.", "COLUMN")] = None
    task: Annotated[str | None, _option("classify or regress, to overrule.", "KIND")] = None
    folds: Annotated[int | None, _option("Cross-validate, then use all rows.", "K", min=2)] = None
    drop: Annotated[list[str] | None, _option("Leave out. Repeatable.", "COLUMN")] = None
    categorical: Annotated[list[str] | None, _option("One-hot. Repeatable.", "COLUMN")] = None
    numeric: Annotated[list[str] | None, _option("Use as numbers. Repeatable.", "COLUMN")] = None
    missing: Annotated[list[str] | None, _option("Also means missing. Repeatable.", "MARK")] = None
    label: Annotated[list[str] | None, _option("A class, such as NA. Repeatable.", "MARK")] = None
    max_correlation: Annotated[float | None, _option("Drop columns beyond this.", "R")] = None
    pca: Annotated[float | None, _option("Components, or a share of the variance.", "N")] = None
    whiten: Annotated[bool, _flag("--whiten", "Give the components unit variance.")] = False


@dataclass(frozen=True)
class PredictOptions(FileOptions):
    """What to print."""

    keep: Annotated[list[str] | None, _option("Copy to the output. Repeatable.", "COLUMN")] = None
    probabilities: Annotated[bool, _flag("--probabilities", "Add a column per class.")] = False
    verbatim: Annotated[bool, _flag("--verbatim", "Put no ' before formula-like text.")] = False


def with_options(options: type[FileOptions]) -> Callable[[Command], Command]:
    """Make each field of `options` an option of a command, which gets them all as `table`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def wrapper(**arguments: Any) -> None:
            table = options(**{each.name: arguments.pop(each.name) for each in fields(options)})
            command(**arguments, table=table)

        own = inspect.signature(command, eval_str=True).parameters
        merged = {**own, **inspect.signature(options).parameters}
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in merged.values() if p.name != "table"]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate
