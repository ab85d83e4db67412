import numpy as np

import nn
import tinygrad_ko as tk
from nn.diagnosis.summary import summary


class Net(nn.Module):
    def __init__(self):
        self.blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())]
        self.head, self.spare = nn.Linear(8, 2), nn.Linear(8, 2, bias=False)
        self.spare.weight = self.head.weight
        self.head.bias.requires_grad = False

    def forward(self, x):
        return self.head(self.blocks[0](self.blocks[0](x)))


X = np.arange(32, dtype=np.float32).reshape(4, 8)


def test_the_table():
    lines = [" ".join(line.split()) for line in str(summary(Net(), X)).splitlines()]
    assert lines[0] == "module type output parameters"
    assert lines[2:] == [
        "(model) Net (4, 2) 106",
        "blocks.0 Sequential (4, 8) x2 88",
        "blocks.0.0 Linear (4, 8) x2 72",
        "blocks.0.1 BatchNorm1d (4, 8) x2 16",
        "blocks.0.2 Dropout (4, 8) x2 0",
        "head Linear (4, 2) 18",
        "spare Linear - 16",
        "106 parameters, 104 trainable, 424 bytes",
    ]


def test_depth_and_no_input():
    table = summary(Net(), depth=1)
    assert [row.name for row in table.rows] == ["(model)", "blocks.0", "head", "spare"]
    assert "output" not in str(table)


def test_it_leaves_statistics_and_the_random_state_alone():
    model = Net()
    state = tk.get_rng_state().item()
    summary(model, X)
    assert not model.blocks[0][1].running_mean.numpy().any()
    assert tk.get_rng_state().item() == state


def test_names_are_not_markup():
    model = nn.Module()
    model.parts = {"[bold]층": nn.Tanh()}
    assert "parts.[bold]층" in str(summary(model))


def test_reports_print_in_korean_and_western_code_pages():
    model, step = Net(), tk.jit(lambda x: tk.tanh(x @ x.T))
    for report in (summary(model, X), nn.diagnose(model, X), step.profile(X), step.explain(X)):
        for encoding in ("cp949", "cp1252"):
            assert str(report).encode(encoding).decode(encoding) == str(report)
