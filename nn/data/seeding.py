"""Where the random choices about data come from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Tensor

Result = TypeVar("Result")


class _TorchGenerator(Protocol):
    def get_state(self) -> Tensor: ...
    def set_state(self, state: Tensor, /) -> object: ...


#: None stands for the stream that `tk.manual_seed` sets.
Generator: TypeAlias = np.random.Generator | _TorchGenerator | None


def numpy_generator(generator: Generator) -> np.random.Generator:
    """A NumPy generator that draws from `generator`."""
    if generator is None:
        return tk.random.generator()
    if isinstance(generator, np.random.Generator):
        return generator
    state = getattr(generator, "get_state", lambda: None)()
    if not isinstance(state, Tensor):
        raise TypeError(f"generator is one such as np.random.default_rng(0), not {generator!r}.")
    stream = PrivateStream(state.item())
    drawn = stream.run(tk.random.generator)
    generator.set_state(stream.state)
    return drawn


def draw_seed(generator: Generator = None) -> int:
    return int(numpy_generator(generator).integers(2**63))


class PrivateStream:
    """A random stream for the calls made through `run`, whatever is drawn between them."""

    def __init__(self, seed: int) -> None:
        self.state = Tensor(np.uint64(seed % 2**64))

    def run(self, function: Callable[[], Result]) -> Result:
        with tk.random.fork_rng():
            tk.set_rng_state(self.state)
            result = function()
            self.state = tk.get_rng_state()
        return result

    def iterate(self, items: Iterable[Result]) -> Iterator[Result]:
        """`iter(items)`, which draws from this stream as it starts and for each item."""
        ahead = self.run(lambda: iter(items))
        singly = iter(lambda: self.run(lambda: list(itertools.islice(ahead, 1))), [])
        return itertools.chain.from_iterable(singly)
