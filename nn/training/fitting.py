"""`fit`: checks its arguments, fills in the defaults and sets a `Run` going."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import tinygrad_ko as tk
from nn.data.samplers import check_count
from nn.data.seeding import draw_seed
from nn.module import Module
from nn.optim import Adam, Optimizer
from nn.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau
from nn.optim.optimizer import parameters_of
from nn.training.batches import Data, Options, Source, checksum_of_targets, options_for, source_of
from nn.training.budget import Budget, Unlimited
from nn.training.distributed import DistributedOptimizer
from nn.training.evaluation import Evaluator
from nn.training.files import PathLike, remove_partials
from nn.training.forms import Form, form_of
from nn.training.history import History
from nn.training.losses import default_loss, needs_all_rows
from nn.training.measures import Measure, default_metrics
from nn.training.mpi import World, world
from nn.training.objective import Objective, in_mode
from nn.training.progress import reporting
from nn.training.resuming import data_settings, optimizer_settings
from nn.training.run import Run
from nn.training.stepping import Stepper

_NEEDED_METHODS = {"buffers", "children", "load_state_dict", "parameters", "state_dict", "train"}


def fit(
    model: Module,
    data: Data,
    *,
    loss: Measure | None = None,
    target: str | bool = True,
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
    compile: bool | None = None,
    progress: bool = True,
    distributed: bool = True,
) -> History:
    """Train `model` on minibatches, and return the record.

    Args:
        data: Arrays `(x, t)` or `(x1, x2, t)`, which may be memory-mapped; `x` alone; a dict of
            arrays; a Dataset; a DataLoader or other iterable of such batches; or a function that
            gives an iterable for each epoch's number.
        loss: `loss(output, t)`. By default the one that the model returns; else cross-entropy for
            labels and one-hot rows, and MSE for quantities. Without targets, `loss(output)` or
            `loss(output, x)`.
        target: The key of the targets in dict batches, or False if all arrays are inputs.
        optimizer: By default Adam.
        epochs, steps: Whichever comes first ends the run. By default 10 epochs.
        batch_size, shuffle, drop_last: How arrays and Datasets are cut into batches.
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
        compile: Whether steps run through `tk.jit`. By default they do once that has paid off.
        distributed: Whether the ranks of an `mpiexec` job train one model together.

    Raises:
        NonFiniteLoss: With the cause, and with the model back at its last good weights.

    >>> x = np.linspace(-1, 1, 50).reshape(50, 1)
    >>> history = nn.fit(nn.Linear(1, 1), (x, 3 * x), epochs=2, progress=False)
    >>> history["loss"][1] < history["loss"][0]
    True
    """
    for name, count in {
        "epochs": epochs,
        "steps": steps,
        "patience": patience,
        "checkpoint_every": checkpoint_every,
    }.items():
        if count is not None:
            check_count(name, count)
    _check_kinds(loss, optimizer, scheduler)
    ranks = world() if distributed else World()
    options = options_for(model, batch_size, lazy=ranks.size > 1)
    _check_members(model)
    path = _checkpoint_path(checkpoint, checkpoint_every, resume)
    resuming = _is_resuming(path, resume, ranks)
    with _seeded(seed), ExitStack() as sources:
        options = options._replace(seed=ranks.gather(draw_seed())[0])
        cutting = options._replace(shuffle=shuffle, drop_last=drop_last)
        source = source_of(data, lambda item: form_of(item, model, target), cutting)
        sources.callback(source.close)
        held_out = _validation_sets(validation, source.form, options)
        for part in held_out.values():
            sources.callback(part.close)
        if any(part.single_pass for part in held_out.values()) or (
            source.single_pass and (epochs or 1) > 1
        ):
            raise ValueError(
                "A generator lasts one epoch. Pass a list, or a function of the epoch."
            )
        epochs = 1 if source.single_pass else epochs or (None if steps else 10)

        loss = default_loss(model, source) if loss is None else loss
        metrics = default_metrics(loss) if metrics is None else metrics
        if optimizer is None:
            optimizer = (
                _default_optimizer(model, loss) if scheduler is None else scheduler.optimizer
            )
        _check_ownership(model, optimizer, scheduler)
        sharder = None
        if isinstance(optimizer, DistributedOptimizer):
            clip_norm, optimizer = clip_norm or optimizer.clip_norm, optimizer.optimizer
        if ranks.size > 1:
            _check_same_data(source, ranks)
            ranks.broadcast([*model.parameters(), *model.buffers()])
            optimizer = DistributedOptimizer(optimizer, clip_norm=clip_norm, loss=loss)
            sharder = optimizer.sharder
            sharder.joins_outputs = needs_all_rows(loss, model, source)

        stepwise = scheduler if _steps_each_batch(scheduler, schedule_every) else None
        objective = Objective(model, source.form, loss, metrics, sharder)
        watching = patience is not None or isinstance(scheduler, ReduceLROnPlateau)
        monitor = monitor or (f"{list(held_out)[-1]}_loss" if held_out else "loss")
        settings = {}
        if path is not None:
            settings = data_settings(source, held_out, objective)
            settings |= optimizer_settings(optimizer, scheduler)
            settings |= {"shuffle": shuffle, "schedule_every": "step" if stepwise else "epoch"}
            settings |= {} if seed is None else {"seed": ranks.gather(seed)[0]}
            settings |= {"monitor": monitor} if watching else {}
        budget = Unlimited() if compile else Budget(foreseen=source.length or 0)
        compiling = budget if compile or compile is None else None
        run = Run(
            stepper=Stepper(objective, optimizer, stepwise, clip_norm, compiling, ranks),
            source=source,
            validation=held_out,
            evaluator=Evaluator(
                Objective(model, source.form, loss, metrics, sharder), ranks, compiling
            ),
            scheduler=scheduler,
            ranks=ranks,
            epochs=epochs or math.inf,
            steps=steps or math.inf,
            monitor=monitor,
            sign=_monitor_sign(monitor, mode, scheduler, held_out, metrics) if watching else 1,
            patience=patience,
            checkpoint=path,
            checkpoint_every=checkpoint_every,
            on_epoch=on_epoch,
            budget=budget,
            settings=settings,
        )
        if path is not None and resuming:
            run.resume(path)
        total = min(filter(None, [steps, (epochs or 0) * (source.length or 0)]), default=None)
        shown = progress and ranks.rank == 0
        with in_mode(model, training=True), reporting(run.history, total, shown) as report:
            run.train(report)
    return run.history


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """As `tk.manual_seed`, but no other thread draws from the stream until the block ends."""
    if seed is None:
        yield
        return
    with tk.random.fork_rng():
        tk.manual_seed(seed)
        yield
        state = tk.get_rng_state()
    tk.set_rng_state(state)


def _validation_sets(validation: Any, form: Form, options: Options) -> dict[str, Source]:
    """A dict is one set if it has the keys of the training data, and else names several."""
    keys = {path[0] for path in form.paths if path}
    if not isinstance(validation, Mapping) or validation.keys() == keys != set():
        validation = {} if validation is None else {"val": validation}
    return {name: source_of(data, lambda _: form, options) for name, data in validation.items()}


def _check_kinds(loss: object, optimizer: object, scheduler: object) -> None:
    if loss is not None and (isinstance(loss, type) or not callable(loss)):
        raise TypeError(f"loss is called as loss(output, t), like nn.MSELoss(); not {loss!r}.")
    if not isinstance(optimizer, Optimizer | None):
        example = "nn.optim.Adam(model.parameters())"
        raise TypeError(f"optimizer is an object such as {example}; not {optimizer!r}.")
    if not isinstance(scheduler, LRScheduler | None):
        example = "nn.optim.lr_scheduler.StepLR(optimizer, 10)"
        raise TypeError(f"scheduler is an object such as {example}; not {scheduler!r}.")


def _check_members(model: Module) -> None:
    """No attribute may hide a method that is needed, and a plain Tensor would not be trained."""
    for _, module in model.named_modules():
        for name in vars(module).keys() & _NEEDED_METHODS:
            if isinstance(value := getattr(module, name), Module) or not callable(value):
                raise TypeError(
                    f"{type(module).__name__}.{name} hides the method Module.{name}(), which "
                    "training needs. Rename the attribute."
                )
    known = {*model.parameters(), *model.buffers()}
    for _, module in model.named_modules():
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
    if set(parameters_of(optimizer)).isdisjoint(p for p in model.parameters() if p.requires_grad):
        raise ValueError("The optimizer has none of this model's trainable parameters.")
    if scheduler is not None and scheduler.optimizer.param_groups is not optimizer.param_groups:
        raise ValueError("The scheduler belongs to another optimizer.")


def _check_same_data(source: Source, ranks: World) -> None:
    if len(set(ranks.gather((source.summary, source.length, checksum_of_targets(source))))) > 1:
        raise ValueError(
            "The ranks have different data. Give each the whole set, as fit shards the batches, "
            "and seed any random split. For a separate run on each rank, pass distributed=False."
        )


def _steps_each_batch(scheduler: LRScheduler | None, every: str | None) -> bool:
    allowed = ("epoch",) if isinstance(scheduler, ReduceLROnPlateau) else ("epoch", "step")
    if every is not None and every not in allowed:
        raise ValueError(f"schedule_every is {' or '.join(allowed)} here, not {every!r}.")
    return isinstance(scheduler, OneCycleLR) if every is None else every == "step"


def _monitor_sign(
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
