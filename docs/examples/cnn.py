"""A convolutional network for MNIST and Fashion-MNIST.

python docs/examples/cnn.py --data fashion-mnist
"""

import argparse
import math

import nn
import tinygrad_ko as tk

BATCH_SIZE = 100


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, weight_init="he"),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def load(source):
    if source == "sample":
        return nn.data.load_mnist_sample(flatten=False)
    if source == "fashion-mnist":
        return nn.data.load_fashion_mnist(flatten=False)
    return nn.data.load_mnist(flatten=False, root=None if source == "mnist" else source)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist", help="mnist, fashion-mnist, sample or a folder")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    tk.manual_seed(0)
    train, test = load(options.data)
    model = nn.Sequential(
        block(1, 32),  # 28 x 28 to 14 x 14
        block(32, 64),  # to 7 x 7
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 128, weight_init="he"),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(128, 10),
    )
    optimizer = nn.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = options.epochs * math.ceil(len(train[0]) / BATCH_SIZE)
    history = nn.fit(
        model,
        train,
        optimizer=optimizer,
        scheduler=nn.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps),
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        validation={"test": test},
    )
    print(f"test accuracy {history['test_accuracy'][-1]:.4f}")


if __name__ == "__main__":
    main()
