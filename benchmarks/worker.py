"""One contestant in a process of its own. It reads counts, and times that many steps."""

import importlib
import json
import resource
import sys
import time

from benchmarks.workloads import WORKLOADS

# Starts each line of results, to tell it from what a library prints.
MARK = "result "


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def main(module: str, mode: str, workload: str, device: str) -> None:
    build = importlib.import_module(f"benchmarks.{module}").build
    runner = build(WORKLOADS.get(workload, workload), device, mode)
    for line in sys.stdin:
        count, started = int(line), time.perf_counter()
        for _ in range(count):
            result = runner.step()
        result = runner.read(result)
        seconds = (time.perf_counter() - started) / count
        peak = peak_resident_bytes() if device == "cpu" else runner.peak_bytes()
        print(MARK + json.dumps({"seconds": seconds, "result": result, "peak": peak}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
