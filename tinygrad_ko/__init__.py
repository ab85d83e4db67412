"""An autograd engine: NumPy's arrays, differentiated, checked, drawn and compiled."""

import importlib
from typing import TYPE_CHECKING

from numpy import bool as bool
from numpy import complex64 as complex64
from numpy import complex128 as complex128
from numpy import e as e
from numpy import float16 as float16
from numpy import float32 as float32
from numpy import float64 as float64
from numpy import inf as inf
from numpy import int8 as int8
from numpy import int16 as int16
from numpy import int32 as int32
from numpy import int64 as int64
from numpy import nan as nan
from numpy import newaxis as newaxis
from numpy import pi as pi
from numpy import uint8 as uint8

from tinygrad_ko import autodiff as autodiff
from tinygrad_ko import methods as methods
from tinygrad_ko import ops as ops
from tinygrad_ko import torch_ops as torch_ops
from tinygrad_ko import trees as trees
from tinygrad_ko.autodiff import *
from tinygrad_ko.compiler import *
from tinygrad_ko.control import *
from tinygrad_ko.core.bundle import Bundle as Bundle
from tinygrad_ko.core.modes import enable_grad as enable_grad
from tinygrad_ko.core.modes import is_grad_enabled as is_grad_enabled
from tinygrad_ko.core.modes import is_traced as is_traced
from tinygrad_ko.core.modes import live as live
from tinygrad_ko.core.modes import no_grad as no_grad
from tinygrad_ko.core.modes import observing as observing
from tinygrad_ko.core.observer import Observer as Observer
from tinygrad_ko.core.op import Family as Family
from tinygrad_ko.core.op import Op as Op
from tinygrad_ko.core.origin import call_in_scope as call_in_scope
from tinygrad_ko.core.origin import depend_on as depend_on
from tinygrad_ko.core.origin import register_library as register_library
from tinygrad_ko.core.process import cache_folder as cache_folder
from tinygrad_ko.core.process import keep_freed_memory as _keep_freed_memory
from tinygrad_ko.core.tensor import HookHandle as HookHandle
from tinygrad_ko.core.tensor import Tensor as Tensor
from tinygrad_ko.core.tensor import as_array as as_array
from tinygrad_ko.core.tensor import as_state as as_state
from tinygrad_ko.core.tensor import as_tensor as as_tensor
from tinygrad_ko.core.types import Array as Array
from tinygrad_ko.core.types import ArrayLike as ArrayLike
from tinygrad_ko.core.types import Shape as Shape
from tinygrad_ko.core.types import Value as Value
from tinygrad_ko.core.undo import dry_run as dry_run
from tinygrad_ko.ops import *
from tinygrad_ko.ops.define import composite as composite
from tinygrad_ko.ops.define import in_single_precision as in_single_precision
from tinygrad_ko.ops.inplace import snapshot as snapshot
from tinygrad_ko.ops.spellings import check_device as check_device
from tinygrad_ko.torch_ops import from_dlpack as from_dlpack

register_library(__file__)
_keep_freed_memory()

long, device = int64, str  # as in `torch.long` and `torch.device("cpu")`

_LOADED_ON_USE = {
    "checking": "AnomalyError GradcheckReport check_layer detect_anomaly gradcheck "
    "gradient_descent numerical_gradient",
    "diagrams": "RenderError draw",
}
_PYTORCH_NAMES = {
    "nn": "`import nn`", "optim": "nn.optim", "save": "nn.save", "load": "nn.load",
    "float": "tk.float32", "autograd": "tk.gradients and tk.custom_op", "cuda": "the CPU",
    "allclose": "np.allclose", "norm": "tk.linalg.norm", "compile": "tk.jit",
    "inference_mode": "tk.no_grad",
}  # fmt: skip

if TYPE_CHECKING:
    from tinygrad_ko import onnx as onnx
    from tinygrad_ko import testing as testing
    from tinygrad_ko import torch as torch
    from tinygrad_ko.checking import *
    from tinygrad_ko.diagrams import *

    __version__: str
    bfloat16: type[float32]
else:

    def __getattr__(name):
        if name in ("onnx", "testing", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "bfloat16":
            return importlib.import_module("ml_dtypes").bfloat16
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        for module, names in _LOADED_ON_USE.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        advice = f". Use {_PYTORCH_NAMES[name]}." if name in _PYTORCH_NAMES else ""
        if not advice and not name.startswith("_") and hasattr(torch_ops, name):
            advice = f". `from tinygrad_ko import torch` gives torch.{name}."
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")

    def __dir__():
        return [
            *globals(),
            "bfloat16",
            "onnx",
            "testing",
            "torch",
            *" ".join(_LOADED_ON_USE.values()).split(),
        ]
