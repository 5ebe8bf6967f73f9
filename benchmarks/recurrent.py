"""Forward and backward of our LSTM and GRU beside PyTorch's, in turns, from equal weights."""

import argparse
import importlib
import json
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contestant import OURS, Contestant, take_turns, turn_count
from benchmarks.workloads import Runner

# Of a tensor's largest element: a few roundings of bfloat16, or long sums of float32.
TOLERANCES = {"bfloat16": 5e-2, "float32": 1e-3}
# Of each output and gradient, for the contestants to compare.
SAMPLES = 256
# CUDA graphs, ours and PyTorch's, are replayed by then.
WARM_UP_STEPS = 4


class Work(NamedTuple):
    kind: str
    dtype: str
    layers: int
    width: int
    length: int
    batch: int
    bidirectional: bool

    def module(self, library: Any, **options: Any) -> Any:
        sizes = self.width, self.width, self.layers
        return getattr(library, self.kind)(*sizes, bidirectional=self.bidirectional, **options)

    def weights(self, module: Any) -> dict[str, np.ndarray]:
        rng, bound = np.random.default_rng(0), self.width**-0.5
        return {name: rng.uniform(-bound, bound, x.shape) for name, x in module.named_parameters()}

    def data(self) -> list[np.ndarray]:
        """An input, and a gradient for its output."""
        rng, widths = np.random.default_rng(1), (self.width, self.width * (1 + self.bidirectional))
        return [rng.standard_normal((self.length, self.batch, n), np.float32) for n in widths]


def our_step(work: Work, device: str) -> tuple[Any, Callable[..., Any], list[Any]]:
    """The layer, its captured step after warming up, and that step's arguments."""
    mt = importlib.import_module("minitorch_ut")
    layer = work.module(mt.layers, returns="sequence")
    layer.load_state_dict(work.weights(layer))
    layer.to(device, work.dtype)
    given = [mt.tensor(x, work.dtype, device) for x in work.data()]
    step = mt.capture(layer)(lambda x, grad: (layer(x), layer.backward(grad)))
    for _ in range(WARM_UP_STEPS):
        step(*given)
    return layer, step, given


def ours(work: Work, device: str) -> tuple[Callable[[], Any], list[np.ndarray]]:
    """A step, and its output and gradients."""
    layer, step, given = our_step(work, device)
    layer.zero_grad()
    results = *step(*given), *(x.grad for x in layer.parameters())
    return lambda: step(*given), [x.numpy() for x in results]


def theirs(work: Work, device: str, in_a_graph: bool) -> tuple[Callable[[], Any], list[np.ndarray]]:
    torch = importlib.import_module("torch")
    torch.set_flush_denormal(True)
    if work.dtype == "float32":
        # Ours is exact too.
        torch.backends.cudnn.allow_tf32 = False
    module, dtype = work.module(torch.nn), getattr(torch, work.dtype)
    module.load_state_dict({name: torch.tensor(x) for name, x in work.weights(module).items()})
    module.to(device, dtype).flatten_parameters()
    x, grad = (torch.tensor(each).to(device, dtype) for each in work.data())
    x.requires_grad_()

    def step() -> Any:
        # Its gradients are then only written, while ours are added to.
        module.zero_grad()
        x.grad = None
        y = module(x)[0]
        y.backward(grad)
        return y.detach(), x.grad

    run = importlib.import_module("benchmarks.torch_peer").graphed(step) if in_a_graph else step
    for _ in range(WARM_UP_STEPS):
        run()
    results = *run(), *(each.grad for each in module.parameters())
    return run, [each.float().cpu().numpy() for each in results]


def build(described: str, device: str, mode: str) -> Runner:
    """For benchmarks/worker.py. Each turn's result is the same samples of an early step's."""
    work = Work(*json.loads(described))
    step, results = ours(work, device) if mode == OURS else theirs(work, device, mode == "graph")
    rng = np.random.default_rng(2)
    samples = [x.ravel()[rng.integers(x.size, size=SAMPLES)].tolist() for x in results]

    def read(latest: Any) -> list[list[float]]:
        # This waits for the device.
        latest[1][0, 0, 0].item()
        return samples

    return Runner(step, lambda: 0, read)


def entries(work: Work, device: str) -> list[tuple[str, str, Work]]:
    """Each contestant's name, mode and work."""
    name = f"nn.{work.kind}"
    listed = [(OURS, OURS, work), (name, "eager", work)]
    if device == "cuda":
        listed.append((f"{name}, CUDA graph", "graph", work))
        # PyTorch keeps float16 weights in the one block that cuDNN wants, but not bfloat16 ones.
        if work.dtype == "bfloat16":
            listed.append((f"{name}, CUDA graph, float16", "graph", work._replace(dtype="float16")))
    return listed


def report(work: Work, everyone: list[Contestant]) -> bool:
    """Prints a row for each, and says whether ours ran and all that ran agree with it."""
    first, is_right = everyone[0], not everyone[0].failed
    print(f"\n{work.kind:<30} ms a step  {'times ours (quartiles)':<24}difference from ours")
    for each in everyone:
        row = f"{each.name:<30} " + ("failed" if each.failed else f"{each.milliseconds:9.3f}")
        if each is not first and not (each.failed or first.failed):
            own, other = np.array(first.result), np.array(each.result)
            worst = np.max(abs(own - other).max(1) / abs(other).max(1).clip(1e-30))
            agrees = bool(worst <= TOLERANCES[work.dtype])
            is_right &= agrees
            row += f"  {each.ratio_to(first):<24}{worst:.1e}{'' if agrees else ', TOO LARGE'}"
        print(row, flush=True)
    return is_right


def print_kernels(step: Callable[..., Any], given: list[Any]) -> None:
    """Those of one name and size make one row."""
    kernels = importlib.import_module("minitorch_ut").explain(step, *given).kernels
    rows = defaultdict(list)
    for kernel in kernels:
        rows[kernel.bytes, ", ".join(kernel.layers), kernel.name].append(kernel.seconds)
    print(f"\n{len(kernels)} kernels, each timed by itself:")
    for (size, layers, name), seconds in rows.items():
        timing = f"{len(seconds):4} x {np.median(seconds) * 1e6:8.1f} us"
        print(f"{timing} {size / 1e6:7.2f} MB  {layers:<14} {name}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.recurrent", description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", choices=list(TOLERANCES), help="bfloat16 on CUDA by default")
    parser.add_argument("--kinds", nargs="+", default=["LSTM", "GRU"], choices=["LSTM", "GRU"])
    for name, default in {"layers": 2, "width": 256, "length": 64, "batch": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--bidirectional", action="store_true")
    parser.add_argument("--turns", type=turn_count, help="3 on CUDA and 9 on the CPU")
    parser.add_argument("--explain", action="store_true", help="also list our kernels")
    args, started = parser.parse_args(argv), time.perf_counter()
    on_cuda = args.device == "cuda"
    dtype = args.dtype or ("bfloat16" if on_cuda else "float32")
    sizes = args.layers, args.width, args.length, args.batch
    works = [Work(kind, dtype, *sizes, args.bidirectional) for kind in args.kinds]
    print("{} x {} over {} steps at batch {}:".format(*sizes), dtype, "on", args.device, flush=True)

    def start(name: str, mode: str, work: Work) -> Contestant:
        return Contestant(name, "recurrent", mode, json.dumps(work), args.device, patience=300)

    # Everyone starts at once, and is idle before anything is timed.
    with ThreadPoolExecutor(8) as pool:
        starting = [[pool.submit(start, *x) for x in entries(work, args.device)] for work in works]
        explained = [our_step(work, args.device) for work in works if args.explain]
    are_right = []
    for work, futures in zip(works, starting, strict=True):
        everyone = [future.result() for future in futures]
        take_turns(everyone, args.turns or (3 if on_cuda else 9))
        are_right.append(report(work, everyone))
    for _, step, given in explained:
        print_kernels(step, given)
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")
    return int(not all(are_right))


if __name__ == "__main__":
    raise SystemExit(main())
