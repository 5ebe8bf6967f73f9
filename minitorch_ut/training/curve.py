"""The loss curve."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from minitorch_ut import files
from minitorch_ut.extras import require
from minitorch_ut.training.loop import Metrics


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(history: Sequence[Metrics], path: Path) -> None:
    figure = require("matplotlib.figure", "plot", "a loss curve").Figure((7, 4), layout="tight")
    axes, (steps, train_losses, val_losses) = figure.subplots(), zip(*history, strict=True)
    axes.plot(steps, train_losses, ".-", label="training")
    axes.plot(steps, val_losses, ".-", label="held out")
    axes.set(xlabel="step", ylabel="loss, nats a token")
    axes.grid(alpha=0.3)
    axes.legend()
    with files.replacing(path) as draft:
        figure.savefig(draft, dpi=120)
