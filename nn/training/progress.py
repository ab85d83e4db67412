"""Shows how far training has come: a bar on a terminal, and a line now and then elsewhere."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nn.training.history import History


def _status(history: History) -> str:
    """The newest training loss, and the figures of the last data set."""
    shown = next(reversed(history.sets.values()), ("",))[0]
    names = [name for name, (data, _) in history.sets.items() if name == "loss" or data == shown]
    figures = "  ".join(f"{name} {history[name][-1]:.4g}" for name in names)
    return figures or (f"loss {history.losses[-1]:.4g}" if history.losses else "")


@contextmanager
def reporting(history: History, total: int | None, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call whenever `history` has grown; `total` is in steps."""
    if not shown:
        yield lambda: None
    elif sys.stderr.isatty():
        with _bar(history, total) as draw, _throttled(draw, 0.1) as report:
            yield report
    else:
        with _throttled(lambda: _print_line(history, total), 2.0) as report:
            yield report


@contextmanager
def _throttled(draw: Callable[[], None], seconds: float) -> Iterator[Callable[[], None]]:
    due = time.monotonic() + seconds

    def report() -> None:
        nonlocal due
        if time.monotonic() >= due:
            draw()
            due = time.monotonic() + seconds

    yield report
    draw()


def _print_line(history: History, total: int | None) -> None:
    steps = f"{len(history.losses)}/{total}" if total else len(history.losses)
    print(f"step {steps}  epoch {len(history.epoch_ends)}  {_status(history)}", file=sys.stderr)


@contextmanager
def _bar(history: History, total: int | None) -> Iterator[Callable[[], None]]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    bar = progress.Progress(
        progress.BarColumn(None),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        expand=True,
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would take turns with the steps
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task("", total=total, completed=len(history.losses))
    with bar:
        yield lambda: bar.update(
            task, completed=len(history.losses), description=_status(history), refresh=True
        )
