"""Per-example gradients find the wrong labels in a training set.

A model fits the bulk of its data, so an example whose label is wrong keeps pulling on the weights.
"""

import numpy as np

import nn
import tinygrad_ko as tk

EXAMPLES, FEATURES, CLASSES, WRONG = 600, 10, 3, 20

rng = np.random.default_rng(0)
labels = rng.integers(CLASSES, size=EXAMPLES)
centres = 1.5 * rng.normal(size=(CLASSES, FEATURES))
x = (centres[labels] + rng.normal(size=(EXAMPLES, FEATURES))).astype(np.float32)
spoilt = rng.choice(EXAMPLES, WRONG, replace=False)
labels[spoilt] = (labels[spoilt] + 1) % CLASSES

tk.manual_seed(0)
model = nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, CLASSES))
optimizer = nn.optim.SGD(model.parameters(), lr=0.2)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()


def loss(model, example, label):
    return nn.functional.cross_entropy(model(example[None]), label[None])


with tk.no_grad():  # these gradients need no gradients of their own
    grads = tk.vmap(tk.grad(loss), in_axes=(None, 0, 0))(model, x, labels)

for name, grad in grads.items():
    print(f"{name:9} {grad.shape}")
norms = tk.sqrt(sum(grad.square().reshape(EXAMPLES, -1).sum(axis=1) for grad in grads.values()))
suspects = np.argsort(norms.numpy())[-WRONG:]
print(f"{np.isin(suspects, spoilt).sum()} of the {WRONG} largest gradients come from wrong labels")
