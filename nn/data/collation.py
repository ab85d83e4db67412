"""From examples to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tinygrad_ko as tk
from tinygrad_ko import Tensor

_ADVICE = "Make them alike, or pass a collate_fn that does, as by padding."


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack numbers and arrays into Tensors, inside the dicts, tuples and lists that hold them.

    Text stays a list of strings.
    """
    return _collate(batch, "")


def _collate(examples: Sequence[Any], place: str) -> Any:
    first, at = examples[0], place and f" at {place}"
    if isinstance(first, str | bytes):
        return list(examples)
    if isinstance(first, Mapping | tuple | list):
        keys = _keys(first)
        for example in examples:
            if _keys(example) != keys:
                raise ValueError(f"The examples of a batch hold different items{at}. {_ADVICE}")
        parts = {k: _collate([example[k] for example in examples], f"{place}[{k!r}]") for k in keys}
        if isinstance(first, Mapping):
            return parts
        return getattr(first, "_make", list)(parts.values())
    if not isinstance(first, Tensor) and np.asarray(first).dtype.kind in "OSUMm":
        kind = getattr(first, "dtype", type(first).__name__)
        raise TypeError(
            f"The examples hold {kind}{at}, which cannot be stacked. Pass a collate_fn."
        )
    if len(shapes := {getattr(example, "shape", ()) for example in examples}) > 1:
        a, b, *_ = sorted(shapes)
        raise ValueError(f"The examples of a batch have the shapes {a} and {b}{at}. {_ADVICE}")
    return as_batch(examples)


def as_batch(values: Any) -> Tensor:
    """Integers promote as PyTorch's do, so that `sums / lengths` stays float32."""
    tensor = tk.as_tensor(values)
    return tk.torch.from_numpy(tensor) if tensor.dtype.kind in "biu" else tensor


def _keys(example: Any) -> Any:
    if isinstance(example, Mapping):
        return example.keys()
    return range(len(example)) if isinstance(example, tuple | list) else None


def default_convert(example: Any) -> Any:
    """`example` with its arrays of numbers as Tensors."""

    def convert(x: Any) -> Any:
        is_array = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"
        return as_batch(x) if is_array else x

    return tk.trees.map_leaves(convert, example)
