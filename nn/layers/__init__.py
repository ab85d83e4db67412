"""Layers and losses, with the names, arguments and weight layouts of `torch.nn`."""

from nn.layers.activations import *
from nn.layers.containers import *
from nn.layers.linear import *
from nn.layers.losses import *
