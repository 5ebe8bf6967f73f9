"""Files of compiled code. One that is missing, stale, damaged or unwritable costs only time.

A file holds its content, and then a SHA-256 of that content and of its `identity`: everything
that the content was made from.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from minitorch_ut.files import cache_folder, replacing

CHECKSUM_BYTES = 32


def _checksum(identity: bytes, content: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(identity).digest() + content).digest()


def read(path: Path, identity: bytes) -> bytes | None:
    """What `write` stored with this `identity`, or None if the file holds anything else."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
    return content if checksum == _checksum(identity, content) else None


def write(path: Path, identity: bytes, content: bytes) -> None:
    """Replaces the file in one step, or does nothing if that cannot be done."""
    # The checksum finds a file that a crash cut short, so there is no need to wait for the disk.
    with contextlib.suppress(OSError), replacing(path, syncs=False) as draft:
        draft.write_bytes(content + _checksum(identity, content))


def kernel_folder() -> Path:
    return cache_folder() / "kernels"


def cached(identity: bytes, suffix: str, make: Callable[[], bytes]) -> bytes:
    """The result of `make()`, kept in the user's cache folder under a hash of `identity`."""
    path = kernel_folder() / (hashlib.sha256(identity).hexdigest() + suffix)
    if (content := read(path, identity)) is None:
        write(path, identity, content := make())
    return content


def can_write_in(folder: Path) -> bool:
    """Makes the folder, if it is missing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
