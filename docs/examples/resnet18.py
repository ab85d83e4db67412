"""ResNet-18 in our layers, with timm's ImageNet weights from Hugging Face, classifying an image.

pip install huggingface_hub pillow    # and for --compare: torch
python docs/examples/resnet18.py photo.jpg
"""

import argparse
from pathlib import Path

import numpy as np

import nn
import tinygrad_ko as tk
from nn import functional as F

SIDE, RESIZED_SIDE = 224, 235
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride > 1:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        inner = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(inner)) + self.downsample(x))


def stage(inputs, outputs, stride):
    return nn.Sequential(Block(inputs, outputs, stride), Block(outputs, outputs, 1))


class ResNet18(nn.Module):
    """Images (N, 3, H, W) -> a score for each of ImageNet's classes, (N, 1000)."""

    def __init__(self):
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2 = stage(64, 64, 1), stage(64, 128, 2)
        self.layer3, self.layer4 = stage(128, 256, 2), stage(256, 512, 2)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def read_image(path):
    """The middle of the picture, as the network saw its training images: (1, 3, 224, 224)."""
    from PIL import Image, ImageOps

    with Image.open(path) as file:
        square = ImageOps.fit(ImageOps.exif_transpose(file).convert("RGB"), (RESIZED_SIDE,) * 2)
    start = (RESIZED_SIDE - SIDE) // 2
    pixels = np.asarray(square, np.float32)[start : start + SIDE, start : start + SIDE] / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def logits_of_pytorch(path, image):
    import torch
    from safetensors.torch import load_file

    weights, functional = load_file(path), torch.nn.functional

    def layer(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        x = functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *[weights[f"{norm}.{name}"] for name in names])

    x = functional.max_pool2d(layer(torch.from_numpy(image), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in [f"layer{i}.{j}." for i in (1, 2, 3, 4) for j in (0, 1)]:
        stride = 2 if block + "downsample.0.weight" in weights else 1
        inner = layer(x, block + "conv1", block + "bn1", stride).relu()
        if stride > 1:
            x = layer(x, block + "downsample.0", block + "downsample.1", stride)
        x = (layer(inner, block + "conv2", block + "bn2") + x).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a name or a file")
    parser.add_argument("--compare", action="store_true", help="check against PyTorch")
    options = parser.parse_args()

    is_file = Path(options.model).is_file()
    weights = options.model if is_file else hf_hub_download(options.model, "model.safetensors")
    model, image = ResNet18(), read_image(options.image)
    nn.load(weights, model)
    # The first call transforms and packs the weights. Later ones find them ready.
    classify = tk.jit(model.eval().requires_grad_(False))
    logits = classify(image)
    probabilities = F.softmax(logits[0]).numpy()
    for label in np.argsort(-probabilities)[:5]:
        print(f"class {label:3}: {probabilities[label]:.1%}")
    if options.compare:
        difference = np.abs(logits.numpy() - logits_of_pytorch(weights, image)).max()
        print(f"largest difference in the logits {difference:.1e}")


if __name__ == "__main__":
    main()
