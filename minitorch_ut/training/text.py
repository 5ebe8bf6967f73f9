"""Text files, read a piece at a time, so that their size does not matter."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from minitorch_ut import files
from minitorch_ut.errors import ArgumentError, FileError

PIECE_BYTES = 1 << 16
# Up to the last space between two words, or else the last line's end: no token spans either.
CUTS = re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL)


def list_files(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for all the files beneath it that are not hidden, in order of name."""
    listed = []
    for path in paths:
        if path.is_dir():
            with files.explained("read", path):
                found = list(_beneath(path))
            if not found:
                raise FileError(f"{path} holds no files")
            listed += found
        else:
            listed.append(path)
    return listed


def _beneath(folder: Path) -> Iterator[Path]:
    for path in sorted(x for x in folder.iterdir() if not x.name.startswith(".")):
        yield from _beneath(path) if path.is_dir() else [path]


def read_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Without its byte-order mark, and with every line ending as a newline."""
    offset, at_start = 0, True
    try:
        # `open` checks that it is an encoding of text, which `codecs` would not.
        with files.explained("read", path), path.open(encoding=encoding) as file:
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
            while True:
                raw = bytes(file.buffer.read(PIECE_BYTES))
                offset += len(raw)
                text = decoder.decode(raw, final=not raw)
                yield text.removeprefix("\N{BYTE ORDER MARK}") if at_start else text
                at_start = False
                if not raw:
                    return
    except UnicodeDecodeError as error:
        unread = bytes(error.object)[error.start :]
        raise FileError(
            f"{path} is not {encoding} text (byte 0x{unread[0]:02X} at offset "
            f"{offset - len(unread)}); save it as UTF-8, or pass --encoding"
        ) from None
    except (LookupError, UnicodeError) as error:
        raise ArgumentError(f"cannot read {path} with --encoding {encoding}: {error}") from None


def join(texts: Iterable[Iterable[str]]) -> Iterator[str]:
    """The texts in order, each starting on a new line, in pieces that end between tokens."""
    held = ""
    for text in texts:
        if held and not held.endswith("\n"):
            held += "\n"
        for piece in text:
            held += piece
            if len(held) > PIECE_BYTES:
                ends = (match.end() for cut in CUTS if (match := cut.match(held)))
                end = next(ends, len(held) - 1)
                yield held[:end]
                held = held[end:]
    yield held


def python_reference() -> str:
    """The language reference that ships with Python."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))
