"""Random draws, of float32 unless told otherwise. A seed does not give PyTorch's numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor, as_tensor
from tinygrad_ko.ops.spellings import check_device
from tinygrad_ko.torch_ops.arguments import Operand, floating, promoted, unpacked
from tinygrad_ko.torch_ops.creation import Options, dtype_in, finished

__all__ = [
    "Generator", "bernoulli", "multinomial", "normal", "rand", "rand_like", "randint",
    "randint_like", "randn", "randn_like", "randperm",
]  # fmt: skip


class Generator:
    """A random stream of its own: a draw with `generator=` leaves the shared stream alone."""

    def __init__(self, device: object = "cpu") -> None:
        check_device(device)
        self._seed = 0
        self._state = Tensor(np.uint64(0))

    def manual_seed(self, seed: int) -> Self:
        """Start the stream again, as `tk.manual_seed(seed)` would."""
        self._seed = operator.index(seed) % 2**64
        return self.set_state(np.array(self._seed, np.uint64))

    def initial_seed(self) -> int:
        """The seed that was last set."""
        return self._seed

    def get_state(self) -> Tensor:
        """The place in the stream, for `set_state`."""
        return self._state.detach()

    def set_state(self, state: Operand) -> Self:
        """Go back to a place that `get_state` gave."""
        self._state.data = state
        return self


def drawn(generator: Generator | None, draw: Callable[..., Tensor], *args: Any) -> Tensor:
    """`draw(*args)`, from the stream of `generator` if there is one."""
    if generator is None:
        return draw(*args)
    with ops.random.fork_rng():
        shared = ops.get_rng_state()
        ops.set_rng_state(generator._state)
        result = draw(*args)
        generator.set_state(ops.get_rng_state())
        ops.set_rng_state(shared)  # compiled code has no fork, only these reads and writes
    return result


def rand(
    *sizes: int | Sequence[int],
    size: Any = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform draws from [0, 1): `rand(2, 3)` or `rand((2, 3))`."""
    shape = unpacked(sizes) if size is None else size
    return finished(drawn(generator, ops.random.random, shape, dtype_in(options)), options)


def randn(
    *sizes: int | Sequence[int],
    size: Any = None,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Standard normal draws: `randn(2, 3)` or `randn((2, 3))`."""
    shape = unpacked(sizes) if size is None else size
    return finished(drawn(generator, ops.random.standard_normal, shape, dtype_in(options)), options)


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """`rand` with the shape and, by default, the dtype of `input`."""
    options["dtype"] = dtype_in(options, input.dtype)
    return rand(input.shape, generator=generator, **options)


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """`randn` with the shape and, by default, the dtype of `input`."""
    options["dtype"] = dtype_in(options, input.dtype)
    return randn(input.shape, generator=generator, **options)


def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Integers from [low, high): `randint(low, high, size)` or `randint(high, size)`."""
    draw = drawn(generator, ops.random.randint, low, high, size)
    return finished(ops.astype(draw, dtype_in(options, np.int64), copy=False), options)


def randint_like(
    input: Tensor, low: int = 0, high: int | None = None, **options: Unpack[Options]
) -> Tensor:
    """`randint` with the shape and, by default, the dtype of `input`."""
    options["dtype"] = dtype_in(options, input.dtype)
    return randint(low, high, input.shape, **options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n`, shuffled."""
    draw = drawn(generator, ops.random.randperm, n)
    return finished(ops.astype(draw, dtype_in(options, np.int64), copy=False), options)


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal draws, by default in the shape of `mean` and `std`, to which no gradient flows."""
    centre, scale = promoted(mean, std, to_float=True)
    dtype = dtype_in(options, ops.add(centre, scale).dtype)
    draw = drawn(generator, ops.random.normal, centre, scale, size, dtype)
    return finished(ops.stop_gradient(draw), options)


def bernoulli(
    input: Tensor, p: Operand | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with the probabilities `input`, or `p`, and else zeros, shaped and typed as `input`."""
    chances = floating(input) if p is None else p
    return ops.astype(drawn(generator, ops.random.bernoulli, chances, input.shape), input.dtype)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Indices along the last axis, drawn in proportion to the weights `input`."""
    return drawn(generator, ops.random.multinomial, as_tensor(input), num_samples, replacement)
