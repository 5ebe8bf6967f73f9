"""Where our step's time goes: the listing of `mt.explain`, added up by kind of kernel."""

import argparse
from collections import defaultdict

import minitorch_ut as mt
from benchmarks import ours
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "metal"), default="auto")
    options = parser.parse_args()
    print("| workload | kernel | launches | MB | microseconds a step |\n" + "| --- " * 5 + "|")
    for name in options.workloads:
        step = ours.build(WORKLOADS[name], options.device, "captured").step
        step()
        kinds = defaultdict(list)
        for kernel in mt.explain(step).kernels:
            kinds[kernel.name.partition(":")[0].partition(" +")[0]].append(kernel)
        for kind, kernels in kinds.items():
            moved, seconds = sum(x.bytes for x in kernels), sum(x.seconds for x in kernels)
            print(f"| {name} | {kind} | {len(kernels)} | {moved / 1e6:.1f} | {seconds * 1e6:.1f} |")


if __name__ == "__main__":
    main()
