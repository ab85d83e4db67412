"""A transformer that learns to continue a text, one character at a time.

python docs/examples/char_transformer.py shakespeare.txt
"""

import argparse
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from nn import functional as F

CONTEXT, BATCH_SIZE = 64, 16


class CharTransformer(nn.Module):
    """Characters (N, T) -> scores for each next character, (N, T, alphabet)."""

    def __init__(self, alphabet, width, depth):
        small = nn.init.normal(0.1)
        self.characters = nn.Embedding(alphabet, width, weight_init=small)
        self.positions = nn.init.parameter(small, (CONTEXT, width))
        self.blocks = [
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.0, nn.GELU("tanh"), batch_first=True, norm_first=True,
                weight_init=nn.init.normal(0.04),
            )
            for _ in range(depth)
        ]  # fmt: skip
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, alphabet)

    def forward(self, text):
        x = self.characters(text) + self.positions[: text.shape[1]]
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


def loss_of(model, passages):
    scores = model(passages[:, :-1])
    return F.cross_entropy(scores.reshape(-1, scores.shape[-1]), passages[:, 1:].reshape(-1))


def passages_at(starts, text):
    return text[starts[:, None] + np.arange(CONTEXT + 1)]


def train(model, text, steps, rng):
    optimizer = nn.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = nn.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)

    @tk.jit
    def step(passages):
        optimizer.zero_grad()
        loss = loss_of(model, passages)
        loss.backward()
        optimizer.step()
        return loss

    for number in range(1, steps + 1):
        loss = step(passages_at(rng.integers(len(text) - CONTEXT, size=BATCH_SIZE), text))
        schedule.step()
        if number % 250 == 0:
            print(f"step {number}: loss {loss.item():.3f}")


@tk.no_grad()
def evaluate(model, text):
    passages = passages_at(np.arange(0, len(text) - CONTEXT, CONTEXT), text)
    batches = [passages[start : start + 64] for start in range(0, len(passages), 64)]
    return sum(loss_of(model, batch).item() * len(batch) for batch in batches) / len(passages)


@tk.no_grad()
def continued(model, text, count, rng):
    text = list(text)
    for _ in range(count):
        scores = model(np.array([text[-CONTEXT:]]))[0, -1].numpy()
        text.append(np.argmax(scores / 0.8 + rng.gumbel(size=len(scores))))  # a draw from softmax
    return text[-count:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text; its last tenth is held out")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--depth", type=int, default=3)
    options = parser.parse_args()

    characters = list(options.file.read_text("utf-8-sig"))
    if len(characters) < 20 * CONTEXT:
        parser.error(f"{options.file} is too short: it needs {20 * CONTEXT} characters.")
    alphabet, text = np.unique(characters, return_inverse=True)
    training, held_out = np.split(text, [len(text) * 9 // 10])

    tk.manual_seed(0)
    rng = np.random.default_rng(0)
    model = CharTransformer(len(alphabet), options.width, options.depth)
    train(model, training, options.steps, rng)
    print("".join(alphabet[continued(model, held_out[:CONTEXT], 300, rng)]))
    print(f"validation loss {evaluate(model, held_out):.3f}")


if __name__ == "__main__":
    main()
