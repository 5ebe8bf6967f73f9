"""Time from process start to a good held-out loss on Tiny Shakespeare, beside PyTorch."""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.contestant import caches_in
from benchmarks.workloads import EVAL_EVERY, RACES
from minitorch_ut.backends import get_backend

RUNNERS = "fast", "classic", "torch-eager", "torch-compile"


def command(name: str, options: argparse.Namespace, seed: int, folder: str) -> list[object]:
    text, preset, device = options.text.resolve(), options.preset, options.device
    if name.startswith("torch"):
        return ["benchmarks.torch_training", text, preset, device, name.partition("-")[2], seed]
    flags = f"--recipe {name} --preset {preset} --device {device} --seed {seed} --overwrite "
    flags += f"--eval-every {EVAL_EVERY} --eval-batches {2**31} --sample-tokens 0"
    return ["minitorch_ut", "train", "--data", text, "--out", folder, *flags.split()]


def seconds_to_goal(arguments: list[object], goal: float, caches: Path) -> tuple[float, str]:
    """Infinite, if it never gets there; and its last evaluation."""
    started, last = time.perf_counter(), ""
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=Path(__file__).parent.parent,
            env=os.environ | caches_in(caches),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as process,
    ):
        for line in process.stdout:
            if found := re.match(r"step (\d+): .*held-out loss ([\d.]+)", line):
                last = f"{found[2]} at step {found[1]}"
                if float(found[2]) <= goal:
                    process.kill()
                    return time.perf_counter() - started, last
        if process.wait():
            errors.seek(0)
            sys.exit(errors.read()[-2000:])
    return math.inf, last


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("text", type=Path, help="input.txt of karpathy/char-rnn")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--preset", choices=RACES, default="tiny")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    options = parser.parse_args()
    goal = RACES[options.preset].goal
    print(f"{get_backend(options.device).hardware()}; the goal is {goal}\n")
    print("| | cold, s | warm median, s | each seed |\n| --- | --- | --- | --- |", flush=True)
    for name in options.runners:
        # The first run starts with empty caches, and warms them for the others.
        with tempfile.TemporaryDirectory() as folder:
            (cold, _), *runs = [
                seconds_to_goal(command(name, options, seed, f"{folder}/run"), goal, Path(folder))
                for seed in (0, 0, 1, 2)
            ]
        median = statistics.median(seconds for seconds, _ in runs)
        each = "; ".join(f"{seconds:.1f} s, {last}" for seconds, last in runs)
        print(f"| {name} | {cold:.1f} | {median:.1f} | {each} |", flush=True)


if __name__ == "__main__":
    main()
