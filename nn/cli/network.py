"""The options of `train` that describe the network and its training, for any kind of data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from nn import optim
from nn.module import Module

#: Each optimizer, and a learning rate that suits it.
OPTIMIZERS: dict[str, tuple[type[optim.Optimizer], float]] = {
    "sgd": (optim.SGD, 0.1),
    "adam": (optim.Adam, 0.001),
    "adamw": (optim.AdamW, 0.001),
    "adagrad": (optim.Adagrad, 0.01),
    "rmsprop": (optim.RMSprop, 0.001),
}


@dataclass(frozen=True)
class Settings:
    """None stands for an option that was not given."""

    hidden: tuple[int, ...] | None = None
    activation: str | None = None
    init: str | None = None
    optimizer: str | None = None
    lr: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    steps: int | None = None

    def over(self, defaults: Settings) -> Settings:
        """These settings, with the gaps filled from those `defaults` that still make sense."""
        if self.epochs or self.steps:
            defaults = replace(defaults, epochs=None, steps=None)
        if self.optimizer not in (None, defaults.optimizer):
            defaults = replace(defaults, lr=None, momentum=None)
        return replace(defaults, **self.given())

    def given(self) -> dict[str, Any]:
        """The settings that have a value."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def layout(self, inputs: int, outputs: int) -> dict[str, Any]:
        """What `build_model` takes."""
        return {
            "sizes": [int(inputs), *(self.hidden or ()), int(outputs)],
            "activation": self.activation,
            "init": self.init,
            "dropout": self.dropout or 0.0,
        }


def parse_sizes(text: str) -> tuple[int, ...]:
    """Layer sizes such as "100,50"; "0" for none."""
    parts = [] if text.strip() == "0" else text.replace(",", " ").split()
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"--hidden takes sizes such as 100,50, or 0 for none; not {text!r}.")
    return tuple(map(int, parts))


def build_optimizer(model: Module, settings: Settings) -> optim.Optimizer:
    """The optimizer that `settings` name, over the parameters of `model`."""
    if settings.optimizer not in OPTIMIZERS:
        raise ValueError(
            f"--optimizer is one of {', '.join(OPTIMIZERS)}; not {settings.optimizer!r}."
        )
    if settings.momentum and settings.optimizer not in ("sgd", "rmsprop"):
        raise ValueError(f"--momentum is for sgd and rmsprop, not for {settings.optimizer}.")
    kind, lr = OPTIMIZERS[settings.optimizer]
    given = replace(settings, momentum=settings.momentum or None).given()
    chosen = {name: given[name] for name in ("lr", "momentum", "weight_decay") if name in given}
    return kind(model.parameters(), **{"lr": lr, **chosen})
