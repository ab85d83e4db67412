"""Gives Tensor its operators and methods.

They stand on the ops, which stand on Tensor, so they are added here, once the ops exist. Type
checkers see `Operators` as Tensor's base class.
"""

from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.methods import integers
from tinygrad_ko.methods.operators import Operators
from tinygrad_ko.methods.table import Methods
from tinygrad_ko.torch_ops.integers import TorchIntegers

_members = vars(Methods) | vars(Operators)
for _name, _member in _members.items():
    if _name not in vars(Tensor):
        setattr(Tensor, _name, _member)
for _name, _member in integers.members(_members):
    setattr(TorchIntegers, _name, _member)
