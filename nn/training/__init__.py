"""The training loop and what surrounds it: histories, checkpoints, and several machines."""

from nn.training.checkpoints import Checkpoint, load, read_checkpoint, save
from nn.training.distributed import DistributedOptimizer
from nn.training.evaluation import evaluate
from nn.training.fitting import fit
from nn.training.history import History
from nn.training.measures import accuracy
from nn.training.mpi import World, world
from nn.training.recovery import NonFiniteLoss
from nn.training.two_layer_net import TwoLayerNet

__all__ = [
    "Checkpoint", "DistributedOptimizer", "History", "NonFiniteLoss", "TwoLayerNet", "World",
    "accuracy", "evaluate", "fit", "load", "read_checkpoint", "save", "world",
]  # fmt: skip
