"""The loss curve."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from minitorch_ut import files
from minitorch_ut.extras import require
from minitorch_ut.training.history import Line


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(history: Sequence[Line], path: Path) -> None:
    figure = require("matplotlib.figure", "plot", "a loss curve").Figure((7, 4), layout="tight")
    axes, steps = figure.subplots(), [line["step"] for line in history]
    for name, label in ("train_loss", "training"), ("val_loss", "held out"):
        axes.plot(steps, [line[name] for line in history], ".-", label=label)
    axes.set(xlabel="step", ylabel="loss, nats a token")
    axes.grid(alpha=0.3)
    axes.legend()
    with files.replacing(path) as draft:
        figure.savefig(draft, dpi=120)
