"""Text as tokens: made once, kept in a cache file, and read from it through a memory map."""

import hashlib
import itertools
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minitorch_ut import files
from minitorch_ut.errors import ArgumentError
from minitorch_ut.training import text

Tokens: TypeAlias = NDArray[Any]

# A cache file is the tokens, and then their length in bytes and their SHA-256.
TRAILER = struct.Struct("<Q32s")
PIECES_AT_ONCE = 8
# Of a larger file, the pages that were read are handed back, so that they never add up.
MOST_RESIDENT_BYTES = 32 << 20


class Encoder(NamedTuple):
    """A tokenizer, as a corpus needs it."""

    encode: Callable[[list[str]], Tokens]
    vocab_size: int
    # Differs between any two tokenizers.
    identity: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.vocab_size - 1)

    def tokens_of(self, pieces: Iterator[str]) -> Iterator[bytes]:
        while several := list(itertools.islice(pieces, PIECES_AT_ONCE)):
            yield self.encode(several).astype(self.dtype).tobytes()


class Corpus:
    """The last tenth of the tokens is held out."""

    def __init__(self, memory: bytes | mmap.mmap, dtype: np.dtype[Any]) -> None:
        size, digest = TRAILER.unpack(memory[-TRAILER.size :])
        tokens = np.frombuffer(memory, dtype, size // dtype.itemsize)
        self.train, self.held_out = np.split(tokens, [len(tokens) * 9 // 10])
        self.digest: str = digest.hex()
        self._memory = memory

    def check_length(self, context: int) -> None:
        for name, part in (("training part", self.train), ("held-out tenth", self.held_out)):
            if len(part) <= context:
                raise ArgumentError(
                    f"too little text: a context of {context} needs {context + 1} tokens in the "
                    f"{name}, found {len(part)} (of {len(self.train) + len(self.held_out)} in "
                    f"all); give {10 * context + 1} tokens or more, or lower --context"
                )

    def window(self, part: Tokens, start: int, length: int) -> Tokens:
        tokens = part[start : start + length]
        if len(self._memory) > MOST_RESIDENT_BYTES and hasattr(self._memory, "madvise"):
            tokens = tokens.copy()
            self._memory.madvise(mmap.MADV_DONTNEED)
        return tokens


def from_text(whole: str, encoder: Encoder) -> Corpus:
    return Corpus(b"".join(_with_trailer(encoder.tokens_of(iter([whole])))), encoder.dtype)


def from_files(paths: Sequence[Path], encoding: str, encoder: Encoder) -> Corpus:
    """The cache holds one file for a list of paths and a tokenizer, made again when they change."""
    facts = [_facts(path) for path in paths]
    source = _hash([path.resolve() for path in paths], encoding, encoder.identity)
    cached = files.cache_folder() / "corpora" / source / f"{_hash(facts)}.tokens"
    if not _is_whole(cached):
        pieces = text.join(text.read_text(path, encoding) for path in paths)
        with files.replacing(cached) as draft, draft.open("wb") as file:
            file.writelines(_with_trailer(encoder.tokens_of(pieces)))
        for stale in set(cached.parent.glob("*.tokens")) - {cached}:
            stale.unlink(missing_ok=True)
    with files.explained("read", cached), cached.open("rb") as stored:
        return Corpus(mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ), encoder.dtype)


def _facts(path: Path) -> tuple[int, ...]:
    with files.explained("read", path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def _with_trailer(blocks: Iterator[bytes]) -> Iterator[bytes]:
    digest, size = hashlib.sha256(), 0
    for block in blocks:
        digest.update(block)
        size += len(block)
        yield block
    yield TRAILER.pack(size, digest.digest())


def _is_whole(cached: Path) -> bool:
    if not cached.exists() or (size := cached.stat().st_size - TRAILER.size) < 0:
        return False
    with cached.open("rb") as file:
        file.seek(size)
        return bool(TRAILER.unpack(file.read())[0] == size)
