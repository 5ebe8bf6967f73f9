"""What each rank of test_mpi.py runs: `rank_program.py CASE DEVICE`."""

import json
import os
import sys
from pathlib import Path

import numpy as np

import minitorch_ut as mt
from minitorch_ut.backends import get_backend, launcher

case, device = sys.argv[1:]
# Only the broadcast can make the ranks agree.
mt.seed(launcher.rank())
width = 16 + 16 * launcher.rank() * (case == "other model")
model = mt.models.GPT(mt.models.GPTConfig(19, 8, 2, 2, width)).to(device)
optimizer = mt.SGD(model.parameters(), 0.2, momentum=0.9, clip_norm=0.5)
world = mt.data_parallel(model)


@mt.capture(model, optimizer)
def step(x, y, poison):
    loss, grad = mt.cross_entropy(model(x), y)
    model.backpropagate(grad * poison)
    optimizer.step()
    return loss


generator, losses = np.random.default_rng(0), []
for count in range(20):
    # Ranks get unequal rows, at times none, and unequal targets in those.
    x = generator.integers(19, size=(generator.choice([2, 7]), 8))
    y = np.where(generator.random(x.shape) < np.linspace(0.1, 0.9, len(x))[:, None], x, -100)
    is_last_rank = world.rank == world.size - 1
    poison = float("nan") if is_last_rank and count == 9 else 1.0
    if is_last_rank and count == 5 and case != "train":
        {
            "raise": lambda: 1 / 0,
            "exit": lambda: sys.exit(0),
            "kill": lambda: os.kill(os.getpid(), 9),
        }[case]()
    losses.append(step(*world.shard(x, y), poison).item())

mt.seed(0)
found = {
    "losses": losses,
    "skipped": optimizer.skipped_steps,
    "weights": model.tokens.weight.tolist(),
    "mask": mt.layers.Dropout(0.5).to(device)(np.ones(64)).tolist(),
    "ranks": world.sum(1),
    "threads": get_backend("cpu").kernels.workers_for(2**30) if device == "cpu" else None,
}
Path(f"{world.rank}-of-{world.size}.json").write_text(json.dumps(found))
