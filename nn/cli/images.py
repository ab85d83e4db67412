"""`train` and `predict` for images in IDX files."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from nn.cli.network import Settings, build_optimizer
from nn.cli.outputs import say, write_run
from nn.data.idx import read_images
from nn.training.layout import build_model
from tinygrad_ko import Array

#: The run of chapter 4 of *Deep Learning from Scratch*.
DEFAULTS = Settings(
    hidden=(50,),
    activation="sigmoid",
    init="0.01",
    optimizer="sgd",
    lr=0.1,
    batch_size=100,
    steps=10_000,
)
_PREDICTED_AT_ONCE = 4096
_COMPILED_STEPS = 1000  # so long a run gains by compiling from its first step


def _rows(images: Array, scale: float) -> Array:
    return np.divide(images.reshape(len(images), -1), scale, dtype=np.float32)


def train(folder: Path, out: Path, seed: int, given: Settings) -> None:
    """Train a classifier on the IDX files in `folder`."""
    settings = given.over(DEFAULTS)
    if given.init is None and len(settings.hidden or ()) > 1:  # 0.01 vanishes within two layers
        settings = replace(settings, init="lecun" if settings.activation == "tanh" else "he")
    splits = nn.data.read_idx_folder(folder)
    images = splits[0][0]
    classes = np.unique(np.concatenate([labels for _, labels in splits]))
    if len(classes) < 2:
        raise ValueError(f"All the labels in {folder} are {classes[0]}: there is nothing to learn.")
    if unlearnt := np.setdiff1d(classes, splits[0][1]).tolist():
        say(f"Only test images have the label {unlearnt[0]}. Are the files of one data set?")
    scale = 255.0 if images.dtype == np.uint8 else max(float(images.max()), -float(images.min()))
    scale = scale or 1.0
    training, test = ((_rows(x, scale), classes.searchsorted(t)) for x, t in splits)
    layout = settings.layout(images[0].size, len(classes))
    model = build_model(layout)
    optimizer = build_optimizer(model, settings)
    say(
        f"Training {'-'.join(map(str, layout['sizes']))} ({settings.activation}, "
        f"{settings.optimizer}) on {len(images):,} images; testing on {len(test[0]):,}"
    )
    steps = settings.steps or (settings.epochs or 1) * len(images) // (settings.batch_size or 1)
    history = nn.fit(
        model,
        training,
        loss=nn.functional.cross_entropy,
        optimizer=optimizer,
        epochs=settings.epochs,
        steps=settings.steps,
        batch_size=settings.batch_size or 1,
        validation={"train": training, "test": test},
        compile=True if steps >= _COMPILED_STEPS else None,
    )
    final = {name: value for name, value in history.last.items() if "_" in name}
    say(f"Test accuracy {final['test_accuracy']:.4f}; training {final['train_accuracy']:.4f}")
    used = {**settings.given(), "lr": optimizer.defaults["lr"], "seed": seed}
    metrics = {**final, "steps": len(history.losses), "settings": used, "by_epoch": dict(history)}
    pictures = {
        "shape": images.shape[1:],
        "dtype": images.dtype.name,
        "scale": scale,
        "classes": classes,
    }
    example = training[0][: settings.batch_size]
    write_run(out, model, example, history, metrics, {"network": layout, "images": pictures})


def predict(checkpoint: nn.Checkpoint, file: Path, probabilities: bool) -> None:
    """Print a label for each image in `file`, and on request each class's probability."""
    trained_on, images = checkpoint.metadata["images"], read_images(file)
    shape, classes = tuple(trained_on["shape"]), np.array(trained_on["classes"])
    if images.shape == shape:
        images = images[None]
    fits = images.shape[1:] in (shape, (np.prod(shape),), (1, *shape), (*shape, 1))
    if not fits or images.dtype.name != trained_on["dtype"]:
        raise ValueError(
            f"{file} has {images.dtype} images of {images.shape[1:]}, "
            f"but the model was trained on {trained_on['dtype']} images of {shape}."
        )
    model = build_model(checkpoint.metadata["network"]).eval()
    model.load_state_dict(checkpoint.weights)
    extra = [f"probability_{label}" for label in classes] if probabilities else []
    print(",".join(["label", *extra]))
    for start in range(0, len(images), _PREDICTED_AT_ONCE):
        with tk.no_grad():
            scores = model(_rows(images[start : start + _PREDICTED_AT_ONCE], trained_on["scale"]))
        columns = [classes[scores.numpy().argmax(1)]]
        columns += [tk.softmax(scores.numpy(), axis=1)] if probabilities else []
        np.savetxt(sys.stdout, np.column_stack(columns), ["%d"] + ["%.6g"] * len(extra), ",")
