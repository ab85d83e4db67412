"""A block that a paused generator holds open applies to the generator alone."""

import asyncio
import contextlib

import tinygrad_ko as tk


def modes(block):
    with block():
        while True:
            yield tk.is_grad_enabled()


def test_the_caller_of_a_paused_generator_records():
    w, batches = tk.Tensor(2.0, requires_grad=True), modes(tk.no_grad)
    assert next(batches) is False
    (w * w).backward()
    assert w.grad == 4 and next(batches) is False
    with tk.enable_grad():
        assert next(batches) is False
    batches.close()
    assert tk.is_grad_enabled()


def test_blocks_may_end_out_of_turn():
    inner = modes(tk.enable_grad)
    with tk.no_grad():
        assert next(inner) and not tk.is_grad_enabled()
    assert tk.is_grad_enabled()
    with tk.no_grad():
        inner.close()
        assert not tk.is_grad_enabled()
    assert tk.is_grad_enabled()


def test_a_context_manager_opens_its_block_for_its_caller():
    @contextlib.contextmanager
    def evaluating():
        with contextlib.ExitStack() as stack:
            stack.enter_context(tk.no_grad())
            yield

    with evaluating():
        assert not tk.is_grad_enabled()
    batches = modes(evaluating)
    assert next(batches) is False and tk.is_grad_enabled()
    batches.close()


def test_an_asynchronous_generator_keeps_its_block_to_itself():
    async def stream():
        with tk.no_grad():
            yield tk.is_grad_enabled()
            yield tk.is_grad_enabled()

    async def main():
        return [(inside, tk.is_grad_enabled()) async for inside in stream()]

    assert asyncio.run(main()) == [(False, True)] * 2
