"""Contestants, each in a process of its own, and the turns that they take."""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.worker import MARK

OURS = "minitorch_ut"
# A turn is as many steps as ours takes in this time.
SECONDS_PER_TURN = 0.15
# Seconds. A peer can take minutes to compile a large model on a few cores.
PATIENCE = 1800
# Where everyone keeps what they compile.
CACHES = "XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"
CACHES += "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"


def caches_in(folder: Path) -> dict[str, str]:
    """The environment variables that move every cache of kernels there."""
    return {name: str(folder / name) for name in CACHES}


def ratio_text(times: list[float], base_times: list[float]) -> str:
    """The median over turns, and the quartiles."""
    ratios = [each / base for each, base in zip(times, base_times, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


class Contestant:
    """`arguments` and environment `variables` go to the worker. `result` is the latest step's.

    If the worker dies, its error is printed, `failed` is set, and every later run gives NaN. One
    that takes more than `patience` seconds over a run is killed, and so fails too.
    """

    def __init__(
        self, name: str, *arguments: str, patience: float = PATIENCE, **variables: str
    ) -> None:
        self.name, self.patience, self.peak, self.turns = name, patience, 0, []
        self.arguments, self.failed, self.result = arguments, False, math.nan
        self.errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # JAX would otherwise take most of the GPU from the others.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
        self.started = time.perf_counter()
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
        self.start_up = time.perf_counter() - self.started

    def run(self, steps: int) -> float:
        """Seconds for each step."""
        if self.failed:
            return math.nan
        asked_at, watchdog = time.perf_counter(), threading.Timer(self.patience, self.process.kill)
        watchdog.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                print(steps, file=self.process.stdin, flush=True)
            for line in self.process.stdout:
                if line.startswith(MARK):
                    reply = json.loads(line.removeprefix(MARK))
                    self.result, self.peak = reply["result"], max(self.peak, reply["peak"])
                    return reply["seconds"]
            self.failed, cause = True, f"ended with status {self.process.wait()}"
        finally:
            watchdog.cancel()
        if time.perf_counter() - asked_at >= self.patience:
            cause = f"gave no answer in {self.patience:g} s"
        self.errors.seek(0)
        heading = f"{self.name} ({' '.join(self.arguments)}) {cause}"
        print(f"{heading}:\n{self.errors.read()[-3000:]}", file=sys.stderr, flush=True)
        return math.nan

    def stop(self) -> None:
        self.process.communicate()
        self.errors.close()

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.turns) * 1e3

    def ratio_to(self, ours: "Contestant") -> str:
        return ratio_text(self.turns, ours.turns)


def turn_count(text: str) -> int:
    """The type of `--turns`."""
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"a ratio's quartiles need 2 or more turns, got {text!r}")
    return int(text)


def take_turns(everyone: list[Contestant], turns: int) -> None:
    """So that a noisy machine slows all alike. Ours is the first; all are stopped afterwards."""
    paces = {each: each.run(2) for each in everyone}
    paces = {each: pace for each, pace in paces.items() if not each.failed}
    first_pace = next(iter(paces.values()), SECONDS_PER_TURN)
    steps = max(1, round(SECONDS_PER_TURN / first_pace))
    for _ in range(turns):
        for each, pace in paces.items():
            # Lets the last one's spinning threads go to sleep.
            time.sleep(0.1)
            # The very slow take fewer steps, or they would take all the time.
            each.turns.append(each.run(max(1, round(steps * min(1, 3 * first_pace / pace)))))
    # Together, because a peer takes seconds to exit.
    with ThreadPoolExecutor(len(everyone)) as pool:
        list(pool.map(Contestant.stop, everyone))
