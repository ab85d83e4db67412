"""Threads, fork, signals, exit and the disk cache."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_ko as tk
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.cpu import cache

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import tinygrad_ko as tk
def tasks():
    return set(os.listdir("/proc/self/task")) if sys.platform == "linux" else set()
earlier_tasks = tasks()  # an emulator has threads of its own
tk.set_num_threads(2)
x = np.random.default_rng(0).standard_normal((200, 200)).astype("f")
f = tk.jit(lambda x: tk.tanh(x @ x).sum(0))
expected = f(x)
"""
posix = pytest.mark.skipif(not sys.platform.startswith("linux"), reason="needs Linux")


def start(script, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OPENBLAS_NUM_THREADS": "1",
        **environment,
    }
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output.strip()


def test_python_threads_can_share_a_function(monkeypatch):
    monkeypatch.setattr(threads, "chosen", 3)
    f = tk.jit(lambda x: tk.tanh(x @ x).sum(0))
    inputs = np.random.default_rng(0).standard_normal((4, 150, 150)) / 12
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: f(inputs[i % 4]), range(400)))
    for i, result in enumerate(results):
        np.testing.assert_array_equal(result, results[i % 4])
    np.testing.assert_allclose(results[:4], np.tanh(inputs @ inputs).sum(1), atol=1e-12)


@posix
def test_a_forked_child_runs_old_and_new_functions():
    script = """
        threading.Thread(target=lambda: [f(x) for _ in range(10**9)], daemon=True).start()
        for _ in range(3):
            if not (child := os.fork()):
                earlier_tasks = tasks()
                right = (f(x) == expected).all() and np.allclose(tk.jit(tk.exp)(x), np.exp(x))
                os._exit(0 if right and len(tasks() - earlier_tasks) == 1 else 1)
            print(os.waitpid(child, 0)[1], end="")
    """
    assert output_of(start(script)) == "000"  # and it exits with a call still running


@posix
def test_ctrl_c_never_leaves_half_an_update():
    script = """
        a, b = tk.Tensor(x * 0), tk.Tensor(x * 0)
        @tk.jit
        def step():
            a.data, b.data = a + 1, b + 1
        step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for trial in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (trial + 1))
                while True:
                    step()
            except KeyboardInterrupt:
                assert (a.numpy() == b.numpy()).all()
        print((f(x) == expected).all())
    """
    assert output_of(start(script)) == "True"


@posix
def test_idle_workers_sleep_and_affinity_is_respected():
    script = """
        def states():
            others = tasks() - earlier_tasks
            return [open(f"/proc/self/task/{t}/stat").read().split()[2] for t in others]
        while states() != ["S"]:
            time.sleep(0.01)
        tk.compiler.threads.chosen = None
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(tk.get_num_threads())
    """
    assert output_of(start(script)) == "1"


def test_thread_count_must_make_sense():
    with pytest.raises(ValueError, match="from 1 to"):
        tk.set_num_threads(0)
    with pytest.raises(ValueError, match="at least one thread"):
        tk.jit(tk.tanh, threads=0)


def test_the_cache_is_shared_and_survives_damage(tmp_path):
    script, where = "print(expected.tobytes().hex())", {"TINYGRAD_KO_CACHE": str(tmp_path)}
    results = {output_of(process) for process in [start(script, **where) for _ in range(2)]}
    files = {path: path.stat().st_ino for path in tmp_path.glob("kernels/*")}
    assert len(files) > 1  # the driver, and the kernels of each thread
    results.add(output_of(start(script, **where)))
    assert files == {path: path.stat().st_ino for path in files}
    for path in files:
        path.write_bytes(path.read_bytes()[:200] + bytes(300))
    results.add(output_of(start(script, **where)))
    assert len(results) == 1  # the same bits in every run


def test_an_unusable_cache_folder_costs_only_a_compilation(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TINYGRAD_KO_CACHE", str(tmp_path / "file"))
    assert tk.jit(lambda x: x * 1.2345)(np.ones(())) == 1.2345


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("TINYGRAD_KO_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 50_000)
    for number in range(20):
        cache.write(f"key{number}", bytes(10_000))
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("kernels/*")) <= 50_000
