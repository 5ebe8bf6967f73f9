"""Where our step's time goes on a GPU, kernel by kernel. It borrows PyTorch's profiler."""

import argparse
import re
from collections import defaultdict

from torch.profiler import ProfilerActivity, profile

from benchmarks import ours
from benchmarks.workloads import WORKLOADS

STEPS = 3
# By what its kernels' names contain.
LIBRARIES = {"nvjet": "cuBLASLt", "cublas": "cuBLASLt", "cutlass": "cuBLASLt", "cudnn": "cuDNN"}


def family_of(kernel: str) -> str:
    own = re.split(r"[<(]", kernel.removeprefix("void "))[0].strip()
    return next((name for part, name in LIBRARIES.items() if part in kernel), own)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    print("| workload | kernel | launches | microseconds a step |\n| --- | --- | --- | --- |")
    for name in parser.parse_args().workloads:
        step = ours.build(WORKLOADS[name], "cuda", "captured").step
        for _ in range(STEPS):
            float(step())
        with profile(activities=[ProfilerActivity.CUDA]) as record:
            float([step() for _ in range(STEPS)][-1])
        times = defaultdict(list)
        for event in record.events():
            if event.device_type.name == "CUDA":
                times[family_of(event.name)].append(event.device_time)
        for kernel, each in sorted(times.items(), key=lambda item: -sum(item[1])):
            print(f"| {name} | {kernel} | {len(each) / STEPS:.0f} | {sum(each) / STEPS:.1f} |")


if __name__ == "__main__":
    main()
