"""Digits and garments, loaded as *Deep Learning from Scratch* loads them."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from nn.data.idx import Examples, read_idx_folder
from tinygrad_ko import Array

SAMPLE_FOLDER = Path(__file__).with_name("sample")


def _fetched(name: str) -> Path:
    """The cache folder of "mnist" or "fashion-mnist", downloaded if need be."""
    from nn.data.download import fetch

    return fetch(name)


def load_mnist(
    normalize: bool = True,
    flatten: bool = True,
    one_hot_label: bool = False,
    root: str | os.PathLike[str] | None = None,
) -> tuple[Examples, Examples]:
    """`(x_train, t_train), (x_test, t_test)`: 60,000 and 10,000 handwritten digits.

    Images are (N, 784), or (N, 1, 28, 28) without `flatten`; float32 from 0 to 1, or the stored
    bytes without `normalize`. Labels are int64 (N,), or float32 (N, 10) with `one_hot_label`.
    The files come from the folder `root`, or else are downloaded once and cached.
    """
    splits = read_idx_folder(_fetched("mnist") if root is None else root)
    classes = np.arange(max(labels.max() for _, labels in splits) + 1) if one_hot_label else None

    def arranged(images: Array, labels: Array) -> Examples:
        if flatten:
            images = images.reshape(len(images), -1)
        elif images.ndim == 3:
            images = images[:, None]
        if classes is not None:
            labels = (labels[:, None] == classes).astype(np.float32)
        if normalize:  # only bytes have a known range
            images = np.divide(images, 255 if images.dtype == np.uint8 else 1, dtype=np.float32)
        return images, labels

    return arranged(*splits[0]), arranged(*splits[1])


def load_fashion_mnist(
    normalize: bool = True,
    flatten: bool = True,
    one_hot_label: bool = False,
    root: str | os.PathLike[str] | None = None,
) -> tuple[Examples, Examples]:
    """Like `load_mnist`, for Zalando Research's pictures of ten kinds of garment."""
    folder = _fetched("fashion-mnist") if root is None else root
    return load_mnist(normalize, flatten, one_hot_label, folder)


def load_mnist_sample(
    normalize: bool = True, flatten: bool = True, one_hot_label: bool = False
) -> tuple[Examples, Examples]:
    """Like `load_mnist`, for the 5,000 and 1,000 digits that come with the package.

    >>> (x_train, t_train), (x_test, t_test) = nn.data.load_mnist_sample()
    >>> x_train.shape, t_test.shape
    ((5000, 784), (1000,))
    """
    return load_mnist(normalize, flatten, one_hot_label, SAMPLE_FOLDER)
