"""Networks, spelled as in PyTorch, on the tinygrad_ko engine."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from nn import functional as functional
from nn import init as init
from nn import optim as optim
from nn import utils as utils
from nn.layers import *
from nn.module import *
from nn.torch_names import lend_names as _lend_names
from tinygrad_ko import register_library as _register_library

_register_library(__file__)
_lend_names(sys.modules[__name__])

_LOADED_ON_USE = {
    "data": "",
    "diagnosis": "Diagnosis Summary diagnose summary",
    "export": "export_onnx",
    "training": "Checkpoint DistributedOptimizer History NonFiniteLoss TwoLayerNet World accuracy "
    "evaluate fit load read_checkpoint save world",
}
#: These are slow to load or need pandas, so `dir` and `from nn import *` leave them out.
_LOADED_BY_NAME = {
    "distributions": "",
    "tables": "NetClassifier NetRegressor TableModel TablePreparer read_table",
}

if TYPE_CHECKING:
    from nn import data as data
    from nn import distributions as distributions
    from nn import tables as tables
    from nn.diagnosis import *
    from nn.export import *
    from nn.tables import NetClassifier as NetClassifier
    from nn.tables import NetRegressor as NetRegressor
    from nn.tables import TableModel as TableModel
    from nn.tables import TablePreparer as TablePreparer
    from nn.tables import read_table as read_table
    from nn.training import *
else:

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            imported = ("importlib", "sys", "TYPE_CHECKING", "Any")
            return [each for each in __dir__() if each[0] != "_" and each not in imported]
        for module, names in (_LOADED_ON_USE | _LOADED_BY_NAME).items():
            if name in (module, *names.split()):
                loaded = importlib.import_module(f"nn.{module}")
                return loaded if name == module else getattr(loaded, name)
        raise AttributeError(f"module 'nn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LOADED_ON_USE, *" ".join(_LOADED_ON_USE.values()).split()})
