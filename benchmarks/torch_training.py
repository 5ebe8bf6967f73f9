"""The classic recipe in PyTorch. Its arguments are FILE PRESET DEVICE MODE SEED."""

import math
import sys

import numpy as np
import torch
from torch.nn import functional

from benchmarks.torch_models import GPT
from benchmarks.torch_peer import graphed
from benchmarks.workloads import EVAL_EVERY, RACES, WORKLOADS

LR, WARMUP, IGNORED = 1e-3, 100, -100

path, preset, device, mode, seed = sys.argv[1:]
work, race, on_cuda = WORKLOADS[preset], RACES[preset], device == "cuda"
tokens = torch.tensor(np.fromfile(path, np.uint8), dtype=torch.int64, device=device)
train, held_out = tokens.tensor_split([len(tokens) * 9 // 10])

torch.manual_seed(int(seed))
torch.set_flush_denormal(True)
model = GPT(work, race.dropout).to(device)
groups = [
    {"params": [x for x in model.parameters() if x.ndim == 2], "weight_decay": 0.1},
    {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
]
rate = torch.tensor(LR, device=device)
optimizer = torch.optim.AdamW(groups, rate, (0.9, 0.99), fused=True, capturable=on_cuda)
loss_of = torch.compile(model) if mode == "compile" else model
precision = torch.autocast("cuda", torch.bfloat16, enabled=on_cuda, cache_enabled=False)


def step() -> torch.Tensor:
    starts = torch.randint(len(train) - work.context, (work.batch, 1), device=device)
    places = starts + torch.arange(work.context, device=device)
    optimizer.zero_grad()
    with precision:
        loss = loss_of(train[places], train[places + 1])
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def held_out_loss() -> float:
    """Every token but the first as a target, once. It is not compiled: that would take longer."""
    spare, total = (0, -(len(held_out) - 1) % work.context), 0
    inputs = functional.pad(held_out[:-1], spare).view(-1, work.context)
    targets = functional.pad(held_out[1:], spare, value=IGNORED).view(-1, work.context)
    for x, y in zip(inputs.split(work.batch), targets.split(work.batch), strict=True):
        with precision:
            total += model.eval()(x, y) * (y != IGNORED).sum()
    model.train()
    return float(total) / (len(held_out) - 1)


run = graphed(step) if on_cuda and mode == "compile" else step
for count in range(race.steps):
    fall = (1 + math.cos(math.pi * (count - WARMUP) / (race.steps - WARMUP))) / 2
    rate.fill_(LR * ((count + 1) / WARMUP if count < WARMUP else 0.1 + 0.9 * fall))
    run()
    if (count + 1) % EVAL_EVERY == 0:
        print(f"step {count + 1}: held-out loss {held_out_loss():.4f}", flush=True)
