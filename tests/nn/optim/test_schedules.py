import functools
import json

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn.optim import lr_scheduler

SCHEDULES = {
    "step": lambda s, o: [s.StepLR(o, 3, 0.5)],
    "multistep": lambda s, o: [s.MultiStepLR(o, [2, 7, 7], 0.3)],
    "exponential": lambda s, o: [s.ExponentialLR(o, 0.9)],
    "linear": lambda s, o: [s.LinearLR(o, 0.1, 0.8, 6)],
    "constant": lambda s, o: [s.ConstantLR(o, 0.25, 4)],
    "lambda": lambda s, o: [s.LambdaLR(o, [lambda e: 1 / (e + 1), lambda e: 0.9**e])],
    "cosine past its end": lambda s, o: [s.CosineAnnealingLR(o, 6, 0.001)],
    "restarts": lambda s, o: [s.CosineAnnealingWarmRestarts(o, 4)],
    "growing restarts": lambda s, o: [s.CosineAnnealingWarmRestarts(o, 2, 2, 0.001)],
    "one cycle": lambda s, o: [s.OneCycleLR(o, [0.5, 0.2], 20)],
    "linear cycle": lambda s, o: [
        s.OneCycleLR(o, 0.5, epochs=3, steps_per_epoch=7, anneal_strategy="linear")
    ],
    "three phases": lambda s, o: [s.OneCycleLR(o, 0.5, 20, three_phase=True)],
    "warm-up then cosine": lambda s, o: [
        s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=5), s.CosineAnnealingLR(o, 15)], [5])
    ],
    "chained": lambda s, o: [s.LinearLR(o), s.CosineAnnealingLR(o, 25), s.StepLR(o, 4)],
    "plateau": lambda s, o: [s.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[1e-3, 0])],
    "rising plateau": lambda s, o: [s.ReduceLROnPlateau(o, "max", 0.5, 2, 0.1, "abs")],
}
METRIC = [5, 4, 4, 4, 3.9999, 3, 3, 3, 3.5, 6, 6.05, 3, 3, 2, 2, 2, 2, 2, 2, 2]


def adam(optim, leaf):
    return optim.Adam([{"params": [leaf()], "lr": 0.1}, {"params": [leaf()], "lr": 0.02}])


def our_adam():
    return adam(nn.optim, lambda: tk.Tensor(1.0, requires_grad=True))


def run(optimizer, schedules, metric):
    seen = []
    for value in metric:
        seen.append([(group["lr"], *group["betas"]) for group in optimizer.param_groups])
        optimizer.step()
        for schedule in schedules:
            schedule.step(*[value] * ("Plateau" in type(schedule).__name__))
    return seen


@pytest.mark.parametrize("name", SCHEDULES)
def test_twenty_steps_match_pytorch(name):
    torch = pytest.importorskip("torch")
    ours, theirs = our_adam(), adam(torch.optim, lambda: torch.ones(1, requires_grad=True))
    np.testing.assert_allclose(
        run(ours, SCHEDULES[name](lr_scheduler, ours), METRIC),
        run(theirs, SCHEDULES[name](torch.optim.lr_scheduler, theirs), METRIC),
        rtol=1e-12,
        atol=1e-17,
    )


@pytest.mark.parametrize(
    "order",
    [
        "make optimizer schedule",
        "make schedule optimizer",
        "optimizer make schedule",
        "make schedule",
    ],
)
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_continues_from_its_state_as_json(name, order):
    first, second = our_adam(), our_adam()
    schedules = SCHEDULES[name](lr_scheduler, first)
    run(first, schedules, METRIC[:7])
    for action in order.split():
        if action == "make":
            twins = SCHEDULES[name](lr_scheduler, second)
        elif action == "optimizer":
            second.load_state_dict(first.state_dict())
        else:
            for schedule, twin in zip(schedules, twins, strict=True):
                twin.load_state_dict(json.loads(json.dumps(schedule.state_dict())))
    assert run(second, twins, METRIC[7:]) == run(first, schedules, METRIC[7:])


class MadeAt:
    """The schedules, each with a `last_epoch`."""

    def __init__(self, last_epoch):
        self.last_epoch = last_epoch

    def __getattr__(self, name):
        return functools.partial(getattr(lr_scheduler, name), last_epoch=self.last_epoch)


@pytest.mark.parametrize("saved_after", [None, 3, 4, 9])
@pytest.mark.parametrize("name", [name for name in SCHEDULES if "plateau" not in name])
def test_a_schedule_made_with_last_epoch_goes_on_at_the_right_rate(name, saved_after):
    whole, saved, resumed = our_adam(), our_adam(), our_adam()
    expected = run(whole, SCHEDULES[name](lr_scheduler, whole), METRIC)[4:]
    if saved_after:
        run(saved, SCHEDULES[name](lr_scheduler, saved), METRIC[:saved_after])
        resumed.load_state_dict(saved.state_dict())
    for _ in range(2):  # as when a notebook's cell is run again
        schedules = SCHEDULES[name](MadeAt(3), resumed)
    assert run(resumed, schedules, METRIC[4:]) == expected


def test_a_group_added_later_joins_the_schedule():
    optimizer = our_adam()
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.add_param_group({"params": tk.Tensor(1.0, requires_grad=True), "lr": 1.0})
    schedule.step()
    assert schedule.get_last_lr() == [0.05, 0.01, 0.5]
