"""Text to ids and back: by its UTF-8 bytes, or by a Hugging Face tokenizer."""

import codecs
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.errors import ArgumentError
from minitorch_ut.extras import require


class Tokenizer(ABC):
    vocab_size: int
    # The ids that end a text.
    stop_ids: tuple[int, ...] = ()

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._encode_pieces([_checked(text)]).tolist()
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.stream(map(int, ids)))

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
    def _hub_files(self) -> tuple[str, dict[str, Any]]:
        """The text of tokenizer.json, and the fields of tokenizer_config.json."""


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

    def _hub_files(self) -> tuple[str, dict[str, Any]]:
        # Byte-level BPE spells visible Latin-1 as itself, and other bytes from U+0100 on.
        hidden = [*range(33), *range(127, 161), 173]
        vocab = {chr(256 + hidden.index(x) if x in hidden else x): x for x in range(256)}
        level = dict(type="ByteLevel", add_prefix_space=False, trim_offsets=False, use_regex=False)
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        whole = dict(
            version="1.0", added_tokens=[], pre_tokenizer=level, decoder=level, model=model
        )
        return json.dumps(whole), {}


class HubTokenizer(Tokenizer):
    def __init__(self, definition: str, settings: dict[str, Any], stop_ids: Iterable[int]) -> None:
        self._library = require("tokenizers", "hub", "a Hugging Face tokenizer")
        try:
            self._inner = self._library.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise ArgumentError(f"tokenizer.json is not a tokenizer: {error}") from None
        # These would cut a corpus short, or fill it out.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._definition, self._settings = definition, settings
        self.vocab_size = max(self._inner.get_vocab().values(), default=-1) + 1
        self.stop_ids = tuple(sorted({*stop_ids, *self._special_ids("eos_token")}))

    def _special_ids(self, name: str) -> list[int]:
        found = self._inner.token_to_id(self._settings[name]) if name in self._settings else None
        return [] if found is None else [found]

    def encode_prompt(self, text: str) -> list[int]:
        ids: list[int] = self._inner.encode(_checked(text)).ids
        return ids or self._special_ids("bos_token") or self.encode("\n")

    def decode(self, ids: Iterable[int]) -> str:
        text: str = self._inner.decode(list(map(int, ids)), skip_special_tokens=False)
        return text

    def stream(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        # A token's text can depend on those before it, as a leading space does.
        shown, pending = list(before[-4:]), []
        for each in ids:
            pending.append(each)
            text = self.decode(shown + pending)[len(self.decode(shown)) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                shown, pending = pending, []
        if pending:
            yield self.decode(shown + pending)[len(self.decode(shown)) :]

    def _encode_pieces(self, pieces: list[str]) -> NDArray[Any]:
        encodings = self._inner.encode_batch_fast(pieces, add_special_tokens=False)
        return np.concatenate([np.array(x.ids, np.uint32) for x in encodings])

    def _record(self) -> dict[str, Any]:
        parts = dict(definition=self._definition, settings=self._settings, stop_ids=self.stop_ids)
        return {"kind": "hub", **parts}

    def _hub_files(self) -> tuple[str, dict[str, Any]]:
        return self._definition, self._settings


def from_record(record: dict[str, Any]) -> Tokenizer:
    if record["kind"] == "bytes":
        return ByteTokenizer()
    return HubTokenizer(record["definition"], record["settings"], record["stop_ids"])


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise ArgumentError(f"expected text, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"the text is not valid UTF-8 at character {error.start}") from None
    return text
