"""PyTorch's functions with PyTorch's meaning, each composed from ops: none has a gradient rule.

They are the functions of `tinygrad_ko.torch`, and the methods of Tensor that an ndarray lacks.
"""

from tinygrad_ko.torch_ops.creation import *
from tinygrad_ko.torch_ops.indexing import *
from tinygrad_ko.torch_ops.ordering import *
from tinygrad_ko.torch_ops.pointwise import *
from tinygrad_ko.torch_ops.products import *
from tinygrad_ko.torch_ops.random import *
from tinygrad_ko.torch_ops.reductions import *
from tinygrad_ko.torch_ops.shapes import *
