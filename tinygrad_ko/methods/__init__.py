"""Gives Tensor its operators and methods.

They stand on the ops, which stand on Tensor, so they are added here, once the ops exist. Type
checkers see `Operators` as Tensor's base class.
"""

from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.methods.operators import Operators
from tinygrad_ko.methods.table import Methods

for _name, _member in (vars(Methods) | vars(Operators)).items():
    if _name not in vars(Tensor):
        setattr(Tensor, _name, _member)
