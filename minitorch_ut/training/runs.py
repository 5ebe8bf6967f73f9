"""A run's folder: its checkpoints, its metrics and its loss curve."""

import json
import os
import secrets
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minitorch_ut import files
from minitorch_ut.core import checkpoint
from minitorch_ut.core.checkpoint import BEST, CURVE, LATEST, METRICS, RUN_FILES
from minitorch_ut.errors import FileError
from minitorch_ut.training import curve
from minitorch_ut.training.loop import Metrics, Trainer

SECONDS_BETWEEN_CURVES = 60


def new_folder() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def names_taken(folder: Path) -> list[str]:
    """Of the files that a run there would replace."""
    return [name for name in RUN_FILES if os.path.lexists(folder / name)]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it until this process ends or leaves."""
    with files.explained("write in", folder):
        folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"another process is training in {folder}") from None
        except OSError:
            pass  # Some network file systems have no locks.
        files.remove_unfinished(folder, RUN_FILES)
        yield
    finally:
        os.close(descriptor)


class Run:
    """`notes` go into every checkpoint, beside the trainer's own."""

    def __init__(self, folder: Path, trainer: Trainer, notes: dict[str, Any]) -> None:
        self.folder, self.trainer, self.notes = folder, trainer, notes
        self._drawn_at = time.monotonic()

    def begin(self) -> None:
        """An earlier run's files go only once this one's first checkpoint is on the disk."""
        self.save()
        for name in (BEST, CURVE):
            (self.folder / name).unlink(missing_ok=True)
        self.rewrite_metrics()

    def rewrite_metrics(self) -> None:
        """From the checkpoint's history, which a kill may have left the file short of."""
        files.write_text(self.folder / METRICS, "".join(map(_line, self.trainer.history)))

    def save(self, name: str = LATEST) -> None:
        tensors, notes = self.trainer.state()
        checkpoint.write(self.folder / name, tensors, self.notes | notes)

    def record(self, metrics: Metrics) -> None:
        # The best goes first: a resumed run would not come back to write it.
        if metrics is self.trainer.best:
            self.save(BEST)
            with files.replacing(self.folder / LATEST) as draft:
                shutil.copyfile(self.folder / BEST, draft)
        else:
            self.save()
        path = self.folder / METRICS
        with files.explained("write", path), path.open("a", encoding="utf-8") as file:
            file.write(_line(metrics))
        if time.monotonic() - self._drawn_at > SECONDS_BETWEEN_CURVES:
            self.draw()

    def draw(self) -> None:
        if self.trainer.history and curve.can_draw():
            try:
                curve.draw(self.trainer.history, self.folder / CURVE)
            except OSError as error:
                # matplotlib does not start without a folder that it can write in.
                warnings.warn(f"the loss curve was not drawn: {error}", stacklevel=1)
        self._drawn_at = time.monotonic()


def _line(metrics: Metrics) -> str:
    return json.dumps(metrics._asdict()) + "\n"
