"""What each rank runs to try a Trainer: `rank_trainer.py DEVICE`."""

import json
import sys
from pathlib import Path

import numpy as np

import minitorch_ut as mt
from minitorch_ut.backends import launcher

x = np.random.default_rng(0).standard_normal((23, 4))
labels = np.where(np.arange(23) % 3, x[:, 0] > 0, -100)


def by_hand(outputs, targets):
    error = outputs - targets
    return (error * error).mean(), 2 * error / max(error.size, 1)


found = []
for loss, targets in (mt.cross_entropy, labels), (by_hand, x[:, :2]):
    for accumulate in (1, 2):
        # Only the trainer can make the ranks agree, on the weights and on the order.
        mt.seed(launcher.rank())
        model = mt.models.MLP([4, 8, 2]).to(sys.argv[1])
        trainer = mt.Trainer(
            model,
            mt.SGD(model.parameters(), 0.2),
            # The last batch has fewer rows than there are ranks.
            mt.Batches(x, targets, batch_size=7, seed=launcher.rank()),
            validation=mt.Batches(x, targets, batch_size=7, shuffle=False),
            loss=loss,
            metrics={"outputs": lambda outputs, _: outputs},
            epochs=9,
            accumulate=accumulate,
            callback=lambda own, _: own.step == 8 and own.world.rank == 0 and own.stop(),
            out=f"{launcher.size()}-{len(found)}",
        )
        found.append([list(line.values()) for line in trainer.fit()])
Path(f"{launcher.rank()}-of-{launcher.size()}.json").write_text(json.dumps(found))
