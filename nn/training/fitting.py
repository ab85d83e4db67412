"""`fit`: checks its arguments, fills in the defaults and sets a `Run` going."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

import numpy as np

import tinygrad_ko as tk
from nn.module import Module
from nn.optim import Adam, Optimizer
from nn.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from nn.training.batches import Arrays, Data, Source, checksum, source_of
from nn.training.distributed import DistributedOptimizer
from nn.training.evaluation import Evaluator
from nn.training.files import PathLike, remove_partials
from nn.training.history import History
from nn.training.measures import Measure, default_metrics
from nn.training.mpi import World, world
from nn.training.objective import Objective, default_loss, in_mode
from nn.training.progress import reporting
from nn.training.run import Run
from nn.training.stepping import Stepper


def fit(
    model: Module,
    data: Data,
    *,
    loss: Measure | None = None,
    optimizer: Optimizer | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 100,
    shuffle: bool = True,
    drop_last: bool = False,
    validation: Data | Mapping[str, Data] | None = None,
    metrics: Mapping[str, Measure] | None = None,
    scheduler: LRScheduler | None = None,
    schedule_every: Literal["epoch", "step"] | None = None,
    clip_norm: float | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    mode: Literal["min", "max"] | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool | None = None,
    on_epoch: Callable[[History], object] | None = None,
    seed: int | None = None,
    compile: bool = True,
    progress: bool = True,
    distributed: bool = True,
) -> History:
    """Train `model` on minibatches, and return the record.

    Args:
        data: Arrays `(x, t)` or `(x1, x2, t)`, which may be memory-mapped; an iterable of such
            batches; or a function that gives an iterable for each epoch's number.
        loss: `loss(output, t)`. By default cross-entropy for labels and one-hot rows, else MSE.
        optimizer: By default Adam.
        epochs, steps: Whichever comes first ends the run. By default 10 epochs.
        batch_size, shuffle, drop_last: How arrays are cut into batches.
        validation: Data to measure after each epoch, as "val", or several sets by name.
        metrics: Functions like `loss`, by name. By default accuracy, when classifying.
        scheduler, schedule_every: By default stepped each epoch, and `OneCycleLR` each step.
        clip_norm: A limit on the joint norm of the gradients.
        patience: Stop after this many epochs without a better `monitor`; keep the best weights.
        monitor, mode: What `patience` and a plateau schedule watch; by default the validation loss.
        checkpoint: Written after each epoch, each `checkpoint_every` steps, and on Ctrl-C.
        resume: If `checkpoint` exists, True goes on from it and False replaces it.
        on_epoch: Called with the history after each epoch.
        seed: Passed to `tk.manual_seed`, which decides shuffling and dropout.
        compile: Whether steps run through `tk.jit`.
        distributed: Whether the ranks of an `mpiexec` job train one model together.

    Raises:
        NonFiniteLoss: With the cause, and with the model back at its last good weights.
    """
    _check_counts(epochs=epochs, steps=steps, patience=patience, checkpoint_every=checkpoint_every)
    _check_kinds(loss, optimizer, scheduler)
    ranks = world() if distributed else World()
    source = source_of(data, model, batch_size, ranks.size > 1, drop_last)
    if not isinstance(validation, Mapping):
        validation = {} if validation is None else {"val": validation}
    held_out = {n: source_of(d, model, batch_size, ranks.size > 1) for n, d in validation.items()}
    if any(part.single_pass for part in held_out.values()) or (
        source.single_pass and (epochs or 1) > 1
    ):
        raise ValueError("A generator lasts one epoch. Pass a list, or a function of the epoch.")
    epochs = 1 if source.single_pass else epochs or (None if steps else 10)
    path = _checkpoint_path(checkpoint, checkpoint_every, resume)
    resuming = _is_resuming(path, resume, ranks)

    _check_nothing_is_left_out(model)
    loss = default_loss(model, source) if loss is None else loss
    metrics = default_metrics(loss) if metrics is None else metrics
    if optimizer is None:
        optimizer = _default_optimizer(model, loss) if scheduler is None else scheduler.optimizer
    _check_ownership(model, optimizer, scheduler)
    if seed is not None:
        tk.manual_seed(seed)
    shuffle_seed = ranks.gather(int(tk.random.generator().integers(2**63)))[0]
    if isinstance(source, Arrays) and shuffle:
        source.seed = shuffle_seed
    sharder = None
    if isinstance(optimizer, DistributedOptimizer):
        clip_norm, optimizer = clip_norm or optimizer.clip_norm, optimizer.optimizer
    if ranks.size > 1:
        _check_same_data(source, ranks)
        ranks.broadcast([*model.parameters(), *model.buffers()])
        optimizer = DistributedOptimizer(optimizer, clip_norm=clip_norm, loss=loss)
        sharder = optimizer.sharder

    stepwise = scheduler if _steps_each_batch(scheduler, schedule_every) else None
    objective = Objective(model, loss, metrics, sharder)
    watching = patience is not None or isinstance(scheduler, ReduceLROnPlateau)
    monitor = monitor or (f"{list(held_out)[-1]}_loss" if held_out else "loss")
    run = Run(
        stepper=Stepper(objective, optimizer, stepwise, clip_norm, compile),
        source=source,
        validation=held_out,
        evaluator=Evaluator(Objective(model, loss, metrics, sharder), ranks, compile),
        scheduler=scheduler,
        ranks=ranks,
        epochs=epochs or math.inf,
        steps=steps or math.inf,
        monitor=monitor,
        sign=_sign(monitor, mode, scheduler, held_out, metrics) if watching else 1,
        patience=patience,
        checkpoint=path,
        checkpoint_every=checkpoint_every,
        on_epoch=on_epoch,
    )
    if path is not None and resuming:
        run.resume(path)
    total = min(filter(None, [steps, (epochs or 0) * (source.length or 0)]), default=None)
    shown = progress and ranks.rank == 0
    with in_mode(model, training=True), reporting(run.history, total, shown) as report:
        run.train(report)
    return run.history


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
            raise ValueError(f"{name} must be a whole number from 1 up, but is {count!r}.")


def _check_kinds(loss: object, optimizer: object, scheduler: object) -> None:
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise TypeError(f"loss is called as loss(output, t), like nn.MSELoss(); not {loss!r}.")
    if not isinstance(optimizer, Optimizer | None):
        example = "nn.optim.Adam(model.parameters())"
        raise TypeError(f"optimizer is an object such as {example}; not {optimizer!r}.")
    if not isinstance(scheduler, LRScheduler | None):
        example = "nn.optim.lr_scheduler.StepLR(optimizer, 10)"
        raise TypeError(f"scheduler is an object such as {example}; not {scheduler!r}.")


def _check_nothing_is_left_out(model: Module) -> None:
    """A plain Tensor would be neither trained nor saved."""
    known = {*model.parameters(), *model.buffers()}
    for module in model.modules():
        for name, tensor in module._own(tk.Tensor):
            if tensor.requires_grad and tensor.is_leaf and tensor not in known:
                raise TypeError(
                    f"{type(module).__name__}.{name} requires a gradient but is a plain Tensor. "
                    "Wrap it in nn.Parameter to train it, or else use register_buffer."
                )


def _default_optimizer(model: Module, loss: Measure) -> Optimizer:
    others = set(loss.parameters() if isinstance(loss, Module) else ()) - set(model.parameters())
    if any(param.requires_grad for param in others):
        raise ValueError(
            "The loss has parameters of its own, which would be neither trained nor saved. Make "
            "the loss an attribute of the model too, or freeze it with requires_grad_(False)."
        )
    return Adam(model.parameters())


def _checkpoint_path(given: PathLike | None, every: int | None, resume: bool | None) -> Path | None:
    if given is None and (every or resume):
        raise ValueError("checkpoint_every and resume need a file: pass checkpoint=.")
    if given is not None and Path(given).is_dir():
        raise IsADirectoryError(f"checkpoint= names a file, but {given} is a folder.")
    return None if given is None else Path(given)


def _is_resuming(path: Path | None, resume: bool | None, ranks: World) -> bool:
    if path is None:
        return False
    exists = ranks.gather(path.exists())[0]
    if exists and resume is None:
        raise FileExistsError(
            f"{path} exists. Pass resume=True to go on from it, or resume=False to replace it."
        )
    if ranks.rank == 0:
        remove_partials(path)
    return exists and bool(resume)


def _check_ownership(model: Module, optimizer: Optimizer, scheduler: LRScheduler | None) -> None:
    if not any(param.requires_grad and param in optimizer.state for param in model.parameters()):
        raise ValueError("The optimizer has none of this model's trainable parameters.")
    if scheduler is not None and scheduler.optimizer.param_groups is not optimizer.param_groups:
        raise ValueError("The scheduler belongs to another optimizer.")


def _check_same_data(source: Source, ranks: World) -> None:
    if len(set(ranks.gather((source.summary, source.length, checksum(source))))) > 1:
        raise ValueError(
            "The ranks have different data. Give each the whole set, as fit shards the batches, "
            "and seed any random split. For a separate run on each rank, pass distributed=False."
        )


def _steps_each_batch(scheduler: LRScheduler | None, every: str | None) -> bool:
    allowed = ("epoch",) if isinstance(scheduler, ReduceLROnPlateau) else ("epoch", "step")
    if every is not None and every not in allowed:
        raise ValueError(f"schedule_every is {' or '.join(allowed)} here, not {every!r}.")
    return isinstance(scheduler, OneCycleLR) if every is None else every == "step"


def _sign(
    monitor: str,
    mode: str | None,
    scheduler: LRScheduler | None,
    validation: Mapping[str, Source],
    metrics: Mapping[str, Measure],
) -> int:
    """1 if smaller values of `monitor` are better, else -1."""
    prefixes = ["", *(f"{name}_" for name in validation)]
    measures = {prefix + name: name for prefix in prefixes for name in ("loss", *metrics)}
    if monitor not in measures:
        raise ValueError(f"monitor is one of {', '.join(measures)}, not {monitor!r}.")
    planned = scheduler.mode if isinstance(scheduler, ReduceLROnPlateau) else None
    mode = mode or {"loss": "min", "accuracy": "max"}.get(measures[monitor], planned)
    if mode not in ("min", "max"):
        raise ValueError(f'Pass mode="min" or mode="max" to say which {monitor} is the better.')
    if planned not in (None, mode):
        raise ValueError(f'To watch {monitor}, ReduceLROnPlateau needs mode="{mode}".')
    return 1 if mode == "min" else -1
