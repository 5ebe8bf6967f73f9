"""Writing files so that a crash or a full disk leaves the old one whole."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minitorch_ut.errors import Error, FileError

# Ends the name of the hidden folder in which a file is written. A killed process leaves one.
UNFINISHED = ".unfinished"


class WriteError(FileError):
    """A file that `replacing` could not write, as opposed to a fault in what it was made from."""


def cache_folder() -> Path:
    """It may be impossible to write there, and certainly is for a user who has no home."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "minitorch_ut")
    except RuntimeError:
        return Path(os.devnull, "minitorch_ut")


@contextmanager
def explained(action: str, path: Path, kind: type[FileError] = FileError) -> Iterator[None]:
    """Words an error of the system as "cannot `action` `path`"."""
    try:
        yield
    except OSError as error:
        if isinstance(error, Error):
            raise
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path, syncs: bool = True) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path`.

    With `syncs`, it does so only once it is all on the disk.
    """
    with explained("write", path, WriteError):
        target = Path(os.path.realpath(path))
        if os.path.lexists(target) and not target.is_file():
            raise WriteError(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(UNFINISHED, ".", target.parent) as folder:
            draft = Path(folder, target.name)
            draft.touch()
            # A library may swap in a private file of its own.
            mode = (target if target.is_file() else draft).stat().st_mode
            yield draft
            if syncs:
                with draft.open("rb+") as file:
                    os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")


def remove_unfinished(folder: Path, names: Collection[str]) -> None:
    """What killed processes left as they wrote files of these names, and nothing else."""
    for leftover in folder.glob(f".*{UNFINISHED}"):
        with suppress(OSError):
            # safetensors writes a file of its own beside the draft.
            if all(x in names or x.startswith(".tmp") for x in os.listdir(leftover)):
                shutil.rmtree(leftover)
