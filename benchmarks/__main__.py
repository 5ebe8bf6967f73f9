"""Time our training step beside PyTorch eager, torch.compile and JAX."""

import argparse
import functools
import math
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from benchmarks.contestant import PATIENCE, Contestant, caches_in, take_turns, turn_count
from benchmarks.lineup import CONTESTANTS, TUNED_PEERS, lineup
from benchmarks.workloads import WORKLOADS
from minitorch_ut.backends import get_backend

# With these, glibc keeps freed memory, so that no step pays for page faults.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}
# Each torch.compile would otherwise start a process for every core.
SHARED_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "4"}
WARM_UP_STEPS = 10
# Everyone starts from weights of one distribution, so their early losses must be this close.
LOSS_TOLERANCE = 0.02
COLUMNS = "workload", "", "ms a step", "times ours (quartiles)"
COLUMNS += "start-up, s", "first replay, s", "peak MiB", "loss 10"


class Learner(Contestant):
    """A contestant that trains. It has taken its warm-up steps by the time it is made."""

    def __init__(
        self, name: str, workload: str, device: str, patience: float, **variables: str
    ) -> None:
        entry = CONTESTANTS[name]
        self.workload, self.is_peer = entry.runs_instead or workload, entry.module != "ours"
        variables |= TUNED_MALLOC if name in TUNED_PEERS else {}
        arguments = entry.module, entry.mode, self.workload, device
        super().__init__(name, *arguments, patience=patience, **variables)
        self.first_loss = self.result
        # Our captured step is traced at its first call, and replayed from the second on.
        self.replays = not self.is_peer and entry.mode != "uncaptured"
        self.run(1)
        self.to_first_replay = time.perf_counter() - self.started
        self.run(WARM_UP_STEPS - 2)
        self.early_loss = self.result

    def learned_like(self, ours: "Learner") -> bool:
        """A run whose values are NaN or zero is faster, and must not count."""
        comparable = self.workload == ours.workload and not ours.failed
        close = math.isclose(self.early_loss, ours.early_loss, rel_tol=LOSS_TOLERANCE)
        fell = 0 <= self.result < self.early_loss < self.first_loss
        return not self.failed and fell and (close or not comparable)


Start = Callable[..., Learner]
Started = Iterator[tuple[str, list[Learner]]]


def start_one_at_a_time(names: dict[str, list[str]], start: Start, cold: bool) -> Started:
    """If `cold`, each contestant of each workload has empty caches of its own."""
    for workload in names:
        with tempfile.TemporaryDirectory() as folder:
            caches = {x: caches_in(Path(folder, x)) if cold else {} for x in names[workload]}
            yield workload, [start(name, workload, **caches[name]) for name in names[workload]]


def start_side_by_side(names: dict[str, list[str]], start: Start) -> Started:
    """It gives the first workload only when everyone has warmed up, and so is idle."""

    def warm_up(name: str, workload: str) -> Learner:
        learner = start(name, workload, **SHARED_CORES)
        if not learner.failed:
            seconds = time.perf_counter() - learner.started
            print(f"{name} is ready for {workload} after {seconds:.0f} s", file=sys.stderr)
        return learner

    with ThreadPoolExecutor(sum(map(len, names.values()))) as pool:
        futures = {x: [pool.submit(warm_up, name, x) for name in names[x]] for x in names}
    for workload in names:
        yield workload, [future.result() for future in futures[workload]]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells + ("",) * (len(COLUMNS) - len(cells))), "|", flush=True)


def report(workload: str, everyone: list[Learner], with_start_up: bool) -> bool:
    """Prints a row for each, and one for the best peer. Says whether all the times count."""
    ours = everyone[0]
    for each in everyone:
        if each.failed:
            print_row(workload, each.name, "FAILED")
            continue
        print_row(
            workload,
            each.name,
            f"{each.milliseconds:.3f}",
            "" if ours.failed else each.ratio_to(ours),
            f"{each.start_up:.1f}" if with_start_up else "",
            f"{each.to_first_replay:.1f}" if with_start_up and each.replays else "",
            f"{each.peak >> 20:,}",
            f"{each.early_loss:.3f}{'' if each.learned_like(ours) else ' WRONG'}",
        )
    peers = [each for each in everyone if each.is_peer]
    counted = [each for each in peers if each.learned_like(ours)]
    if counted and ours.learned_like(ours):
        best = min(counted, key=lambda each: each.milliseconds)
        caveat = "" if counted == peers else " that counts"
        label = f"**our speed over the best peer{caveat}, {best.name}**"
        print_row(workload, label, "", f"**{best.ratio_to(ours)}**")
    return all(each.learned_like(ours) for each in everyone)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "metal"), default="auto")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, help="default: what suits the device"
    )
    parser.add_argument(
        "--against",
        nargs="*",
        choices=list(CONTESTANTS)[1:],
        help="with no names, ours runs alone; default: the device's peers, "
        "and llama-tiny beside own-tiny",
    )
    parser.add_argument("--turns", type=turn_count, metavar="N", default=15)
    starting = parser.add_mutually_exclusive_group()
    starting.add_argument(
        "--side-by-side",
        action="store_true",
        help="warm up every contestant of every workload at once, and then time them one at a "
        "time; they need memory together and tune their kernels on a shared device, and start-up "
        "is not reported",
    )
    starting.add_argument(
        "--cold", action="store_true", help="start each contestant with empty kernel caches"
    )
    parser.add_argument(
        "--patience",
        type=float,
        default=PATIENCE,
        metavar="SECONDS",
        help="go on without a contestant that is silent for so long (default: %(default)s)",
    )
    options = parser.parse_args()
    if not 0 < options.patience <= threading.TIMEOUT_MAX:
        parser.error(f"--patience must be a positive number of seconds, got {options.patience}")
    backend = get_backend(options.device)
    try:
        names = lineup(options.workloads, options.against, backend.device, sys.platform == "linux")
    except ValueError as error:
        parser.error(str(error))

    libraries = {name.partition("-")[0] for each in names.values() for name in each}
    try:
        versions = [f"{x} {metadata.version(x)}" for x in ("jax", "torch") if x in libraries]
    except metadata.PackageNotFoundError as error:
        parser.error(f"{error}; `make benchmark` installs the peers")
    print(backend.hardware(), *versions, sep=", ", end="\n\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    start = functools.partial(Learner, device=backend.device, patience=options.patience)
    if options.side_by_side:
        started = start_side_by_side(names, start)
    else:
        started = start_one_at_a_time(names, start, options.cold)
    passed = True
    for workload, everyone in started:
        take_turns(everyone, options.turns)
        passed &= report(workload, everyone, with_start_up=not options.side_by_side)
    if not passed:
        sys.exit("a contestant failed or its loss was wrong, so its times do not count")


if __name__ == "__main__":
    main()
