"""Classify MNIST or Fashion-MNIST: `python examples/mnist.py DIR [--model cnn]`.

DIR holds the four IDX files, gzipped or not. Debian's dataset-fashion-mnist puts them in
/usr/share/datasets/fashion-mnist.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import minitorch_ut as mt
from minitorch_ut import layers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, metavar="DIR")
parser.add_argument("--model", choices=("mlp", "cnn"), default="mlp")
parser.add_argument("--epochs", type=int, help="(default: 15 for mlp, 6 for cnn)")
parser.add_argument("--device", default="auto")
options = parser.parse_args()
epochs = options.epochs or {"mlp": 15, "cnn": 6}[options.model]


def read(name):
    # Some copies have a dot before "idx".
    paths = [path for path in sorted(options.folder.glob(f"{name}[-.]idx*")) if path.is_file()]
    if not paths:
        sys.exit(f"{options.folder} has no {name}-idx*-ubyte, gzipped or not")
    try:
        return mt.read_idx(paths[0])
    except mt.Error as error:
        sys.exit(str(error))


def load(part):
    images = read(f"{part}-images")[:, None].astype(np.float32)  # [count, 1, 28, 28]
    return images / 127.5 - 1, read(f"{part}-labels")


def stage(in_channels, out_channels):
    conv = layers.Conv2d(in_channels, out_channels, 3, padding=1)
    return layers.Sequential(conv, layers.ReLU(), layers.MaxPool2d(2))


mt.seed(0)
train = mt.Batches(*load("train"), batch_size=128)
test = mt.Batches(*load("t10k"), batch_size=500, shuffle=False)
if options.model == "mlp":
    model = layers.Sequential(layers.Flatten(), mt.models.MLP([784, 128, 10]))
else:
    head = mt.models.MLP([64 * 7 * 7, 128, 10])
    model = layers.Sequential(stage(1, 32), stage(32, 64), layers.Flatten(), head)
model.to(options.device)
optimizer = mt.SGD(model.parameters(), lr=0.05, momentum=0.9)
schedule = mt.warmup_linear(0.05, epochs * len(train), warmup=len(train) // 2)
mt.Trainer(
    model,
    optimizer,
    train,
    validation=test,
    loss=mt.cross_entropy,
    metrics={"accuracy": lambda logits, labels: logits.argmax(-1) == labels},
    epochs=epochs,
    schedule=schedule,
).fit()
