"""An autograd engine: NumPy's arrays, differentiated, checked, drawn and compiled."""

from tinygrad_ko.tensor import HookHandle as HookHandle  # isort: skip  (loads the ops first)

from tinygrad_ko import ops as ops
from tinygrad_ko import trees as trees
from tinygrad_ko.checking import *
from tinygrad_ko.compiler import *
from tinygrad_ko.diagrams import *
from tinygrad_ko.graph import Array as Array
from tinygrad_ko.graph import Family as Family
from tinygrad_ko.graph import Op as Op
from tinygrad_ko.graph import Shape as Shape
from tinygrad_ko.graph import Value as Value
from tinygrad_ko.autodiff.reverse import gradients as gradients
from tinygrad_ko.modes import enable_grad as enable_grad
from tinygrad_ko.modes import is_grad_enabled as is_grad_enabled
from tinygrad_ko.modes import live as live
from tinygrad_ko.modes import no_grad as no_grad
from tinygrad_ko.ops import *
from tinygrad_ko.ops.define import composite as composite
from tinygrad_ko.origin import call_in_scope as call_in_scope
from tinygrad_ko.recording import as_array as as_array
from tinygrad_ko.tensor import Tensor as Tensor
from tinygrad_ko.tensor import as_tensor as as_tensor
