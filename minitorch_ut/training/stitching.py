"""The tokens of a whole text, from a tokenizer that is given one piece of it at a time.

A tokenizer may treat the edges of its input specially, as by prepending a space, and a cut may fall
inside a token. So each piece is encoded after an overlap with the text before it, and the two
encodings are joined where they agree:

    before     ... t t t t t x      x: a token that an edge has spoiled
    overlap        x t t t t x
    following      x t t t t t ...

The overlap, encoded alone, ends as `before` does and starts as `following` does, which lines the
three up. Nothing else need be known about the tokenizer.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.errors import ArgumentError

Tokens: TypeAlias = NDArray[Any]
Encode: TypeAlias = Callable[[str], Tokens]

OVERLAP = 1024
# In a long run of digits or of one character, the overlap must start where a token does.
SHIFTS = 128
# Where no cut will do, pieces are encoded together, up to this many characters.
LONGEST_UNCUT = 1 << 20
PIECES_AT_ONCE = 8


def encode_whole(pieces: Iterable[str], encode: Encode) -> Iterator[Tokens]:
    encoded = _with_overlaps(pieces, encode)
    text, tokens = next(encoded, ("", encode("")))
    # `tokens` is the encoding of `text`, and the first `done` of them are dealt with.
    done = 0
    for piece, following in encoded:
        for size in range(OVERLAP, min(OVERLAP + SHIFTS, len(text))):
            overlap = encode(text[-size:])
            shared_end = _shared_start(tokens[done:][::-1], overlap[::-1])
            if 2 * shared_end <= len(overlap):
                continue
            start = len(overlap) - shared_end
            shifted = following if size == OVERLAP else encode(text[-size:] + piece)
            if 2 * (_shared_start(overlap, shifted) - start) > len(overlap):
                yield tokens[done : len(tokens) - shared_end]
                text, tokens, done = text[-size:] + piece, shifted, start
                break
        else:
            if len(text) > LONGEST_UNCUT:
                raise ArgumentError(
                    f"the text has over {LONGEST_UNCUT:,} characters in a row that this tokenizer "
                    f"cannot take in parts, up to {text[-20:]!r}; remove them, or break them up"
                )
            text += piece
            tokens = encode(text)
    yield tokens[done:]


def _with_overlaps(pieces: Iterable[str], encode: Encode) -> Iterator[tuple[str, Tokens]]:
    """Each piece, and its encoding after the usual overlap. This is nearly all of the work."""
    pieces, text = iter(pieces), ""
    with ThreadPoolExecutor(PIECES_AT_ONCE) as threads:
        while several := list(itertools.islice(pieces, PIECES_AT_ONCE)):
            texts = [text := text[-OVERLAP:] + piece for piece in several]
            yield from zip(several, threads.map(encode, texts), strict=True)


def _shared_start(first: Tokens, second: Tokens) -> int:
    count = min(len(first), len(second))
    return int(np.argmin(np.append(first[:count] == second[:count], False)))
