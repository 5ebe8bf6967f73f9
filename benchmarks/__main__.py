"""Time our training step beside PyTorch eager, torch.compile and JAX."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from benchmarks.worker import MARK
from benchmarks.workloads import WORKLOADS
from minitorch_ut.backends import get_backend

OURS = "minitorch_ut"
# The module and the mode of each.
CONTESTANTS = {
    OURS: ("ours", "captured"),
    "uncaptured": ("ours", "uncaptured"),
    "torch-eager": ("torch_peer", "eager"),
    "torch-compile": ("torch_peer", "compile"),
    "jax": ("jax_peer", "jit"),
}
PEERS = ["torch-eager", "torch-compile", "jax"]
# They run on PyTorch's MPS device. JAX has no Metal back end of its own.
METAL_PEERS = PEERS[:2]
DEFAULT_WORKLOADS = {"cpu": ["tiny"], "metal": ["tiny", "small"], "cuda": list(WORKLOADS)}
WARM_UP_STEPS = 9
# A turn is as many steps as ours takes in this time.
SECONDS_PER_TURN = 0.15
# Everyone starts from weights of one distribution, so their early losses must be this close.
LOSS_TOLERANCE = 0.02


class Contestant:
    def __init__(self, name: str, workload: str, device: str) -> None:
        self.name, self.workload, self.peak, self.turns = name, workload, 0, []
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # JAX would otherwise take most of the GPU from the others.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        started = time.perf_counter()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", *CONTESTANTS[name], workload, device],
            cwd=Path(__file__).parent.parent,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )
        self.run(1)
        self.start_up, self.first_loss = time.perf_counter() - started, self.loss
        self.run(WARM_UP_STEPS)
        self.early_loss = self.loss

    def run(self, steps: int) -> float:
        """Seconds for each step."""
        print(steps, file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith(MARK):
                result = json.loads(line.removeprefix(MARK))
                self.loss, self.peak = result["loss"], max(self.peak, result["peak"])
                return result["seconds"]
        self.errors.seek(0)
        sys.exit(f"{self.name} failed on {self.workload}:\n{self.errors.read()[-2000:]}")

    def stop(self) -> None:
        self.process.communicate()
        self.errors.close()

    def learned_like(self, ours: "Contestant") -> bool:
        """A run whose values are NaN or zero is faster, and must not count."""
        close = math.isclose(self.early_loss, ours.early_loss, rel_tol=LOSS_TOLERANCE)
        return close and 0 <= self.loss < self.early_loss < self.first_loss


def compare(workload: str, names: list[str], device: str, turns: int) -> bool:
    """Everyone starts alone, and then they take turns, so that a noisy machine slows all alike."""
    everyone = [Contestant(name, workload, device) for name in names]
    ours = everyone[0]
    paces = [each.run(2) for each in everyone]
    steps = max(2, round(SECONDS_PER_TURN / paces[0]))
    for _ in range(turns):
        for each in everyone:
            # Lets the last one's spinning threads go to sleep.
            time.sleep(0.1)
            each.turns.append(each.run(steps))
    for each in everyone:
        each.stop()
        ratios = [theirs / own for theirs, own in zip(each.turns, ours.turns, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"| {workload} | {each.name} | {statistics.median(each.turns) * 1e3:.3f} "
            f"| {middle:.2f} ({low:.2f}-{high:.2f}) | {each.start_up:.1f} | {each.peak >> 20:,} "
            f"| {each.early_loss:.3f}{'' if each.learned_like(ours) else ' WRONG'} |",
            flush=True,
        )
    return all(each.learned_like(ours) for each in everyone)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "metal"), default="auto")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: what suits the device"
    )
    parser.add_argument("--against", nargs="*", choices=list(CONTESTANTS)[1:])
    parser.add_argument("--turns", type=int, choices=range(2, 1000), metavar="N", default=15)
    options = parser.parse_args()
    backend = get_backend(options.device)
    if options.against is None:
        options.against = METAL_PEERS if backend.device == "metal" else PEERS

    libraries = sorted({name.partition("-")[0] for name in options.against if name in PEERS})
    try:
        versions = [f"{name} {metadata.version(name)}" for name in libraries]
    except metadata.PackageNotFoundError as error:
        parser.error(f"{error}; `make benchmark` installs the peers")
    print(backend.hardware(), *versions, sep=", ", end="\n\n")
    print("| workload | | ms a step | times ours (quartiles) | start-up, s | peak MiB | loss 10 |")
    print("| --- | --- | --- | --- | --- | --- | --- |", flush=True)
    passed = True
    for workload in options.workloads or DEFAULT_WORKLOADS[backend.device]:
        # The ragged vocabulary is a test of our padding; the peers get the size that suits them.
        against = [] if WORKLOADS[workload].vocab_size % 8 else options.against
        passed &= compare(workload, [OURS, *against], backend.device, options.turns)
    if not passed:
        sys.exit("a loss was wrong, so these times do not count")


main()
