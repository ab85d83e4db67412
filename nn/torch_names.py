"""Lets `torch.nn`, `torch.optim` and their kin stand for this package in `tinygrad_ko.torch`."""

from __future__ import annotations

from types import ModuleType, SimpleNamespace
from typing import Any

import tinygrad_ko as tk


def lend_names(nn: ModuleType) -> None:
    """Tell the engine, which never imports `nn`, where to find these names."""

    def load(f: Any, map_location: object = None, *, weights_only: bool | None = None) -> Any:
        """`nn.load(f)`. Nothing is ever unpickled, and everything is loaded to the CPU."""
        return nn.load(f)

    def checkpoint(function: Any, *args: Any, use_reentrant: bool = False, **kwargs: Any) -> Any:
        """`tk.checkpoint`."""
        return tk.checkpoint(function, *args, **kwargs)

    tk.torch.borrowed.update(
        nn=lambda: nn,
        optim=lambda: nn.optim,
        distributions=lambda: nn.distributions,
        utils=lambda: SimpleNamespace(
            data=nn.data, checkpoint=SimpleNamespace(checkpoint=checkpoint)
        ),
        cosine_similarity=lambda: nn.functional.cosine_similarity,
        save=lambda: nn.save,
        load=lambda: load,
    )
