"""Machine code works wherever the system happens to map it."""

import functools
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_ko as tk
from tinygrad_ko.compiler.cpu import native
from tinygrad_ko.compiler.runtime.executable import Plan
from tinygrad_ko.compiler.target import host
from tinygrad_ko.compiler.threads import side_by_side

FAR_APART = """
import mmap, numpy as np, tinygrad_ko as tk
x = np.array([2.0])
tk.jit(tk.sin)(x)
pages = [mmap.mmap(-1, 4096) for _ in range(20_000)]  # these fill the gaps between mappings
for number in range(4):
    above = pages.pop()
    pages += [mmap.mmap(-1, 3 << 30, prot=0)] + [mmap.mmap(-1, 4096) for _ in range(2000)]
    above.close()  # LLVM's first section goes here, and its next one 3 GB further down
    assert np.allclose(tk.jit(lambda x: tk.log(x) * (number + 1.5))(x), np.log(x) * (number + 1.5))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts on how Linux places mappings")
def test_code_and_its_constants_may_lie_gigabytes_apart():
    done = subprocess.run([sys.executable, "-c", FAR_APART], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", ["log", "sin", "tanh", "arctan", "floor"])
def test_compiled_code_reaches_the_c_library(name, dtype):
    x = np.array([2.0, 0.3], dtype)
    result = tk.jit(getattr(tk, name))(x)
    np.testing.assert_allclose(result, getattr(np, name)(x), rtol=4 * np.finfo(dtype).eps)


def test_code_made_with_other_options_is_not_taken_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TINYGRAD_KO_CACHE", str(tmp_path))
    source = "define double @f() { ret double 1.2345 }"
    native.object_code(source, host())
    monkeypatch.setattr(native, "_GENERATOR_OPTIONS", (2, "pic", "small"))
    native.object_code(source, host())
    assert len(list(tmp_path.glob("kernels/*"))) == 2


def test_modules_that_are_compiled_side_by_side_give_the_same_code(monkeypatch):
    monkeypatch.setattr(native.cache, "read", lambda key: None)
    program = tk.jit(lambda x: tk.softmax(tk.tanh(x @ x)).sum()).explain(np.ones((70, 70))).program
    sources = [native.module_source([code]) for code in Plan(program, host(), 1).kernels()] * 2
    jobs = [functools.partial(native.object_code, source, host()) for source in sources]
    assert len(jobs) > 8 and side_by_side(jobs) == [job() for job in jobs]


def test_an_error_in_another_thread_reaches_the_caller():
    with pytest.raises(RuntimeError, match="parsing error"):
        side_by_side([int, lambda: native.object_code("no IR", host())])
