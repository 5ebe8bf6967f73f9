"""Time forward and backward of narrow MLPs on CUDA, fused and not, over widths and batches."""

import time

import minitorch_ut as mt
from minitorch_ut.backends import get_backend

SIZES = {
    "float32": [[4, 2], [16, 16], [4, 2, 4], [3, 16, 16, 16, 1]],
    "bfloat16": [
        [16, 16],
        [64, 64],
        [8, 16, 16, 3],
        [32] * 3,
        [64] * 3,
        [64] * 4,
        [128] * 3,
        [128] * 5,
        [32, *[64] * 4, 4],
        [32, *[128] * 4, 4],
    ],
}
BATCHES = 2**4, 2**10, 2**14, 2**18
# In each graph, so that the host's time to launch it does not count.
PASSES, REPLAYS = 8, 10


def microseconds(sizes: list[int], dtype: str, batch: int, fuse: bool) -> float:
    model = mt.models.MLP(sizes, fuse=fuse).to("cuda", dtype)
    first = mt.ops.randn((batch, sizes[0]), dtype, "cuda")

    @mt.capture(model)
    def passes() -> mt.Tensor:
        # Each result feeds the next pass, or the compiler would drop it and merge the passes.
        x = first
        for _ in range(PASSES):
            x = model.backward(model(x))
        return x[0, 0]

    for count in (3, REPLAYS):
        started = time.perf_counter()
        for _ in range(count):
            passes()
        mt.synchronize("cuda")
    return (time.perf_counter() - started) / (PASSES * REPLAYS) * 1e6


def main() -> None:
    # Wherever it fits: these times are what the back end's own choice is set from.
    backend = get_backend("cuda")
    backend.chain_length = backend._longest_chain
    print(f"| microseconds, fused / not | {' | '.join(f'batch {x:,}' for x in BATCHES)} |")
    print("| --- " * (1 + len(BATCHES)) + "|")
    for dtype, each in SIZES.items():
        for sizes in each:
            times = [
                [microseconds(sizes, dtype, x, fuse) for fuse in (True, False)] for x in BATCHES
            ]
            cells = " | ".join(f"{fused:.1f} / {plain:.1f}" for fused, plain in times)
            print(f"| {dtype} {'-'.join(map(str, sizes))} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
