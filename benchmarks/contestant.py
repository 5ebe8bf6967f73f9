"""Contestants, each in a process of its own, and the turns that they take."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.worker import MARK

OURS = "minitorch_ut"
# A turn is as many steps as ours takes in this time.
SECONDS_PER_TURN = 0.15


class Contestant:
    """`arguments` and environment `variables` go to the worker. `result` is the latest step's."""

    def __init__(self, name: str, *arguments: str, **variables: str) -> None:
        self.name, self.peak, self.turns = name, 0, []
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # JAX would otherwise take most of the GPU from the others.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", *arguments],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )
        self.run(1)
        self.start_up = time.perf_counter() - started

    def run(self, steps: int) -> float:
        """Seconds for each step."""
        print(steps, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(MARK):
                reply = json.loads(line.removeprefix(MARK))
                self.result, self.peak = reply["result"], max(self.peak, reply["peak"])
                return reply["seconds"]
        self.errors.seek(0)
        sys.exit(f"{self.name} failed:\n{self.errors.read()[-2000:]}")

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.turns) * 1e3

    def ratio_to(self, ours: "Contestant") -> str:
        """The median over turns, and the quartiles."""
        ratios = [theirs / own for theirs, own in zip(self.turns, ours.turns, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def take_turns(everyone: list[Contestant], turns: int) -> None:
    """So that a noisy machine slows all alike. Ours is the first; all are stopped afterwards."""
    paces = [each.run(2) for each in everyone]
    steps = max(1, round(SECONDS_PER_TURN / paces[0]))
    for _ in range(turns):
        for each, pace in zip(everyone, paces, strict=True):
            # Lets the last one's spinning threads go to sleep.
            time.sleep(0.1)
            # The very slow take fewer steps, or they would take all the time.
            each.turns.append(each.run(max(1, round(steps * min(1, 3 * paces[0] / pace)))))
    for each in everyone:
        each.process.communicate()
        each.errors.close()
