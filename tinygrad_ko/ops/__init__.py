"""Every op, under NumPy's name for it. `np.<name>(tensor)` is routed here."""

import sys
from typing import TYPE_CHECKING

from tinygrad_ko.ops import creation as creation
from tinygrad_ko.ops import fft as fft
from tinygrad_ko.ops import linalg as linalg
from tinygrad_ko.ops import random as random
from tinygrad_ko.ops import special as special
from tinygrad_ko.ops.arranging import *
from tinygrad_ko.ops.attention import *
from tinygrad_ko.ops.calculus import *
from tinygrad_ko.ops.complex_numbers import *
from tinygrad_ko.ops.contraction import *
from tinygrad_ko.ops.creation import *
from tinygrad_ko.ops.elementwise import *
from tinygrad_ko.ops.elementwise import untracked_view as untracked_view
from tinygrad_ko.ops.functions import *
from tinygrad_ko.ops.indexing import *
from tinygrad_ko.ops.lookback import *
from tinygrad_ko.ops.matrices import *
from tinygrad_ko.ops.missing import *
from tinygrad_ko.ops.polynomials import *
from tinygrad_ko.ops.products import *
from tinygrad_ko.ops.random import *
from tinygrad_ko.ops.reductions import *
from tinygrad_ko.ops.selecting import *
from tinygrad_ko.ops.shapes import *
from tinygrad_ko.ops.softmax import *
from tinygrad_ko.ops.spellings import *
from tinygrad_ko.ops.spellings import accepting_device, accepting_dim
from tinygrad_ko.ops.statistics import *
from tinygrad_ko.ops.windows import *
from tinygrad_ko.ops.writing import *

if not TYPE_CHECKING:  # type checkers follow the imports above, but not a computed list
    _families = [module for name, module in sys.modules.items() if name.startswith(f"{__name__}.")]
    _apart = (fft, linalg, special)  # as in `tk.linalg.det`
    _names = [name for m in _families if m not in _apart for name in getattr(m, "__all__", ())]
    __all__ = ["fft", "linalg", "random", "special", *_names]

    globals().update({name: accepting_dim(name, globals()[name]) for name in _names})
    for _module in map(vars, _apart):
        _module.update({name: accepting_dim(name, _module[name]) for name in _module["__all__"]})
    for _name in creation.__all__ + random.__all__:
        globals()[_name] = accepting_device(globals()[_name])
