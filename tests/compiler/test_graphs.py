"""Compiled against eager on random graphs, for each kind of processor and with guarded memory."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tinygrad_ko as tk
from tests.compiler.random_graphs import Graph, check
from tinygrad_ko.compiler import function, threads
from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.cpu.driver import driver_source
from tinygrad_ko.compiler.runtime.executable import Executable, Plan
from tinygrad_ko.compiler.runtime.workspace import Workspace
from tinygrad_ko.compiler.schedule import memory
from tinygrad_ko.compiler.target import Target, host

seeds = st.integers(0, 2**31)
AARCH64 = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
NARROWER = {"avx2": ("haswell", "+avx,+avx2,+fma"), "sse2": ("x86-64", "+sse2")}


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "chosen", 3)


def use(monkeypatch, name):
    if name != "host":
        if f"+{name}" not in host().features.split(","):
            pytest.skip(f"this processor has no {name}")
        monkeypatch.setattr(function, "host", lambda: Target(host().triple, *NARROWER[name]))


@pytest.mark.parametrize("target", ["host", "avx2", "sse2"])
@pytest.mark.parametrize("examples", [12, pytest.param(120, marks=pytest.mark.slow)])
def test_random_graphs_agree_with_eager(monkeypatch, target, examples):
    use(monkeypatch, target)
    settings(max_examples=examples)(given(seeds)(lambda seed: check(seed)))()


def captured(seed):
    graph = Graph(seed, 30_000)
    return graph, tk.jit(graph.function())._capture((graph.inputs,), {})


@settings(max_examples=12)
@given(seeds)
def test_random_graphs_compile_for_aarch64(seed):
    plan = Plan(captured(seed)[1].program, AARCH64, threads=2)
    source = native.module_source(dict.fromkeys(plan.kernels())) + driver_source(AARCH64)
    assert native.object_code(source, AARCH64)[18:20] == b"\xb7\x00"  # ELF's mark for AArch64


def guarded(shape, dtype, at_end):
    """An array that touches a page which may be neither read nor written."""
    size, page = int(np.prod(shape)) * dtype.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    start = page + (room - size if at_end else 0)
    return pages[start : start + size].view(dtype).reshape(shape)


def run_guarded(program, inputs, at_end):
    plan, buffers = Plan(program, function.host(), threads=2), {}

    class Guarded(Executable):
        def _pointer(self, pointer, step):
            buffer, start = pointer.buffer.home()
            if buffer.external is not None or buffer is plan.lowered.alarm:
                return super()._pointer(pointer, step)
            array = buffers.setdefault(buffer, guarded((buffer.size,), buffer.dtype, at_end))
            array[:] = 0 if buffer.constant is None else buffer.constant
            size = array.itemsize
            return [
                self.externals + 1,
                array.ctypes.data + (start + pointer.offset) * size,
                step * size,
                0,
            ]

    variables = program.inputs + program.outputs
    arrays = [guarded(var.shape, var.dtype, at_end) for var in variables]
    for array, value in zip(arrays, inputs, strict=False):
        array[...] = value
    workspace = Workspace(Guarded(plan))
    assert not workspace.run((workspace.header, *arrays))
    return arrays[len(inputs) :]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("target", ["host", "avx2"])
@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_kernels_stay_inside_their_buffers(monkeypatch, target, examples):
    """Every buffer, those between kernels too, gets pages of its own with guards around them."""
    use(monkeypatch, target)

    @settings(max_examples=examples)
    @given(seeds, st.booleans())
    @example(478, False)  # a sum that is cut for the threads
    def run(seed, at_end):
        graph, capture = captured(seed)
        outputs = run_guarded(capture.program, graph.inputs, at_end)
        expected = tk.jit(graph.function(), threads=2)(graph.inputs)  # bits depend on the count
        for got, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(got, wanted)

    run()


@pytest.mark.parametrize(
    ("rows", "inner", "columns"),
    [
        (1, 3000, 70),
        (70, 5003, 3),
        (301, 2100, 290),
        (3, 40, 1001),
        (1000, 17, 1),
        (5, 100_003, 6),
        (384, 1100, 140),
    ],
)
@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
def test_products_of_every_form(rows, inner, columns, turned):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((inner, rows) if "a" in turned else (rows, inner), np.float32)
    b = rng.standard_normal((columns, inner) if "b" in turned else (inner, columns), np.float32)

    def product(a, b):
        return (a.T if "a" in turned else a) @ (b.T if "b" in turned else b)

    exact = product(a.astype(float), b.astype(float))
    np.testing.assert_allclose(tk.jit(product)(a, b), exact, atol=1e-5 * inner**0.5)


@given(st.lists(st.dictionaries(st.integers(0, 12), st.just(0), max_size=4), max_size=20))
def test_buffers_that_are_alive_together_never_overlap(uses):
    steps = [{buffer: 50 * buffer + 1 for buffer in step} for step in uses]
    offsets = {}
    total = memory._allocate(steps, offsets)
    for now in range(len(steps)):
        alive = set().union(*steps[: now + 1]) & set().union(*steps[now:])
        edges = [
            edge
            for b in sorted(alive, key=offsets.get)
            for edge in (offsets[b], offsets[b] + 50 * b + 1)
        ]
        assert [*edges, total] == sorted([*edges, total])
