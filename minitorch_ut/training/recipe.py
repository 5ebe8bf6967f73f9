"""How a language model is trained: its optimizers and their schedules."""

from collections.abc import Callable
from dataclasses import dataclass

from minitorch_ut.core.layer import Layer
from minitorch_ut.training.muon import Muon
from minitorch_ut.training.optimizer import Optimizer
from minitorch_ut.training.optimizers import AdamW
from minitorch_ut.training.schedules import (
    Schedule,
    warmup_cosine,
    warmup_linear,
    warmup_stable_decay,
)

SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "cosine": warmup_cosine,
    "linear": warmup_linear,
    "stable": warmup_stable_decay,
}


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch: int
    # The parts into which each batch is cut.
    accumulate: int
    context: int
    lr: float
    min_lr: float
    warmup: int
    schedule: str
    beta1: float
    beta2: float
    # 0 leaves the blocks' matrices to AdamW.
    muon_lr: float
    weight_decay: float
    clip_norm: float
    eval_every: int
    eval_batches: int
    final_eval_tokens: int
    seed: int

    def optimizers(self, model: Layer) -> dict[str, Optimizer]:
        """By their names in a checkpoint."""
        named, clip = model.named_parameters(), self.clip_norm or None
        hidden = [
            x for name, x in named if self.muon_lr and name.startswith("blocks.") and x.ndim == 2
        ]
        rest = [x for _, x in named if x not in set(hidden)]
        groups = [
            {"params": [x for x in rest if x.ndim >= 2], "weight_decay": self.weight_decay},
            {"params": [x for x in rest if x.ndim < 2], "weight_decay": 0.0},
        ]
        found: dict[str, Optimizer] = {}
        if hidden:
            found["muon"] = Muon(
                hidden, self.muon_lr, self.weight_decay, self.beta1, clip_norm=clip
            )
        return found | {
            "optimizer": AdamW(groups, self.lr, (self.beta1, self.beta2), clip_norm=clip)
        }

    def schedules(self) -> dict[str, Schedule]:
        """Muon's falls by the same share as AdamW's."""
        make, share = SCHEDULES[self.schedule], self.min_lr / self.lr if self.lr else 0.0
        return {
            "muon": make(self.muon_lr, self.steps, self.warmup, self.muon_lr * share),
            "optimizer": make(self.lr, self.steps, self.warmup, self.min_lr),
        }
