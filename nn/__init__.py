"""Networks, spelled as in PyTorch, on the tinygrad_ko engine."""

from nn import data as data
from nn import functional as functional
from nn import init as init
from nn import optim as optim
from nn.diagnosis import *
from nn.layers import *
from nn.module import *
from nn.training import *
