"""MNIST and its kin: IDX files, verified downloads and a bundled sample."""

from nn.data.idx import read_idx, read_idx_folder
from nn.data.mnist import load_fashion_mnist, load_mnist, load_mnist_sample

__all__ = ["load_fashion_mnist", "load_mnist", "load_mnist_sample", "read_idx", "read_idx_folder"]
