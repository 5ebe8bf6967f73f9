"""Stopping between two steps when Ctrl-C or SIGTERM comes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Interrupted(Exception):  # noqa: N818
    """A signal has come. The trainer is between two steps, and can be saved."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Gives a list of the signals that come meanwhile. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    before = {x: signal.signal(x, handle) for x in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
