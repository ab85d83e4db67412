"""Connectionist temporal classification: the likelihood of a text, over all its alignments."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

import tinygrad_ko as tk
from nn.functional._shared import float_tensor, widened
from nn.functional.losses import reduced
from nn.functional.resizing import pad
from tinygrad_ko import Tensor, Value

__all__ = ["ctc_loss"]


def _lengths(what: str, given: ArrayLike, count: int, most: int) -> Tensor:
    lengths = tk.as_tensor(given).reshape(-1).long()
    if len(lengths) != count:
        raise ValueError(f"ctc_loss: {count} sequences need as many {what}, not {len(lengths)}.")
    message = f"ctc_loss: {what} are from 0 to {most}, but one is {{}}."
    return tk.as_tensor(tk.require(lengths, (lengths >= 0) & (lengths <= most), message))


def _rows(targets: Tensor, lengths: Tensor) -> Tensor:
    """Targets that follow each other in one vector, as rows."""
    adds_up = (lengths.sum() == len(targets)).expand_as(lengths)
    message = f"ctc_loss: there are {len(targets)} targets, which is not the sum of their lengths."
    starts = lengths.cumsum(0) - tk.require(lengths, adds_up, message)
    width = len(targets) if tk.is_traced() else int(lengths.max())
    return targets.take(starts[:, None] + np.arange(width), mode="clip")


def _log_likelihoods(scores: Tensor, steps: Tensor, states: Tensor, ends: Tensor) -> Value:
    """The forward algorithm. `states` has a blank before, between and after the labels."""
    may_skip = states != pad(states, (2, 0))[:, :-2]  # a blank, but not between equal labels

    def advance(alpha: Value, now: tuple[Value, Value]) -> tuple[Value, None]:
        emitted, is_running = now
        earlier = pad(alpha, (2, 0), value=-math.inf)
        paths = [alpha, earlier[:, 1:-1], tk.where(may_skip, earlier[:, :-2], -math.inf)]
        return tk.where(is_running, tk.logsumexp(tk.stack(paths), 0) + emitted, alpha), None

    start = np.full(states.shape, -math.inf, scores.dtype)
    start[:, 0] = 0
    emissions = scores.gather(2, states.expand(len(scores), -1, -1))
    running = steps[:, None] > np.arange(len(scores))[:, None, None]
    alpha = tk.scan(advance, start, (emissions, running))[0]
    last_two = pad(alpha, (1, 0), value=-math.inf).gather(1, ends[:, None] + np.arange(2))
    return tk.logsumexp(last_two, 1)


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all the paths that spell each target.

    `log_probs` is (T, N, C), from `log_softmax`. A path spells what is left when its repeats are
    merged and its `blank`s removed. `targets` is (N, S), padded, or all N in one vector. "mean"
    divides each loss by its target's length first. A target that no path spells costs infinity,
    or with `zero_infinity` nothing.

    >>> halves = tk.full((2, 1, 2), np.log(0.5))  # 3 of the 4 paths spell the label 1
    >>> (-F.ctc_loss(halves, [[1]], [2], [1])).exp().round(6)
    Tensor(0.75)
    """
    given, labels = float_tensor(log_probs), tk.as_tensor(targets)
    scores = widened(given if given.ndim != 2 else given[:, None])
    if scores.ndim != 3 or labels.shape[:-1] not in ((), scores.shape[1:2]) or not labels.ndim:
        raise ValueError(
            "ctc_loss takes log-probabilities (T, N, C) and targets (N, S) or (total,), "
            f"but got shapes {given.shape} and {labels.shape}."
        )
    length, count, classes = scores.shape
    steps = _lengths("input_lengths", input_lengths, count, length)
    sizes = _lengths("target_lengths", target_lengths, count, labels.shape[-1])
    labels = tk.atleast_2d(labels) if labels.ndim == 2 or count == 1 else _rows(labels, sizes)
    is_padding = sizes[:, None] <= np.arange(labels.shape[1])
    message = f"ctc_loss: labels are from 0 to {classes - 1}, but one is {{}}."
    labels = tk.require(labels, is_padding | ((labels >= 0) & (labels < classes)), message)
    states = tk.full((count, 2 * labels.shape[1] + 1), range(classes)[blank])
    states[:, 1::2] = labels.masked_fill(is_padding, blank)
    losses = -_log_likelihoods(scores, steps, states, 2 * sizes)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == "mean":
        losses = losses.div(sizes.clamp(min=1))
    return tk.as_tensor(reduced(losses.reshape(given.shape[1:-1]), reduction)).to(given)
