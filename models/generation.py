"""Drawing text from a language model."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import in_eval_mode
from minitorch_ut.core.ops.checks import as_number, check_sizes
from minitorch_ut.core.ops.random import as_seed
from minitorch_ut.errors import ArgumentError, NotFiniteError
from minitorch_ut.models.decoding import CachedDecoder
from minitorch_ut.models.stopping import cut_at, split_stops
from minitorch_ut.models.tokenizers import Tokenizer

# A prompt goes in this many tokens at a time, which bounds the memory of its logits.
PROMPT_CHUNK = 256


def generate(
    model: Layer, tokenizer: Tokenizer, prompt: str, max_tokens: int = 200, **options: Any
) -> Iterator[str]:
    """The text that follows `prompt`, piece by piece, up to the tokenizer's end of text.

    The options are those of `generate_tokens`, but `stop` may also hold strings, and the text ends
    before the first of them. Strings add to the tokenizer's own stops; ids, or `()`, replace them.
    """
    prompt_ids, own = tokenizer.encode_prompt(prompt), (*tokenizer.stop_ids, *tokenizer._stop_texts)
    stop_ids, stop_texts = split_stops(options.get("stop", own))
    if stop_texts and not stop_ids:
        stop_ids, stop_texts = split_stops([*stop_texts, *own])
    options = {"vocab_size": tokenizer.vocab_size} | options | {"stop": stop_ids}
    ids = generate_tokens(model, prompt_ids, max_tokens, **options)
    return cut_at(stop_texts, tokenizer.stream(ids, prompt_ids))


def generate_tokens(
    model: Layer,
    prompt: Sequence[int],
    max_tokens: int = 200,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Iterable[int] = (),
    vocab_size: int | None = None,
    context: int | None = None,
) -> Iterator[int]:
    """The ids that follow `prompt`, one by one, ending before any that is in `stop`.

    Temperature 0 is greedy. Only the `top_k` likeliest ids are drawn, and of those the fewest that
    hold `top_p` of the probability; all are below `vocab_size`. Without a seed, one is drawn that
    `mt.seed` fixes. `context` is the model's unless given; when it is full, its older half is
    dropped. The model is in eval mode until the iterator ends or is dropped.
    """
    context = context or getattr(getattr(model, "config", None), "context", None)
    if context is None:
        raise ArgumentError(f"generate: pass context=, since {type(model).__name__} has no config")
    sizes = {"context": context, "top_k": top_k, "vocab_size": vocab_size}
    check_sizes("generate", **{name: size for name, size in sizes.items() if size is not None})
    stop_ids, stop_texts = split_stops(stop)
    if stop_texts:
        raise ArgumentError(
            f"generate_tokens: stop takes ids, got {stop_texts[0]!r}; generate stops at strings"
        )
    if not isinstance(max_tokens, numbers.Integral) or max_tokens < 0:
        raise ArgumentError(
            f"generate: max_tokens must be an integer of 0 or more, got {max_tokens!r}"
        )
    if np.ndim(prompt) != 1 or len(prompt) == 0:
        raise ArgumentError("generate: the prompt must be a list of one or more ids")
    sampler = Sampler(
        np.random.default_rng(as_seed("generate", seed)),
        as_number("generate", "temperature", temperature),
        top_k,
        as_number("generate", "top_p", top_p, high=1),
        vocab_size,
    )
    decoder = CachedDecoder(model, min(context, len(prompt) + max_tokens))
    return _decode(decoder, np.asarray(prompt).tolist(), max_tokens, sampler, stop_ids)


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


def _decode(
    decoder: CachedDecoder, tokens: list[int], count: int, sampler: Sampler, stop: set[int]
) -> Iterator[int]:
    with in_eval_mode(decoder.model):
        unread = tokens[-decoder.capacity :]
        for _ in range(count):
            for start in range(0, len(unread), PROMPT_CHUNK):
                logits = decoder(np.array([unread[start : start + PROMPT_CHUNK]]))
            token = sampler(logits[0, -1].numpy())
            if token in stop:
                return
            yield token
            tokens.append(token)
            unread = [token]
            if decoder.length == decoder.capacity:
                decoder.reset()
                unread = tokens[-decoder.capacity // 2 :]
