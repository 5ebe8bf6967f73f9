"""Where generated text ends: at an id, or at a string."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from minitorch_ut.errors import ArgumentError


def split_stops(stop: Any) -> tuple[set[int], list[str]]:
    """The ids and the strings in `stop`, which is one of either, or several."""
    stop = stop.tolist() if hasattr(stop, "tolist") else stop
    is_several = isinstance(stop, Iterable) and not isinstance(stop, str)
    ids, texts = set(), []
    for each in stop if is_several else [stop]:
        if isinstance(each, str) and each:
            texts.append(each)
            continue
        try:
            ids.add(operator.index(each.tolist() if hasattr(each, "tolist") else each))
        except TypeError:
            raise ArgumentError(
                f"generate: each stop must be one id, or a string that is not empty; got {each!r}"
            ) from None
    return ids, texts


def cut_at(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(x.startswith(held[i:]) for x in stops))
        if end := next(starts, len(held)):
            yield held[:end]
            held = held[end:]
    if held:
        yield held
