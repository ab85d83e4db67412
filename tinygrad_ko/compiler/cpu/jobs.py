"""Code for `Jobs`: a routine in a loop."""

from __future__ import annotations

from tinygrad_ko.compiler.cpu.attention import write_attention
from tinygrad_ko.compiler.cpu.sorting import write_sorting
from tinygrad_ko.compiler.cpu.writer import Code, Vector, Writer
from tinygrad_ko.compiler.routines import Jobs, Sorting
from tinygrad_ko.compiler.target import Target


def emit_jobs(kernel: Jobs, target: Target) -> Code:
    writer = Writer(len(kernel.steps) + 1)
    *arguments, scratch = writer.pointers

    def job(index: str | None, _: list[Vector]) -> None:
        steps = zip(arguments, kernel.steps, strict=True)
        pointers = [writer.moved(pointer, *step, index) for pointer, step in steps]
        if isinstance(kernel.routine, Sorting):
            write_sorting(kernel.routine, writer, [*pointers, scratch])
        else:
            write_attention(kernel.routine, writer, [*pointers, scratch], target)

    writer.loop(2, job)  # a loop even for one job, so that any number has the same code
    return writer.finish()._replace(trips=kernel.length)
