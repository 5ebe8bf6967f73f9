"""Batches of inputs and targets from a corpus. A batch is both: [2, rows, context]."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.training.corpus import Corpus
from minitorch_ut.training.stitching import Tokens

IGNORED = -100


def random_starts(
    tokens: Tokens, count: int, context: int, generator: np.random.Generator
) -> NDArray[Any]:
    return generator.integers(len(tokens) - context, size=count)


def even_starts(tokens: Tokens, context: int, limit: int | None) -> NDArray[Any]:
    """Every token but the first as a target, once; or `limit` of those windows, evenly spread."""
    count = even_count(tokens, context, None)
    if limit is None or count <= limit:
        return np.arange(count) * context
    return np.linspace(0, count - 1, limit, dtype=np.int64) * context


def even_count(tokens: Tokens, context: int, limit: int | None) -> int:
    """How many windows `even_starts` gives."""
    count = -(-(len(tokens) - 1) // context)
    return count if limit is None else min(count, limit)


def batches(
    corpus: Corpus,
    part: Tokens,
    starts: NDArray[Any],
    rows: int,
    context: int,
    rank: int = 0,
    ranks: int = 1,
) -> Iterator[NDArray[np.int32]]:
    """This rank's. All ranks get as many, of one shape: what lies past the end is `IGNORED`."""
    for first in range(rank * rows, len(starts) + rank * rows, ranks * rows):
        inputs, targets = both = np.zeros((2, rows, context), np.int32)
        targets.fill(IGNORED)
        for row, start in enumerate(starts[first : first + rows].tolist()):
            window = corpus.window(part, start, context + 1)
            length = len(window) - 1
            inputs[row, :length], targets[row, :length] = window[:-1], window[1:]
        yield both
