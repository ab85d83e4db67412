"""Reverse mode, forward mode and batching, and the function transforms built on them."""

from tinygrad_ko.autodiff.checkpointing import checkpoint, fused
from tinygrad_ko.autodiff.custom import CustomOp, custom_op
from tinygrad_ko.autodiff.derivatives import grad, hessian, jacobian, jvp, value_and_grad, vjp
from tinygrad_ko.autodiff.mapping import vmap
from tinygrad_ko.autodiff.reverse import gradients

__all__ = [
    "CustomOp", "checkpoint", "custom_op", "fused", "grad", "gradients", "hessian", "jacobian",
    "jvp", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
