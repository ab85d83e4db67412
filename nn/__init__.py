"""Networks, spelled as in PyTorch, on the tinygrad_ko engine."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from nn import data as data
from nn import functional as functional
from nn import init as init
from nn import optim as optim
from nn import utils as utils
from nn.diagnosis import *
from nn.export import *
from nn.layers import *
from nn.module import *
from nn.torch_names import lend_names as _lend_names
from nn.training import *
from tinygrad_ko import register_library as _register_library

_register_library(__file__)
_lend_names(sys.modules[__name__])

if TYPE_CHECKING:
    from nn import distributions as distributions
    from nn import tables as tables
    from nn.tables import NetClassifier as NetClassifier
    from nn.tables import NetRegressor as NetRegressor
    from nn.tables import TableModel as TableModel
    from nn.tables import TablePreparer as TablePreparer
    from nn.tables import read_table as read_table
else:

    def __getattr__(name: str) -> Any:
        """What few programs need, or what needs pandas, is loaded when first asked for."""
        if name in ("distributions", "tables"):
            return importlib.import_module(f"nn.{name}")
        if name in ("NetClassifier", "NetRegressor", "TableModel", "TablePreparer", "read_table"):
            return getattr(importlib.import_module("nn.tables"), name)
        raise AttributeError(f"module 'nn' has no attribute {name!r}")
