"""What is timed: forward, cross-entropy, backward, clipping and AdamW on GPT-2's architecture."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

LR, WEIGHT_DECAY, CLIP_NORM, INITIAL_STD = 1e-4, 0.01, 1.0, 0.02


class Workload(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    vocab_size: int

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """One batch, the same for everyone, which stays on the device."""
        ids = np.random.default_rng(0).integers(self.vocab_size, size=(2, self.batch, self.context))
        return ids[0], ids[1]


class Runner(NamedTuple):
    # Queues one step and gives its result, which `read` waits for.
    step: Callable[[], Any]
    # The most GPU memory so far.
    peak_bytes: Callable[[], int]
    read: Callable[[Any], Any] = float


WORKLOADS = {
    "tiny": Workload(4, 4, 128, 64, 12, 256),
    "small": Workload(6, 6, 384, 256, 64, 256),
    "gpt2": Workload(12, 12, 768, 1024, 16, 50304),
    "gpt2-50257": Workload(12, 12, 768, 1024, 16, 50257),
}
