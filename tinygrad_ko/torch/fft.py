"""`torch.fft`: the functions of `tk.fft`, which name their axes `dim` here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack

from tinygrad_ko import ops, torch_ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.torch_ops.arguments import floating
from tinygrad_ko.torch_ops.creation import Options, dtype_in


def _respelled(name: str) -> Callable[..., Tensor]:
    function = getattr(ops.fft, name)
    is_shift = name.endswith("shift")
    keyword = "axes" if is_shift or name[-1] in "2n" else "axis"

    def transform(input: Tensor, *args: Any, dim: Any = None, **kwargs: Any) -> Tensor:
        axes = {} if dim is None else {keyword: dim}
        return function(input if is_shift else floating(input), *args, **axes, **kwargs)

    transform.__name__, transform.__doc__ = name, function.__doc__
    return transform


fft, ifft, rfft, irfft = map(_respelled, ("fft", "ifft", "rfft", "irfft"))
fft2, ifft2, rfft2, irfft2 = map(_respelled, ("fft2", "ifft2", "rfft2", "irfft2"))
fftn, ifftn, rfftn, irfftn = map(_respelled, ("fftn", "ifftn", "rfftn", "irfftn"))
hfft, ihfft, fftshift, ifftshift = map(_respelled, ("hfft", "ihfft", "fftshift", "ifftshift"))


def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequencies of `fft` for `n` samples that lie `d` apart."""
    return torch_ops.as_tensor(ops.fft.fftfreq(n, d), dtype_in(options))


def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequencies of `rfft` for `n` samples that lie `d` apart."""
    return torch_ops.as_tensor(ops.fft.rfftfreq(n, d), dtype_in(options))
