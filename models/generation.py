"""Drawing text from a language model."""

import numbers
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import modules_of
from minitorch_ut.core.module import in_eval_mode
from minitorch_ut.core.ops.checks import check_sizes
from minitorch_ut.errors import ArgumentError, DTypeError
from minitorch_ut.layers import PositionEmbedding
from minitorch_ut.models import probing
from minitorch_ut.models.decoding import CachedDecoder
from minitorch_ut.models.kept_decoder import decoder_for
from minitorch_ut.models.sampling import Sampler, samplers
from minitorch_ut.models.stopping import cut_at, is_several, split_stops, stops_by_row
from minitorch_ut.models.tokenizers import Tokenizer, stop_texts_of

# A prompt goes in this many tokens at a time, which bounds the memory of its logits.
PROMPT_CHUNK = 256


@overload
def generate(
    model: Layer, tokenizer: Tokenizer, prompt: str, max_tokens: int = ..., **options: Any
) -> Iterator[str]: ...
@overload
def generate(
    model: Layer, tokenizer: Tokenizer, prompt: Sequence[str], max_tokens: int = ..., **options: Any
) -> list[str]: ...
def generate(
    model: Layer, tokenizer: Tokenizer, prompt: Any, max_tokens: int = 200, **options: Any
) -> Iterator[str] | list[str]:
    """The text that `model` draws after `prompt`, piece by piece, for up to `max_tokens` tokens.

    It ends sooner at the end of text of `tokenizer`. For a list of prompts, which run as one batch,
    it gives the list of their whole texts.

    The options are those of `generate_tokens`, but `stop` may also hold strings, and the text ends
    before the first of them. Strings add to the tokenizer's own stops; ids, or `()`, replace them.
    """
    prompts = list(prompt) if is_several(prompt) else [prompt]
    if not all(isinstance(each, str) for each in prompts):
        raise DTypeError("generate: a prompt is a string; generate_tokens takes ids")
    encoded = [tokenizer.encode_prompt(each) for each in prompts]
    own = *tokenizer.stop_ids, *stop_texts_of(tokenizer)
    given = options.pop("stop", own)
    by_row = stops_by_row(given, len(prompts)) if is_several(prompt) else [given]
    stops = [_with_own_stops(each, own) for each in by_row]
    options = {"vocab_size": tokenizer.vocab_size} | options
    if not is_several(prompt):
        ids = generate_tokens(model, encoded[0], max_tokens, stop=stops[0][0], **options)
        return cut_at(stops[0][1], tokenizer.stream(ids, encoded[0]))
    batch = Batch(model, encoded, [ids for ids, _ in stops], max_tokens, **options)
    with in_eval_mode(model):
        return [
            "".join(cut_at(texts, tokenizer.stream(batch.tokens_of(row), before)))
            for row, before, (_, texts) in zip(batch.rows, encoded, stops, strict=True)
        ]


def _with_own_stops(given: Any, own: tuple[Any, ...]) -> tuple[set[int], list[str]]:
    ids, texts = split_stops(given)
    return split_stops([*texts, *own]) if texts and not ids else (ids, texts)


def generate_tokens(
    model: Layer,
    prompt: Sequence[int] | Sequence[Sequence[int]],
    max_tokens: int = 200,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Iterable[Any] = (),
    vocab_size: int | None = None,
    context: int | None = None,
) -> Any:
    """An iterator over up to `max_tokens` ids that `model` draws after `prompt`.

    It ends before any id that is in `stop`. For a list of prompts of any lengths, which run as one
    batch, it gives a list of ids for each. Each ends by itself, and `stop` may then hold a list for
    each.

    Ids are drawn from `softmax(logits / temperature)`, and 0 is greedy. Only the `top_k` likeliest
    are drawn, and of those the fewest that hold `top_p` of the probability; all are below
    `vocab_size`. Without a `seed`, one is drawn that `mt.seed` fixes. When `context` is full, its
    older half is dropped; by default it is the model's `config.context`, `context` or number of
    learned positions, or else has no limit. The model is in eval mode until the iterator ends or is
    dropped.
    """
    given: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    is_batch = isinstance(given, Sequence) and len(given) > 0 and np.ndim(given[0]) > 0
    prompts, stops = (given, stops_by_row(stop, len(given))) if is_batch else ([given], [stop])
    batch = Batch(
        model, prompts, stops, max_tokens, context, vocab_size, temperature, top_k, top_p, seed
    )
    if not is_batch:
        return _in_eval_mode(model, batch.tokens_of(batch.rows[0]))
    with in_eval_mode(model):
        return [list(batch.tokens_of(row)) for row in batch.rows]


def _in_eval_mode(model: Layer, tokens: Iterator[int]) -> Iterator[int]:
    with in_eval_mode(model):
        yield from tokens


@dataclass
class Row:
    tokens: list[int]
    stop: set[int]
    sampler: Sampler
    # How many more tokens it may draw.
    left: int
    # The last of `tokens` that the model has yet to read, and those that the caller has yet to.
    unread: int = 0
    drawn: deque[int] = field(default_factory=deque)

    def draw(self, logits: Any) -> None:
        if (token := self.sampler(logits)) in self.stop:
            self.left = 0
        else:
            self.tokens.append(token)
            self.drawn.append(token)
            self.left, self.unread = self.left - 1, 1


class Batch:
    """Rows that are always at the same position, so that none needs padding or a mask.

    While a short prompt's row draws tokens, a longer one's goes on reading its prompt.
    """

    def __init__(
        self,
        model: Layer,
        prompts: Sequence[Any],
        stops: Sequence[Any],
        max_tokens: int,
        context: int | None = None,
        vocab_size: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Layer):
            raise DTypeError(f"generate: expected an mt.Layer, got {type(model).__name__}")
        context = context or context_of(model)
        if context is not None:
            check_sizes("generate", context=context)
        if not isinstance(max_tokens, numbers.Integral) or max_tokens < 0:
            raise ArgumentError(
                f"generate: max_tokens must be an integer of 0 or more, got {max_tokens!r}"
            )
        if any(np.ndim(each) != 1 or len(each) == 0 for each in prompts):
            raise ArgumentError("generate: a prompt must be a list of one or more ids")
        drawers = samplers(len(prompts), temperature, top_k, top_p, seed, vocab_size)
        self.rows: list[Row] = []
        for prompt, stop, sampler in zip(prompts, stops, drawers, strict=True):
            stop_ids, stop_texts = split_stops(stop)
            if stop_texts:
                raise ArgumentError(
                    f"generate_tokens: stop takes ids, got {stop_texts[0]!r}; generate stops at "
                    "strings"
                )
            self.rows.append(Row(np.asarray(prompt).tolist(), stop_ids, sampler, max_tokens))
        needed = max(map(len, prompts), default=1) + max_tokens
        capacity = min(context or needed, needed)
        self._steps: Iterator[None] = _decode_all(model, self.rows, capacity, context)

    def tokens_of(self, row: Row) -> Iterator[int]:
        """Steps all the rows, whenever this one has no token ready."""
        while row.drawn or row.left:
            if row.drawn:
                yield row.drawn.popleft()
            else:
                next(self._steps)


def _decode_all(
    model: Layer, rows: list[Row], capacity: int, context: int | None
) -> Iterator[None]:
    """Decodes the rows as one batch, or in turn if the model lets its rows affect each other."""
    batches = [rows]
    if len(rows) > 1 and not probing.needs_no_trial(model):
        highest = np.array([[max(row.tokens)] for row in rows])
        length = min(capacity, probing.SHORTEST_TRIAL)
        if probing.fault_of(probing.batch_fault, model, highest, length):
            batches = [[row] for row in rows]
    for batch in batches:
        with decoder_for(model, len(batch), capacity, context) as decoder:
            yield from _decode(decoder, batch)


def _decode(decoder: CachedDecoder, rows: list[Row]) -> Iterator[None]:
    for row in rows:
        row.unread = min(len(row.tokens), decoder.capacity)
    while active := [row for row in rows if row.left]:
        if decoder.length == decoder.capacity:
            decoder.reset()
            for row in active:
                row.unread = -(-decoder.capacity // 2)
        count = min(PROMPT_CHUNK, *(row.unread for row in active))
        # A row that has ended repeats its last token.
        ids = [x.tokens[-x.unread :][:count] if x.left else x.tokens[-1:] * count for x in rows]
        logits = decoder(np.array(ids))
        for row in active:
            row.unread -= count
        if not all(row.unread for row in active):
            for row, last in zip(rows, logits[:, -1].numpy(), strict=True):
                if row.left and not row.unread:
                    row.draw(last)
        yield


def context_of(model: Layer) -> int | None:
    for owner in (getattr(model, "config", None), model):
        if isinstance(context := getattr(owner, "context", None), numbers.Integral):
            return int(context)
    tables = [x for x in modules_of(model) if isinstance(x, PositionEmbedding)]
    return min((len(x.weight) for x in tables), default=None)
