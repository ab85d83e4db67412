"""Draws the pictures of docs/diagrams.md: `python docs/examples/gallery.py docs/images`.

The screenshot of the stepper needs playwright, and Chromium on the PATH.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from nn.functional import cross_entropy, max_pool2d, relu


def batch(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def labels(count, classes):
    return np.random.default_rng(1).integers(classes, size=count)


def scalars():
    x, y, z = (tk.Tensor(value, requires_grad=True) for value in (-2.0, 5.0, -4.0))
    q = x + y
    f = q * z
    f.backward()
    return tk.draw(f)


def shop(apple, apples, orange, oranges, tax):
    """The bill for some fruit, as in Deep Learning from Scratch."""
    subtotal = apple * apples + orange * oranges
    return {"price": subtotal * tax}


def apples():
    return tk.draw(shop, 100, 2, 150, 3, 1.1)


def branches():
    return tk.draw(lambda x, y, z: x * y + x * z, 2.0, 3.0, 4.0, step=3)


def two_layer():
    W1 = tk.Tensor(0.01 * batch(784, 50), requires_grad=True)
    b1 = tk.Tensor(np.zeros(50, np.float32), requires_grad=True)
    W2 = tk.Tensor(0.01 * batch(50, 10), requires_grad=True)
    b2 = tk.Tensor(np.zeros(10, np.float32), requires_grad=True)
    x, t = batch(100, 784), labels(100, 10)
    loss = cross_entropy(tk.sigmoid(x @ W1 + b1) @ W2 + b2, t)
    return tk.draw(loss)


def vanishing():
    layers = []
    for _ in range(10):
        layers += [nn.Linear(500, 500, bias=False, weight_init=nn.init.normal(0.01)), nn.Tanh()]
    return tk.draw(nn.Sequential(*layers), batch(1000, 500), overlay="gradients")


def rnn():
    Wx = tk.Tensor(0.3 * batch(8, 32), requires_grad=True)
    Wh = tk.Tensor(0.15 * batch(32, 32), requires_grad=True)

    def loss(xs, h0):
        h = h0
        for x in xs:
            h = tk.tanh(x @ Wx + h @ Wh)
        return (h**2).mean()

    return tk.draw(loss, batch(50, 16, 8), np.zeros((16, 32), np.float32))


class Block(nn.Module):
    def __init__(self, width, heads):
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        h = self.norm1(x)
        x = x + self.attention(h, h, h, need_weights=False)[0]
        return x + self.mlp(self.norm2(x))


def transformer():
    return tk.draw(Block(64, 4), batch(16, 32, 64))


def attention():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    return tk.draw(layer, batch(16, 32, 64), open=["self_attn"])


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions, or with `narrow` three in a bottleneck, beside a skip connection."""

    def __init__(self, inputs, outputs, stride, narrow):
        inner = outputs // 4 if narrow else outputs
        self.conv1, self.bn1 = convolution(inputs, inner, *((1,) if narrow else (3, stride)))
        self.conv2, self.bn2 = convolution(inner, inner, 3, stride if narrow else 1)
        self.conv3, self.bn3 = convolution(inner, outputs, 1) if narrow else (None, None)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(*convolution(inputs, outputs, 1, stride))

    def forward(self, x):
        h = self.bn2(self.conv2(relu(self.bn1(self.conv1(x)))))
        if self.conv3 is not None:
            h = self.bn3(self.conv3(relu(h)))
        return relu(h + (x if self.downsample is None else self.downsample(x)))


class ResNet(nn.Module):
    """ResNet-18 by default. ResNet-50 is `ResNet((3, 4, 6, 3), narrow=True)`."""

    def __init__(self, counts=(2, 2, 2, 2), narrow=False):
        self.conv1, self.bn1 = convolution(3, 64, 7, 2)
        self.maxpool, self.stages, inputs = nn.MaxPool2d(3, 2, 1), [], 64
        for stage, count in enumerate(counts):
            width = (256 if narrow else 64) * 2**stage
            blocks = [ResidualBlock(inputs, width, 2 if stage else 1, narrow)]
            blocks += [ResidualBlock(width, width, 1, narrow) for _ in range(count - 1)]
            self.stages.append(nn.Sequential(*blocks))
            inputs = width
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(inputs, 1000)

    def forward(self, images):
        x = self.maxpool(relu(self.bn1(self.conv1(images))))
        for stage in self.stages:
            x = stage(x)
        return self.fc(self.avgpool(x).flatten(1))


def resnet():
    return tk.draw(ResNet().eval(), batch(1, 3, 224, 224))


class DoubleConv(nn.Sequential):
    def __init__(self, inputs, outputs):
        first, second = convolution(inputs, outputs, 3), convolution(outputs, outputs, 3)
        super().__init__(*first, nn.ReLU(), *second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=64, classes=2):
        widths = [width * 2**level for level in range(4)]
        self.down = [DoubleConv(a, b) for a, b in zip([3, *widths], widths, strict=False)]
        self.bottom = DoubleConv(widths[-1], 2 * widths[-1])
        self.grow = [nn.ConvTranspose2d(2 * n, n, 2, 2) for n in reversed(widths)]
        self.up = [DoubleConv(2 * n, n) for n in reversed(widths)]
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images):
        x, skips = images, []
        for down in self.down:
            skips.append(down(x))
            x = max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(tk.concatenate([skips.pop(), grow(x)], axis=1))
        return self.head(x)


def unet():
    return tk.draw(UNet(16).eval(), batch(1, 3, 64, 64))


def failed_check():
    @tk.custom_op
    def softsign(x):
        return x / (1 + np.abs(x))

    @softsign.vjp
    def _(grad, out, x):
        return grad / (1 + abs(x))  # the square is missing

    def loss(x, w):
        return (softsign(x @ w) ** 2).sum()

    return tk.draw(tk.gradcheck(loss, batch(4, 3).astype(float), batch(3, 5).astype(float)))


def backward():
    x, w = tk.Tensor(2.0, requires_grad=True), tk.Tensor(3.0, requires_grad=True)
    y = tk.log(x * w + 1)
    return tk.draw(y, overlay="backward")


def fusion():
    def gelu_layer(x, w, b):
        h = x @ w + b
        return 0.5 * h * (1 + tk.erf(h / 2**0.5))

    def energy(x, w, b):
        y = gelu_layer(x, w, b)
        return tk.sqrt(((y - y.mean(0)) ** 2).sum())

    return tk.draw(energy, batch(64, 128), batch(128, 256), batch(256), overlay="fusion")


PICTURES = [
    apples, scalars, branches, two_layer, vanishing, rnn, transformer, attention, resnet,
    unet, failed_check, backward, fusion,
]  # fmt: skip


def screenshot_of_stepper(path):
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        tk.draw(shop, 100, 2, 150, 3, 1.1, step=3, to=Path(folder, "shop.html"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 560})
        page.goto(Path(folder, "shop.html").as_uri())
        page.wait_for_selector(".current")
        page.screenshot(path=path)


if __name__ == "__main__":
    for picture in PICTURES:
        tk.manual_seed(0)
        picture().write(Path(sys.argv[1], f"{picture.__name__}.svg"))
    screenshot_of_stepper(Path(sys.argv[1], "stepper.png"))
