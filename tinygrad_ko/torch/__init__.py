"""PyTorch's top-level names, with PyTorch's meaning and its float32 default, on our Tensor.

Write `from tinygrad_ko import torch`. Layers, optimizers and data come from `import nn`, after
which `torch.nn`, `torch.optim` and `torch.utils.data` stand for them too.
"""

import importlib
from collections.abc import Callable
from types import FunctionType as _FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import dtype as dtype
from numpy import e as e
from numpy import finfo as finfo
from numpy import iinfo as iinfo
from numpy import inf as inf
from numpy import nan as nan
from numpy import pi as pi

from tinygrad_ko import torch_ops as _torch_ops
from tinygrad_ko.compiler import get_num_threads as get_num_threads
from tinygrad_ko.compiler import set_num_threads as set_num_threads
from tinygrad_ko.core.modes import enable_grad as enable_grad
from tinygrad_ko.core.modes import is_grad_enabled as is_grad_enabled
from tinygrad_ko.core.modes import no_grad as no_grad
from tinygrad_ko.ops import atleast_1d as atleast_1d
from tinygrad_ko.ops import atleast_2d as atleast_2d
from tinygrad_ko.ops import atleast_3d as atleast_3d
from tinygrad_ko.ops import column_stack as column_stack
from tinygrad_ko.ops import complex as complex
from tinygrad_ko.ops import dstack as dstack
from tinygrad_ko.ops import get_rng_state as get_rng_state
from tinygrad_ko.ops import hstack as hstack
from tinygrad_ko.ops import imag as imag
from tinygrad_ko.ops import manual_seed as manual_seed
from tinygrad_ko.ops import polar as polar
from tinygrad_ko.ops import ravel as ravel
from tinygrad_ko.ops import real as real
from tinygrad_ko.ops import set_rng_state as set_rng_state
from tinygrad_ko.ops import view_as_complex as view_as_complex
from tinygrad_ko.ops import view_as_real as view_as_real
from tinygrad_ko.ops import vstack as vstack
from tinygrad_ko.torch import autograd as autograd
from tinygrad_ko.torch import cuda as cuda
from tinygrad_ko.torch import fft as fft
from tinygrad_ko.torch import linalg as linalg
from tinygrad_ko.torch import special as special
from tinygrad_ko.torch.modes import *
from tinygrad_ko.torch.types import *
from tinygrad_ko.torch_ops import *
from tinygrad_ko.torch_ops.integers import marking as _marking

globals().update(
    (name, _marking(member))
    for name, member in vars(_torch_ops).items()
    if isinstance(member, _FunctionType)
)

bool, uint8, int8, int16, int32, int64 = map(np.dtype, ("?", "u1", "i1", "i2", "i4", "i8"))
float16, float32, float64, complex64, complex128 = map(np.dtype, ("f2", "f4", "f8", "c8", "c16"))
short, int, long, half, float, double = int16, int32, int64, float16, float32, float64
cfloat, cdouble = complex64, complex128
contiguous_format = preserve_format = channels_last = strided = None  # layout is not the user's job

#: How to get each name that a package on top of the engine provides, such as `torch.optim`.
borrowed: dict[str, Callable[[], Any]] = {}

_ADVICE = {
    "nn optim utils distributions cosine_similarity save load": "It is there after `import nn`",
    "amp autocast GradScaler": "Leave it out: the CPU computes in float32",
    "backends mps xpu": 'The only device is "cpu", and it has no settings',
    "distributed": "Use nn.fit under MPI",
    "func vmap": "Use tk.grad, tk.vmap, tk.jacobian and tk.jvp, which take JAX's arguments",
    "jit fx export": "Use tk.jit to compile, and nn.export_onnx to deploy",
    "onnx": "Use nn.export_onnx",
    "profiler": "Use tk.profile",
    "set_default_dtype set_default_tensor_type": "Pass dtype=, and call model.double()",
    "sparse sparse_coo_tensor": "Use dense Tensors, with index_select and index_add",
    "testing": "Use np.testing or tk.testing",
}


def _missing(name: str) -> AttributeError:
    import difflib

    advice = [text for names, text in _ADVICE.items() if name in names.split()]
    if hasattr(np, name):
        advice.append(f"np.{name} takes Tensors, with NumPy's meaning")
    advice += [
        f"Did you mean torch.{x}" for x in difflib.get_close_matches(name, globals(), 1, 0.8)
    ]
    advice.append("Write it from other functions, or as a torch.autograd.Function")
    return AttributeError(f"tinygrad_ko.torch has no {name!r}. {advice[0]}.")


if not TYPE_CHECKING:

    def __getattr__(name):
        if name in borrowed:
            return borrowed[name]()
        if name == "bfloat16":
            return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        raise _missing(name)
else:
    bfloat16: np.dtype[Any]
    nn: Any
    optim: Any
    utils: Any
    distributions: Any
    save: Any
    load: Any
