"""Random streams in threads and in forked processes."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import tinygrad_ko as tk


def test_private_streams_repeat_in_threads_and_share_compiled_code():
    draw = tk.jit(lambda: tk.rand(2))

    def run(seed):
        with tk.random.fork_rng():
            tk.manual_seed(seed)
            return [draw().tolist() + tk.rand(1).tolist() for _ in range(200)]

    expected, before = [run(seed) for seed in range(4)], tk.get_rng_state().item()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == expected
    assert expected[0] != expected[1] and tk.get_rng_state().item() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
def test_forked_workers_draw_differently_and_repeatably():
    context = multiprocessing.get_context("fork")

    def draws():
        tk.manual_seed(0)
        results = context.SimpleQueue()
        for _ in range(3):
            worker = context.Process(target=lambda: results.put(tk.rand(4).tolist()))
            worker.start()
            worker.join()
        return [*(x for _ in range(3) for x in results.get()), *tk.rand(4).tolist()]

    first = draws()
    tk.manual_seed(0)
    assert first[-4:] == tk.rand(4).tolist()  # the parent's stream is as without workers
    assert len(set(first)) == 16 and draws() == first
