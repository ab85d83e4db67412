"""Datasets and loaders, as in `torch.utils.data`; and MNIST and its kin."""

from nn.data.collation import default_collate
from nn.data.datasets import (
    ChainDataset,
    ConcatDataset,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    random_split,
)
from nn.data.idx import read_idx, read_idx_folder
from nn.data.loader import DataLoader
from nn.data.mnist import load_fashion_mnist, load_mnist, load_mnist_sample
from nn.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from nn.data.workers import get_worker_info

__all__ = [
    "BatchSampler", "ChainDataset", "ConcatDataset", "DataLoader", "Dataset", "IterableDataset",
    "RandomSampler", "Sampler", "SequentialSampler", "Subset", "SubsetRandomSampler",
    "TensorDataset", "WeightedRandomSampler", "default_collate", "get_worker_info",
    "load_fashion_mnist", "load_mnist", "load_mnist_sample", "random_split", "read_idx",
    "read_idx_folder",
]  # fmt: skip
