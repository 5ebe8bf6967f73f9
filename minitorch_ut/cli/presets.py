"""The settings of `train`: their flags, their defaults, and the presets that change them."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from minitorch_ut.errors import ArgumentError

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(layers=4, heads=4, width=128, context=64, batch=12, dropout=0.0, steps=2000),
    "small": dict(layers=6, heads=6, width=384, context=256, batch=64, dropout=0.2, steps=5000),
    "gpt2": dict(layers=12, heads=12, width=768, context=1024, batch=16, dropout=0.0, steps=5000),
}


def _number(kind: Any, wanted: str, holds: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")

    return parse


POSITIVE = _number(int, "a whole number from 1 to 2**31", lambda value: 1 <= value <= 2**31)
COUNT = _number(int, "a whole number from 0 to 2**63 - 1", lambda value: 0 <= value < 2**63)
AMOUNT = _number(float, "a number of 0 or more", lambda value: 0 <= value < math.inf)
FRACTION = _number(float, "a number from 0 up to, and without, 1", lambda value: 0 <= value < 1)

# By group: each setting's type, its default (`None` where something else decides), and its help.
SETTINGS: dict[str, dict[str, tuple[Callable[[str], Any], Any, str]]] = {
    "model": {
        "layers": (POSITIVE, None, "transformer blocks"),
        "heads": (POSITIVE, None, "attention heads, which must divide the width"),
        "width": (POSITIVE, None, "features of each token"),
        "context": (POSITIVE, None, "tokens that the model sees at once"),
        "dropout": (FRACTION, None, "the probability of dropping an activation"),
    },
    "recipe": {
        "steps": (POSITIVE, None, "updates to make"),
        "batch": (POSITIVE, None, "sequences in each step"),
        "seed": (COUNT, 0, "fixes the weights, the batches, dropout and the sample"),
        "lr": (AMOUNT, 1e-3, "AdamW's peak learning rate"),
        "min_lr": (AMOUNT, None, "where the cosine ends (default: a tenth of --lr)"),
        "warmup": (COUNT, 100, "steps over which the rate rises"),
        "beta1": (FRACTION, 0.9, "AdamW's decay of the mean"),
        "beta2": (FRACTION, 0.99, "AdamW's decay of the square"),
        "weight_decay": (AMOUNT, 0.1, "on matrices only"),
        "clip_norm": (AMOUNT, 1.0, "the largest gradient norm; 0 for no limit"),
    },
    "reporting": {
        "eval_every": (POSITIVE, 250, "steps between evaluations"),
        "eval_batches": (POSITIVE, 20, "the most batches in an evaluation, apart from the last"),
        "sample_tokens": (COUNT, 300, "the length of the closing sample"),
    },
}


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="tiny", help="(default: tiny)")
    for title, settings in SETTINGS.items():
        group = parser.add_argument_group(title)
        for name, (kind, default, text) in settings.items():
            if name in PRESETS["tiny"]:
                text += f" ({', '.join(f'{key}: {each[name]}' for key, each in PRESETS.items())})"
            elif default is not None:
                text += f" (default: {default})"
            flag, metavar = "--" + name.replace("_", "-"), "N" if kind in (POSITIVE, COUNT) else "X"
            group.add_argument(flag, type=kind, default=default, metavar=metavar, help=text)


def apply_preset(options: argparse.Namespace) -> None:
    """Fill in what no flag has set, and check the settings against each other."""
    for name, value in PRESETS[options.preset].items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    if options.min_lr is None:
        options.min_lr = options.lr / 10
    if options.min_lr > options.lr:
        raise ArgumentError(f"--min-lr {options.min_lr} is above --lr {options.lr}")
    if options.width % options.heads:
        raise ArgumentError(f"--heads {options.heads} does not divide --width {options.width}")
