"""Layers and losses as functions of their weights, as in `torch.nn.functional`."""

from nn.functional.activations import *
from nn.functional.attention import *
from nn.functional.bags import *
from nn.functional.channel_norms import *
from nn.functional.classification import *
from nn.functional.convolution import *
from nn.functional.ctc import *
from nn.functional.dense import *
from nn.functional.derived_pooling import *
from nn.functional.likelihoods import *
from nn.functional.losses import *
from nn.functional.margins import *
from nn.functional.noise import *
from nn.functional.normalization import *
from nn.functional.patches import *
from nn.functional.plain_activations import *
from nn.functional.pooling import *
from nn.functional.recurrent import *
from nn.functional.resizing import *
from nn.functional.similarity import *
from nn.functional.warping import *
