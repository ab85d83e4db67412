"""Gradient clipping and packed sequences, under the names that `torch.nn.utils` gives them."""

from nn.optim.clipping import clip_grad_norm_, clip_grad_value_
from nn.utils import rnn

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]
