"""With only its import lines changed, a model gives PyTorch's losses and samples, in float32."""

from pathlib import Path

import numpy as np
import pytest

import tinygrad_ko as tk
from tests.pytorch import models

torch = pytest.importorskip("torch")

IMPORTS = {
    "import nn\n": "import torch.nn as nn\n",
    "import nn.functional": "import torch.nn.functional",
    "from nn.utils": "from torch.nn.utils",
    "from tinygrad_ko import torch": "import torch",
}


@pytest.fixture(scope="module")
def peer():
    source = Path(models.__file__).read_text()
    for ours, theirs in IMPORTS.items():
        source = source.replace(ours, theirs)
    exec(source, names := {"__name__": "peer"})
    return names


def sentences(rng):
    lengths = rng.integers(1, 6, 4)
    source = rng.integers(1, 11, (4, 5)) * (np.arange(5) < lengths[:, None])
    return source, lengths, rng.integers(1, 11, (4, 4)) * (np.arange(4) <= lengths[:, None])


BATCHES = {
    "GPT": lambda rng: (rng.integers(11, size=(3, 8)), rng.integers(-1, 11, (3, 8))),
    "Diffusion": lambda rng: (
        *rng.normal(size=(2, 3, 1, 6, 6)).astype(np.float32),
        *rng.integers(1, 3, (2, 3)),
    ),
    "Seq2Seq": sentences,
}


@pytest.mark.parametrize(
    "run", [lambda f: f, pytest.param(tk.jit, marks=pytest.mark.slow)], ids=["eager", "jit"]
)
@pytest.mark.parametrize("name", BATCHES)
def test_training_and_sampling(name, run, peer):
    torch.manual_seed(0)
    theirs, ours = peer[name]().to("cpu"), getattr(models, name)().to(models.device)
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    step, their_step = run(models.make_step(ours)), peer["make_step"](theirs)
    generate, rng = run(ours.generate), np.random.default_rng(0)
    for _ in range(6):
        batch = BATCHES[name](rng)
        mine, expected = [tk.torch.tensor(x) for x in batch], [torch.tensor(x) for x in batch]
        results = step(*mine), *generate(*mine)
        for a, b in zip(results, (their_step(*expected), *theirs.generate(*expected)), strict=True):
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-4, strict=True)
