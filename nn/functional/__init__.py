"""Layers and losses as functions of their weights, as in `torch.nn.functional`."""

from nn.functional.activations import *
from nn.functional.classification import *
from nn.functional.dense import *
from nn.functional.losses import *
