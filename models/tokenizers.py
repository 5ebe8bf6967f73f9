"""Text to ids and back: by its UTF-8 bytes, or by a Hugging Face tokenizer."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.errors import ArgumentError, FileError
from minitorch_ut.extras import require
from minitorch_ut.models.hub import tokenizer_fields
from minitorch_ut.models.hub.fields import checked


class HubFiles(NamedTuple):
    # The text of tokenizer.json.
    definition: str
    # Fields of tokenizer_config.json and of generation_config.json.
    settings: dict[str, Any]
    generation: dict[str, Any]


class Tokenizer(ABC):
    vocab_size: int
    # The ids that end a text.
    stop_ids: tuple[int, ...] = ()
    _stop_texts: tuple[str, ...] = ()

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encode_pieces([_checked(text)]).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(map(int, ids)))

    def _special_ids(self, name: str) -> list[int]:
        """The id of a token such as "bos_token", if there is one."""
        return []

    @abstractmethod
    def encode_prompt(self, text: str) -> list[int]:
        """With whatever a text starts with, and never empty."""

    @abstractmethod
    def stream(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids`, which follow `before`, as soon as each character is whole."""

    @abstractmethod
    def _encode_pieces(self, pieces: list[str]) -> NDArray[Any]:
        """The ids of each piece in turn."""

    @abstractmethod
    def _record(self) -> dict[str, Any]:
        """What a checkpoint stores, and `from_record` takes."""

    @abstractmethod
    def _hub_files(self) -> HubFiles:
        """What an export writes."""


class ByteTokenizer(Tokenizer):
    """The ids are the text's UTF-8 bytes."""

    vocab_size = 256

    def encode_prompt(self, text: str) -> list[int]:
        return self.encode(text or "\n")

    def stream(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        return codecs.iterdecode((bytes([each]) for each in ids), "utf-8", "replace")

    def _encode_pieces(self, pieces: list[str]) -> NDArray[Any]:
        return np.frombuffer("".join(pieces).encode(), np.uint8)

    def _record(self) -> dict[str, Any]:
        return {"kind": "bytes"}

    def _hub_files(self) -> HubFiles:
        # Byte-level BPE spells visible Latin-1 as itself, and other bytes from U+0100 on.
        hidden = [*range(33), *range(127, 161), 173]
        vocab = {chr(256 + hidden.index(x) if x in hidden else x): x for x in range(256)}
        level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        whole = dict(
            version="1.0", added_tokens=[], pre_tokenizer=level, decoder=level, model=model
        )
        return HubFiles(json.dumps(whole), {}, {})


class HubTokenizer(Tokenizer):
    """`origin` is the file that its errors name."""

    def __init__(self, files: HubFiles, stop_ids: Iterable[int], origin: str) -> None:
        self._library = require("tokenizers", "hub", "a Hugging Face tokenizer")
        self._files, self._origin = files, origin
        with self._explained("is not a tokenizer"):
            self._inner = self._library.Tokenizer.from_str(files.definition)
        # These would cut a corpus short, or fill it out.
        self._inner.no_truncation()
        self._inner.no_padding()
        self.vocab_size = max(self._inner.get_vocab().values(), default=-1) + 1
        if not self.vocab_size:
            raise FileError(f"{origin} has no tokens")
        self.stop_ids = tuple(sorted({*stop_ids, *self._special_ids("eos_token")}))
        self._stop_texts = tuple(files.generation.get("stop_strings", ()))

    @contextmanager
    def _explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # The library raises a bare Exception, or a Rust panic, whose class cannot be imported.
            if type(error).__name__ not in ("Exception", "PanicException", "UnicodeEncodeError"):
                raise
            raise FileError(f"{self._origin} {problem}: {error}") from None

    def _special_ids(self, name: str) -> list[int]:
        token = self._files.settings.get(name)
        with self._explained(f"cannot look up {name}"):
            found = None if token is None else self._inner.token_to_id(token)
        return [] if found is None else [found]

    def encode_prompt(self, text: str) -> list[int]:
        with self._explained("cannot encode the text"):
            ids: list[int] = self._inner.encode(_checked(text)).ids
        return ids or self._special_ids("bos_token") or self.encode("\n")

    def decode(self, ids: Iterable[int]) -> str:
        listed = list(map(int, ids))
        with self._explained("cannot decode the ids"):
            text: str = self._inner.decode(listed, skip_special_tokens=False)
        return text

    def stream(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        # The library's DecodeStream raises at a stray byte, and drops an unfinished character.
        # `shown` is context, as for a leading space, and never starts within a character.
        shown, pending = list(before), []
        for each in ids:
            pending.append(each)
            text = self._continuation(shown, pending)
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                shown, pending = pending, []
        if text := self._continuation(shown, pending):
            yield text

    def _continuation(self, shown: list[int], pending: list[int]) -> str:
        old, new = self.decode(shown), self.decode(shown + pending)
        # With byte fallback, one stray byte spoils all the bytes beside it, even those shown.
        return new[len(old) :] if new.startswith(old) else self.decode(pending)

    def _encode_pieces(self, pieces: list[str]) -> NDArray[Any]:
        with self._explained("cannot encode the text"):
            encodings = self._inner.encode_batch_fast(pieces, add_special_tokens=False)
        return np.concatenate([np.array(x.ids, np.uint32) for x in encodings])

    def _record(self) -> dict[str, Any]:
        return {"kind": "hub", **self._files._asdict(), "stop_ids": self.stop_ids}

    def _hub_files(self) -> HubFiles:
        return self._files


def from_record(record: dict[str, Any], origin: str = "the run's tokenizer") -> Tokenizer:
    parts = parse_record(record)
    return ByteTokenizer() if parts is None else HubTokenizer(*parts, origin)


def parse_record(record: dict[str, Any]) -> tuple[HubFiles, list[int]] | None:
    """The files and stop ids of a Hugging Face tokenizer; `None`, for bytes."""
    if (kind := record.get("kind")) not in ("bytes", "hub"):
        raise ArgumentError(f"kind = {kind!r:.80} is not supported; expected 'bytes' or 'hub'")
    if kind == "bytes":
        return None
    files = HubFiles(
        checked("definition", record.get("definition"), str),
        tokenizer_fields.settings(checked("settings", record.get("settings"), dict)),
        tokenizer_fields.generation(checked("generation", record.get("generation", {}), dict)),
    )
    return files, [
        checked("stop_ids", x, int) for x in checked("stop_ids", record.get("stop_ids"), list)
    ]


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"expected text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text is not valid UTF-8 at character {error.start}") from None
    return text
