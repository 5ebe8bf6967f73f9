"""Text as tokens: made once, kept in a cache file, and read from it through a memory map."""

import hashlib
import mmap
import os
import struct
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from minitorch_ut import files
from minitorch_ut.errors import ArgumentError, Error, FileError
from minitorch_ut.training import sources, stitching, text
from minitorch_ut.training.stitching import Tokens

# How files become tokens. A run keeps the version that it began with, and so its tokens. Version 1
# reads a file as often as it is listed, takes any NULs, and encodes each piece by itself.
TEXT_VERSION = 2
# A cache file is the tokens, and then their length in bytes and their SHA-256.
TRAILER = struct.Struct("<Q32s")
CHECKED_AT_ONCE = 1 << 20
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

    def tokens_of(self, piece: str) -> Tokens:
        return self.encode([piece]).astype(self.dtype, copy=False)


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
    return Corpus(b"".join(_with_trailer([encoder.tokens_of(whole)])), encoder.dtype)


def from_files(
    given: Sequence[Path], encoding: str, encoder: Encoder, version: int = TEXT_VERSION
) -> Corpus:
    """From files and folders. Their tokens are cached, and made again when they change."""
    paths = sources.list_files(given, keeps_repeats=version == 1)

    def blocks() -> Iterator[bytes]:
        read = text.read_text if version == 1 else text.read_checked_text
        pieces = text.join(read(path, encoding) for path in paths)
        if version == 1:
            return _with_trailer(map(encoder.tokens_of, pieces))
        return _with_trailer(stitching.encode_whole(pieces, encoder.tokens_of))

    # Nothing tells whether a pipe will give the same text again.
    if can_read_again := all(path.is_file() for path in paths):
        source = _hash([path.resolve() for path in paths], encoding, encoder.identity)
        name = _hash([_facts(path) for path in paths]) + ("" if version == 1 else f"-{version}")
        cached = files.cache_folder() / "corpora" / source / f"{name}.tokens"
        try:
            return Corpus(_cached(cached, blocks), encoder.dtype)
        except files.WriteError as error:
            cure = "to keep them, set XDG_CACHE_HOME to a folder with room"
            warnings.warn(f"the tokens are not cached ({error}); {cure}", stacklevel=1)
    return Corpus(_uncached(blocks, can_read_again), encoder.dtype)


def _cached(path: Path, blocks: Callable[[], Iterator[bytes]]) -> mmap.mmap:
    with suppress(OSError), path.open("rb") as file:
        if _is_whole(file):
            return _mapped(file)
    with files.replacing(path) as draft, draft.open("wb") as new:
        new.writelines(blocks())
    with suppress(OSError):
        for stale in set(path.parent.glob("*.tokens")) - {path}:
            stale.unlink()
    with files.explained("read", path, files.WriteError), path.open("rb") as file:
        return _mapped(file)


def _uncached(blocks: Callable[[], Iterator[bytes]], can_read_again: bool) -> bytes | mmap.mmap:
    """In a file with no name, which ends with the process; or with no room for one, in memory."""
    has_begun = False
    try:
        with tempfile.TemporaryFile() as file:
            has_begun = True
            file.writelines(blocks())
            file.flush()
            return _mapped(file)
    except Error:
        raise
    except OSError as error:
        if has_begun and not can_read_again:
            cure = "set TMPDIR to a folder with room"
            raise FileError(f"cannot keep the tokens of a pipe ({error}); {cure}") from None
    return b"".join(blocks())


def _mapped(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _facts(path: Path) -> tuple[int, ...]:
    with files.explained("read", path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hash(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:24]


def _with_trailer(blocks: Iterable[Tokens]) -> Iterator[bytes]:
    digest, size = hashlib.sha256(), 0
    for block in map(np.ndarray.tobytes, blocks):
        digest.update(block)
        size += len(block)
        yield block
    yield TRAILER.pack(size, digest.digest())


def _is_whole(file: IO[bytes]) -> bool:
    digest, size = hashlib.sha256(), os.fstat(file.fileno()).st_size - TRAILER.size
    for start in range(0, size, CHECKED_AT_ONCE):
        digest.update(file.read(min(CHECKED_AT_ONCE, size - start)))
    return size >= 0 and file.read() == TRAILER.pack(size, digest.digest())
