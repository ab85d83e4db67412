"""Layers and losses, with the names, arguments and weight layouts of `torch.nn`."""

from nn.layers.activations import *
from nn.layers.attention import *
from nn.layers.containers import *
from nn.layers.convolution import *
from nn.layers.linear import *
from nn.layers.losses import *
from nn.layers.margins import *
from nn.layers.noise import *
from nn.layers.normalization import *
from nn.layers.padding import *
from nn.layers.pooling import *
from nn.layers.recurrent import *
from nn.layers.resizing import *
from nn.layers.similarity import *
