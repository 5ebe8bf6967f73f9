"""Time our training step beside PyTorch eager, torch.compile and JAX."""

import argparse
import math
import sys
from importlib import metadata

from benchmarks.contestant import OURS, Contestant, take_turns
from benchmarks.workloads import WORKLOADS
from minitorch_ut.backends import get_backend

# The module and the mode of each.
CONTESTANTS = {
    OURS: ("ours", "captured"),
    "uncaptured": ("ours", "uncaptured"),
    "one-rank": ("ours", "one-rank"),
    "unfused": ("ours", "unfused"),
    "deterministic": ("ours", "deterministic"),
    "own-gpt": ("ours", "own-gpt"),
    "torch-eager": ("torch_peer", "eager"),
    "torch-compile": ("torch_peer", "compile"),
    "jax": ("jax_peer", "jit"),
    "torch-tuned": ("torch_peer", "onednn"),
    "jax-tuned": ("jax_peer", "jit"),
}
PEERS = ["torch-eager", "torch-compile", "jax"]
# They run on PyTorch's MPS device. JAX has no Metal back end of its own.
METAL_PEERS = PEERS[:2]
TUNED_PEERS = ["torch-tuned", "jax-tuned"]
# With these, glibc keeps freed memory, so that no step pays for page faults.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}
DEFAULT_WORKLOADS = {
    "cpu": ["tiny", "small-4", "mlp", "cnn"],
    "metal": ["tiny", "small", "mlp", "cnn"],
    "cuda": [name for name in WORKLOADS if name != "small-4"],
}
WARM_UP_STEPS = 9
# Everyone starts from weights of one distribution, so their early losses must be this close.
LOSS_TOLERANCE = 0.02


class Learner(Contestant):
    def __init__(self, name: str, workload: str, device: str) -> None:
        variables = TUNED_MALLOC if name in TUNED_PEERS else {}
        super().__init__(name, *CONTESTANTS[name], workload, device, **variables)
        self.first_loss = self.result
        self.run(WARM_UP_STEPS)
        self.early_loss = self.result

    def learned_like(self, ours: "Learner") -> bool:
        """A run whose values are NaN or zero is faster, and must not count."""
        close = math.isclose(self.early_loss, ours.early_loss, rel_tol=LOSS_TOLERANCE)
        return close and 0 <= self.result < self.early_loss < self.first_loss


def compare(workload: str, names: list[str], device: str, turns: int) -> bool:
    everyone = [Learner(name, workload, device) for name in names]
    ours = everyone[0]
    take_turns(everyone, turns)
    for each in everyone:
        print(
            f"| {workload} | {each.name} | {each.milliseconds:.3f} | {each.ratio_to(ours)} "
            f"| {each.start_up:.1f} | {each.peak >> 20:,} "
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
    tuned = TUNED_PEERS if (backend.device, sys.platform) == ("cpu", "linux") else []
    if options.against is None:
        options.against = METAL_PEERS if backend.device == "metal" else PEERS + tuned
    if not tuned and set(options.against) & set(TUNED_PEERS):
        parser.error("the tuned peers run only on the CPU, on Linux")

    libraries = sorted({name.partition("-")[0] for name in options.against} & {"jax", "torch"})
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
        against = [] if workload == "gpt2-50257" else options.against
        passed &= compare(workload, [OURS, *against], backend.device, options.turns)
    if not passed:
        sys.exit("a loss was wrong, so these times do not count")


if __name__ == "__main__":
    main()
