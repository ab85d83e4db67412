"""An autograd engine: NumPy's arrays, differentiated, checked, drawn and compiled."""

# Each module imports what it stands on, so any order works here. Tensor's methods stand on the
# layers above them, and reach those through this package when they are called.
import importlib
from typing import TYPE_CHECKING

from tinygrad_ko import autodiff as autodiff
from tinygrad_ko import ops as ops
from tinygrad_ko import recording as recording
from tinygrad_ko import shortcuts as _shortcuts
from tinygrad_ko import trees as trees
from tinygrad_ko.autodiff import *
from tinygrad_ko.checking import *
from tinygrad_ko.compiler import *
from tinygrad_ko.diagrams import *
from tinygrad_ko.graph import Array as Array
from tinygrad_ko.graph import Family as Family
from tinygrad_ko.graph import Op as Op
from tinygrad_ko.graph import Shape as Shape
from tinygrad_ko.graph import Value as Value
from tinygrad_ko.modes import Observer as Observer
from tinygrad_ko.modes import enable_grad as enable_grad
from tinygrad_ko.modes import is_grad_enabled as is_grad_enabled
from tinygrad_ko.modes import live as live
from tinygrad_ko.modes import no_grad as no_grad
from tinygrad_ko.modes import observing as observing
from tinygrad_ko.ops import *
from tinygrad_ko.ops.define import composite as composite
from tinygrad_ko.origin import call_in_scope as call_in_scope
from tinygrad_ko.recording import as_array as as_array
from tinygrad_ko.tensor import HookHandle as HookHandle
from tinygrad_ko.tensor import Tensor as Tensor
from tinygrad_ko.tensor import as_tensor as as_tensor

_shortcuts.install()

if TYPE_CHECKING:
    from tinygrad_ko import testing as testing
else:

    def __getattr__(name):
        if name == "testing":  # only test suites need it
            return importlib.import_module(f"{__name__}.testing")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
