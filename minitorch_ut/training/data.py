"""Text as tokens, which are its UTF-8 bytes, and batches of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from minitorch_ut.errors import ArgumentError

VOCAB_SIZE = 256
IGNORED = -100

Tokens: TypeAlias = NDArray[np.uint8]
Batch: TypeAlias = tuple[NDArray[np.int32], NDArray[np.int32]]


class Corpus(NamedTuple):
    train: Tokens
    held_out: Tokens


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Without its byte-order mark, and with every line ending as a newline."""
    try:
        return path.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        raise ArgumentError(
            f"{path} is not {encoding} text (byte 0x{error.object[error.start]:02X} at offset "
            f"{error.start}); save it as UTF-8, or pass --encoding"
        ) from None
    except (LookupError, UnicodeError) as error:
        raise ArgumentError(f"cannot read {path} with --encoding {encoding}: {error}") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def python_reference() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def make_corpus(texts: Sequence[str], context: int) -> Corpus:
    """The texts in order, each starting on a new line, with the last tenth held out."""
    lines = [text if text.endswith("\n") or not text else text + "\n" for text in texts[:-1]]
    tokens = np.frombuffer("".join([*lines, texts[-1]]).encode(), np.uint8)
    corpus = Corpus(*np.split(tokens, [len(tokens) * 9 // 10]))
    for name, part in (("training part", corpus.train), ("held-out tenth", corpus.held_out)):
        if len(part) <= context:
            raise ArgumentError(
                f"too little text: a context of {context} needs {context + 1} tokens in the "
                f"{name}, found {len(part)} (of {len(tokens)} in all); "
                f"give {10 * context + 1} bytes or more, or lower --context"
            )
    return corpus


def random_batches(tokens: Tokens, batch: int, context: int, seed: int) -> Iterator[Batch]:
    """Endless inputs and targets, both [batch, context], from random places."""
    generator, windows = np.random.default_rng(seed), sliding_window_view(tokens, context + 1)
    while True:
        picked = windows[generator.integers(len(windows), size=batch)]
        yield picked[:, :-1].astype(np.int32), picked[:, 1:].astype(np.int32)


def evaluation_batches(
    tokens: Tokens, batch: int, context: int, limit: int | None = None
) -> Iterator[Batch]:
    """Every token but the first as a target, once; or at most `limit` batches, evenly spread.

    All have one shape: what lies past the end has the target `IGNORED`.
    """
    starts = np.arange(0, len(tokens) - 1, context)
    if limit is not None and len(starts) > limit * batch:
        starts = starts[np.linspace(0, len(starts) - 1, limit * batch).astype(int)]
    for first in range(0, len(starts), batch):
        inputs = np.zeros((batch, context), np.int32)
        targets = np.full((batch, context), IGNORED, np.int32)
        for row, start in enumerate(starts[first : first + batch]):
            window = tokens[start : start + context + 1]
            inputs[row, : len(window) - 1], targets[row, : len(window) - 1] = (
                window[:-1],
                window[1:],
            )
        yield inputs, targets
