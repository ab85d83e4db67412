"""A user's script. CI type-checks it, strictly, against each installed form of the package."""

from typing import assert_type

import numpy as np

import nn
import tinygrad_ko as tk


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(4, 8, weight_init=nn.init.he_normal())
        self.out = nn.Linear(8, 3)

    def forward(self, x: tk.Tensor) -> tk.Tensor:
        logits: tk.Tensor = self.out(tk.tanh(self.hidden(x)))
        return logits


model = Net()
optimizer = nn.optim.SGD(model.parameters(), lr=0.1)


@tk.jit
def step(x: tk.Tensor, t: tk.Tensor) -> tk.Tensor:
    optimizer.zero_grad()
    loss: tk.Tensor = nn.functional.cross_entropy(model(x), t)
    loss.backward()
    optimizer.step()
    return loss


x, t = tk.Tensor(np.ones((5, 4))), tk.Tensor([0, 1, 2, 0, 1])
assert_type(step(x, t), tk.Tensor)
assert_type((2 * x @ x.T).sum(axis=0)[1:], tk.Tensor)
assert_type(tk.exp(x).softmax(-1), tk.Tensor)
assert_type(x.max(dim=1).indices.unsqueeze(0).split(x.size(0)), tuple[tk.Tensor, ...])
assert_type(model.hidden.weight.grad, tk.Tensor | None)
assert_type(nn.fit(model, (x, t), epochs=1, progress=False), nn.History)
print(tk.gradcheck(model, x).status, tk.draw(model, x).source)
