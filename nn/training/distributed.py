"""Data parallelism: each rank takes its rows of a batch, and one all-reduce joins the gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import tinygrad_ko as tk
from nn.optim import Optimizer, clip_grad_norm_
from nn.optim.optimizer import parameters_of
from nn.training.measures import Measure, is_over_classes, is_summed, label_weights
from nn.training.mpi import world
from tinygrad_ko import Array, Tensor, Value


def _sum_over_ranks(flat: Array, flags: int) -> Array:
    if tk.is_tracing():  # one rank may trace while the others do not, and the result is unused
        return flat.copy()
    total = world().sum(flat)
    if flags and (total[-flags:] != flat[-flags:] * world().size).any():
        raise RuntimeError("A parameter has a gradient on some ranks only. Use it on all or none.")
    return total


#: Without a body, so that `tk.jit` calls it between two native segments.
all_reduce = tk.Op("all_reduce", _sum_over_ranks, tk.Family.GENERAL)


def join_outputs(output: Any, places: Tensor, rows: int) -> Any:
    """The model's output for all `rows`, from each rank's for its own, which are at `places`.

    Each rank then computes the whole loss, and the ranks' gradients are averaged. So the gradient
    of our own rows, which no other rank has, counts `size` times.
    """

    def join(own: Any) -> Any:
        if not isinstance(own, Tensor):
            return own
        dtype = own.dtype if own.dtype.itemsize > 2 else np.dtype(np.float32)
        spread = tk.zeros((rows, *own.shape[1:]), dtype)
        spread[places] = own.astype(dtype, copy=False)
        values = spread.detach()
        whole = all_reduce(values, flags=0)
        if own.requires_grad:
            whole = whole + tk.where(tk.isfinite(values), (spread - values) * world().size, 0)
        return whole.astype(own.dtype, copy=False)

    return output if len(places) == rows else tk.trees.map_leaves(join, output)


class Sharder:
    """Cuts this rank's rows out of batches, and keeps their weight where `tk.live` can read it."""

    def __init__(self, loss: Measure | None) -> None:
        self._loss = loss
        #: Whether a batch stays whole, with the numbers of this rank's rows as its last array.
        self.joins_outputs = False
        #: Of the last batch: our factor in its loss, the rows that we count for, and all its rows.
        self.weights = {"share": 1 / world().size, "own_rows": 0.0, "rows": 0.0}

    def __call__(self, *batch: Value) -> tuple[Value, ...]:
        rank, size, rows = world().rank, world().size, len(batch[-1])
        start, stop = rows * rank // size, rows * (rank + 1) // size
        if rows < 2 * size:  # too few for a mean or a variance on every rank: all do them all
            start, stop, share, own_rows = 0, rows, 1 / size, rows / size
        elif self.joins_outputs:
            share, own_rows = 1 / size, rows / size
        else:
            share, own_rows = self._share(batch[-1], start, stop), float(stop - start)
        self.weights.update(share=share, own_rows=own_rows, rows=float(rows))
        if self.joins_outputs:
            return (*(part[:] for part in batch), np.arange(start, stop))
        return tuple(part[start:stop] for part in batch)

    def _share(self, target: Value, start: int, stop: int) -> float:
        """Our part of whatever the loss divides its sum by."""
        if is_summed(self._loss):
            return 1.0
        if is_over_classes(self._loss) and _are_labels(labels := np.asarray(target[:])):
            counts = np.asarray(label_weights(self._loss, labels))
            return float(counts[start:stop].sum() / (counts.sum() or 1))
        return (stop - start) / len(target)


def _are_labels(target: Array) -> bool:
    is_one_hot = target.ndim > 1 and target.min() >= 0 and (target.sum(1) == 1).all()
    return target.dtype.kind != "f" and not is_one_hot


class DistributedOptimizer(Optimizer):
    """Makes `optimizer` step on the gradient of the whole batch, of which each rank has a part.

    All ranks start from rank 0's parameters, and each draws its own random numbers from then on.
    Without MPI it changes nothing. `clip_norm` clips the joined gradient. `loss` matters where it
    is no plain mean over rows: with class weights, ignored labels or `reduction="sum"`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        clip_norm: float | None = None,
        loss: Measure | None = None,
    ) -> None:
        self.optimizer, self.clip_norm, self.sharder = optimizer, clip_norm, Sharder(loss)
        self.defaults, self.state = optimizer.defaults, optimizer.state
        self.param_groups = optimizer.param_groups
        world().broadcast(parameters_of(optimizer))
        if world().rank:
            tk.manual_seed(int(tk.random.generator().integers(2**63, size=world().rank)[-1]))

    def shard(self, *batch: Value) -> tuple[Value, ...]:
        """This rank's rows of arrays that all ranks hold. Call it outside any `tk.jit` function."""
        return self.sharder(*batch) if world().size > 1 else batch

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Join the gradients and update. Returns the whole batch's loss, given a `closure`."""
        if closure is not None and self.optimizer.needs_closure:
            return self.optimizer.step(lambda: self.join(closure()))
        loss: Tensor | None = self.join(None if closure is None else tk.enable_grad()(closure)())
        self.optimizer.step()
        return loss

    def join(self, loss: Any) -> Any:
        """Give each parameter the whole batch's gradient, clipped, and return the whole loss."""
        params = [param for param in parameters_of(self) if param.requires_grad]
        if world().size > 1 and params:
            loss = self._join_gradients(params, loss)
        if self.clip_norm is not None:
            clip_grad_norm_(params, self.clip_norm)
        return loss

    @tk.no_grad()
    def _join_gradients(self, params: list[Tensor], loss: Tensor | None) -> Tensor | None:
        """The message has one length whatever each rank did: gradients, loss, who has which."""
        dtype = np.result_type(np.float32, *{p.dtype for p in params if p.dtype.itemsize > 2})
        share = tk.live(self.sharder.weights, "share")
        values = [*(param.grad for param in params), loss]
        sizes = [*(param.size for param in params), 1]
        pieces = [
            tk.zeros(size, dtype) if value is None else value.astype(dtype, copy=False) * share
            for value, size in zip(values, sizes, strict=True)
        ]
        present = np.array([value is not None for value in values], dtype)
        flat = tk.concatenate([*(piece.reshape(-1) for piece in pieces), present])
        total, start = all_reduce(flat, flags=len(present)), 0
        for param in params:
            if param.grad is not None:
                param.grad = total[start : start + param.size].reshape(param.shape)
            start += param.size
        return None if loss is None else total[start]

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def differences(self, state_dict: Mapping[str, Any]) -> list[str]:
        return self.optimizer.differences(state_dict)


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a wrapper such as `DistributedOptimizer`, or else itself."""
    return getattr(optimizer, "optimizer", optimizer)
