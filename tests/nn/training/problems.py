"""A small problem to train on, also for the scripts that tests run in other processes."""

import numpy as np

import nn
import tinygrad_ko as tk


def blobs(rows=50, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4))
    return x, x[:, :3].argmax(1)


def network(*middle, seed=0, outputs=3):
    tk.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def weights(model):
    return np.concatenate([value.numpy().ravel() for value in model.state_dict().values()])


def stateful_run(seed=0, **options):
    """Shuffling, dropout, running statistics, moments and a schedule: all that must be restored."""
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.2), seed=seed)
    optimizer = nn.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = nn.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 7)
    settings = {"batch_size": 10, "schedule_every": "step", "progress": False, **options}
    history = nn.fit(model, blobs(), optimizer=optimizer, scheduler=scheduler, **settings)
    return model, history
