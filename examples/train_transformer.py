"""Train a small GPT on a text file's bytes: train_transformer.py [FILE] [--steps N]."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import minitorch_ut as mt
from minitorch_ut import models

CONTEXT, BATCH = 64, 12

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path, help="default: Python's language reference")
parser.add_argument("--steps", type=int, default=2000)
args = parser.parse_args()

text = args.file.read_text("utf-8-sig") if args.file else "\n".join(topics.values())
tokens = np.frombuffer(text.encode(), np.uint8)
train, held_out = np.split(tokens, [len(tokens) * 9 // 10])

mt.seed(0)
generator = np.random.default_rng(0)
model = models.GPT(models.GPTConfig(256, CONTEXT, layers=4, heads=4, width=128)).to("auto")
groups = [
    {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = mt.AdamW(groups, betas=(0.9, 0.99), clip_norm=1.0)
schedule = mt.warmup_cosine(1e-3, args.steps, warmup=100, min_lr=1e-4)


def batch(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    windows = generator.integers(len(part) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT)
    return part[windows], part[windows + 1]


mt.Trainer(
    model,
    optimizer,
    (batch(train) for _ in range(args.steps)),
    validation=[batch(held_out) for _ in range(20)],
    loss=mt.cross_entropy,
    steps=args.steps,
    schedule=schedule,
    eval_every=max(args.steps // 8, 1),
).fit()

sample = "".join(models.generate(model, models.ByteTokenizer(), "", 200, temperature=0.8))
print(*map(repr, sample.splitlines()), sep="\n")
