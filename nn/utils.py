"""Gradient clipping, under the name that `torch.nn.utils` gives it."""

from nn.optim.clipping import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_"]
