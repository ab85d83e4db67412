"""Every op, under NumPy's name for it. `np.<name>(tensor)` is routed here."""

import sys
from typing import TYPE_CHECKING

from tinygrad_ko.ops import dispatch as dispatch
from tinygrad_ko.ops import random as random
from tinygrad_ko.ops.arranging import *
from tinygrad_ko.ops.contraction import *
from tinygrad_ko.ops.creation import *
from tinygrad_ko.ops.elementwise import *
from tinygrad_ko.ops.elementwise import untracked_view as untracked_view
from tinygrad_ko.ops.functions import *
from tinygrad_ko.ops.indexing import *
from tinygrad_ko.ops.random import *
from tinygrad_ko.ops.reductions import *
from tinygrad_ko.ops.shapes import *
from tinygrad_ko.ops.softmax import *
from tinygrad_ko.ops.statistics import *
from tinygrad_ko.ops.windows import *

if not TYPE_CHECKING:  # type checkers follow the imports above, but not a computed list
    _families = [module for name, module in sys.modules.items() if name.startswith(f"{__name__}.")]
    __all__ = ["random", *(name for family in _families for name in getattr(family, "__all__", ()))]
