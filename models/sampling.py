"""Drawing the next token from its logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.errors import NotFiniteError


@dataclass
class Sampler:
    generator: np.random.Generator
    temperature: float
    top_k: int | None
    top_p: float
    vocab_size: int | None

    def __call__(self, logits: NDArray[Any]) -> int:
        logits = logits[: self.vocab_size]
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise NotFiniteError("generate: the logits are not finite; mt.debug() finds the layer")
        if self.temperature == 0:
            return best
        with np.errstate(over="ignore"):
            weights = np.exp((logits - logits[best]).astype(np.float64) / self.temperature)
        if self.top_k is not None or self.top_p < 1:
            self._truncate(weights)
        totals = np.cumsum(weights)
        return int(np.searchsorted(totals, self.generator.random() * totals[-1], side="right"))

    def _truncate(self, weights: NDArray[np.float64]) -> None:
        ranked = np.sort(weights)[::-1][: self.top_k]
        totals = np.cumsum(ranked)
        count = 1 + int(np.searchsorted(totals, self.top_p * totals[-1]))
        least = ranked[count - 1]
        weights[weights < least] = 0
        # Of a tie at the edge, the lowest ids stay, as greedy decoding would have it.
        weights[np.flatnonzero(weights == least)[count - np.count_nonzero(weights > least) :]] = 0
