"""Writing files so that a crash or a full disk leaves the old one whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minitorch_ut.errors import Error, FileError

# Ends the name of the hidden folder in which a file is written. A killed process leaves one.
UNFINISHED = ".unfinished"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "minitorch_ut")


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Words an error of the system as "cannot `action` `path`"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise FileError(f"cannot {action} {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` once it is all on the disk."""
    with explained("write", path):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(UNFINISHED, ".", target.parent) as folder:
            draft = Path(folder, target.name)
            draft.touch()
            # A library may swap in a private file of its own.
            mode = (target if target.is_file() else draft).stat().st_mode
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


def remove_unfinished(folder: Path) -> None:
    for leftover in folder.glob(f".*{UNFINISHED}"):
        shutil.rmtree(leftover, ignore_errors=True)
