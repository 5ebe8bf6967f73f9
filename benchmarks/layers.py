"""Time forward and backward of hand-written layers beside the built-in ones, both captured."""

import argparse
import sys
import time

import numpy as np

import minitorch_ut as mt
from benchmarks import own_layers
from benchmarks.contestant import ratio_text, turn_count
from minitorch_ut import layers, ops
from minitorch_ut.backends import get_backend

NAMES = "RMSNorm", "LayerNorm", "GELU", "SwiGLU"
# Of the output; SwiGLU's input is twice as wide.
SHAPES = {
    "cpu": [(12, 64, 128), (4, 256, 384), (3, 111, 333)],
    "metal": [(12, 64, 128), (16, 256, 384), (7, 333, 1001)],
    "cuda": [(12, 64, 128), (64, 256, 384), (16, 1024, 1536), (7, 333, 1001)],
}
# In each graph, so that the host's time to launch it does not count.
PASSES = 16
SAMPLED = 4
SECONDS_PER_TURN = 0.02
# The difference allowed in any element, as a share of the largest value.
TOLERANCES = {"float32": 2e-5, "bfloat16": 3e-2}
COLUMNS = "layer", "output", "built-in", "hand-written", "times built-in (quartiles)"
COLUMNS += "matmuls, taken off both", "difference"


class Passes:
    """A layer's forward on each of `inputs`, and then its backward on each of `grads`.

    In a model a matmul reads each result, so it is stored whole. Here a tiny one does, which reads
    only the last few elements.
    """

    def __init__(self, layer: mt.Layer, inputs: list[mt.Tensor], grads: list[mt.Tensor]) -> None:
        self.layer, self.device, dtype = layer, inputs[0].device, inputs[0].dtype
        identity = mt.tensor(np.eye(SAMPLED), dtype, self.device)
        self.samples = samples = ops.zeros((2 * len(inputs), SAMPLED), dtype, self.device)

        def sample(x: mt.Tensor) -> mt.Tensor:
            return x[-1, -1, -SAMPLED:] @ identity

        @mt.capture(layer, samples)
        def run(give_results: bool = False) -> tuple[mt.Tensor, mt.Tensor] | None:
            outputs, taken = [], []
            for x in inputs:
                outputs.append(layer(x))
                taken.append(sample(outputs[-1]))
            for grad in grads[::-1]:
                input_grad = layer.backward(grad)
                taken.append(sample(input_grad))
            samples.assign(ops.stack(taken))
            return (outputs[0], input_grad) if give_results else None

        self.run = run

    def results(self) -> list[np.ndarray]:
        """Of replays: one pass's output and input gradient, and all that the timed graph keeps."""
        for give_results in (False, True):
            self.run(give_results)
        whole = self.run(True)
        self.layer.zero_grad()
        self.run(False)
        kept = [self.samples, *[x.grad for x in self.layer.parameters()]]
        return [x.numpy() for x in (*whole, *kept)]

    def seconds(self, replays: int) -> float:
        """For each replay."""
        mt.synchronize(self.device)
        started = time.perf_counter()
        for _ in range(replays):
            self.run(False)
        mt.synchronize(self.device)
        return (time.perf_counter() - started) / replays


class Unchanged(mt.Layer):
    """Its passes time only the tiny matmuls, which are then taken off the others' times."""

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        return x

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        return grad


def random_batches(shape: tuple[int, ...], device: str, dtype: str) -> list[mt.Tensor]:
    return [ops.randn(shape, dtype, device) for _ in range(PASSES)]


def pair_of(name: str, shape: tuple[int, int, int], device: str, dtype: str) -> list[Passes]:
    """The built-in layer and the hand-written one, with the same weights and data."""
    mt.seed(0)
    *rows, width = shape
    sizes = (width,) if name.endswith("Norm") else ()
    built_in, own = (getattr(module, name)(*sizes) for module in (layers, own_layers))
    for parameter in built_in.parameters():
        parameter.assign(ops.rand(width) + 0.5)
    own.load_state_dict(built_in.state_dict())
    input_shape = (*rows, 2 * width) if name == "SwiGLU" else shape
    inputs, grads = (random_batches(each, device, dtype) for each in (input_shape, shape))
    return [Passes(layer.to(device, dtype), inputs, grads) for layer in (built_in, own)]


def difference(built_in: Passes, own: Passes) -> float:
    """The worst in any result, as a share of that result's largest value. NaN stays NaN."""
    pairs = zip(built_in.results(), own.results(), strict=True)
    return float(np.max([np.abs(x - y).max() / np.abs(x).max() for x, y in pairs]))


def time_in_turns(everyone: list[Passes], turns: int) -> np.ndarray:
    """Microseconds a pass, as [len(everyone), turns]."""
    for each in everyone:
        # The trace and the first replay.
        each.seconds(2)
    replays = {each: max(1, round(SECONDS_PER_TURN / each.seconds(2))) for each in everyone}
    seconds = [[each.seconds(replays[each]) for each in everyone] for _ in range(turns)]
    return np.transpose(seconds) / PASSES * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "metal"), default="auto")
    parser.add_argument("--layers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--turns", type=turn_count, metavar="N", default=9)
    options = parser.parse_args()
    backend = get_backend(options.device)
    dtype, passed = str(backend.training_dtype), True
    print(f"{backend.hardware()}, {dtype}; microseconds for forward and backward\n")
    print("|", " | ".join(COLUMNS), "|")
    print("| --- " * len(COLUMNS) + "|", flush=True)
    for name in options.layers:
        for shape in SHAPES[backend.device.partition(":")[0]]:
            pair = pair_of(name, shape, backend.device, dtype)
            worst = difference(*pair)
            batches = [random_batches(shape, backend.device, dtype) for _ in range(2)]
            *times, matmuls = time_in_turns([*pair, Passes(Unchanged(), *batches)], options.turns)
            built_in, own = times - np.median(matmuls)
            agrees = worst <= TOLERANCES[dtype]
            passed &= agrees
            print(
                f"| {name} | {' x '.join(map(str, shape))} | {np.median(built_in):.1f} "
                f"| {np.median(own):.1f} | {ratio_text(own, built_in)} "
                f"| {np.median(matmuls):.1f} | {worst:.1e}{'' if agrees else ' WRONG'} |",
                flush=True,
            )
    if not passed:
        sys.exit("results differ by more than rounding, so these times do not count")


if __name__ == "__main__":
    main()
