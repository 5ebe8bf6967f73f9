"""A LoRA step at SmolLM2-135M's shape, beside transformers with peft, from equal random weights."""

import argparse
import importlib
import json
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contestant import OURS, Contestant, take_turns, turn_count
from benchmarks.workloads import Runner

LR, CLIP_NORM = 1e-4, 1.0
# CUDA graphs, ours and PyTorch's, are replayed by then. The losses of these steps are compared.
WARM_UP_STEPS = 6
# Of the first loss, and of how far it has fallen by the last of those steps.
LOSS_TOLERANCE, FALL_TOLERANCE = 2e-3, 0.1
PEERS = {
    "eager": "transformers + peft",
    "compile": "compiled, reduce-overhead",
    "compile-graph": "compiled, step in one graph",
}


class Work(NamedTuple):
    # Holds the model in base/, and its first adapter in adapter/.
    folder: str
    batch: int
    rank: int = 16
    vocab_size: int = 49152
    context: int = 512
    layers: int = 30
    heads: int = 9
    width: int = 576
    kv_heads: int = 3
    hidden: int = 1536

    def adapted(self, model: Any) -> Any:
        mt = importlib.import_module("minitorch_ut")
        mt.seed(1)
        return mt.models.add_lora(model, self.rank)

    def write_weights(self) -> None:
        mt = importlib.import_module("minitorch_ut")
        mt.seed(0)
        sizes = self.vocab_size, self.context, self.layers, self.heads, self.width
        config = mt.models.LlamaConfig(*sizes, kv_heads=self.kv_heads, hidden=self.hidden)
        model, tokenizer = mt.models.Llama(config), mt.models.ByteTokenizer()
        mt.models.save_pretrained(model, tokenizer, Path(self.folder, "base"))
        save_adapter = importlib.import_module("minitorch_ut.models.peft").save_adapter
        save_adapter(self.adapted(model), tokenizer, None, Path(self.folder, "adapter"), False)

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        shape = self.batch, self.context + 1
        ids = np.random.default_rng(0).integers(self.vocab_size, size=shape)
        return ids[:, :-1].copy(), ids[:, 1:].copy()


def ours(work: Work, device: str) -> Runner:
    mt = importlib.import_module("minitorch_ut")
    backend = importlib.import_module("minitorch_ut.backends").get_backend(device)
    model = work.adapted(mt.models.from_pretrained(Path(work.folder, "base")))
    model.train().to(device, backend.training_dtype)
    optimizer = mt.AdamW(model.parameters(), LR, weight_decay=0.0, clip_norm=CLIP_NORM)
    body, (x, y) = model[:-1], (mt.tensor(ids, device=device) for ids in work.data())

    @mt.capture(model, optimizer)
    def step() -> Any:
        loss, grad = mt.chunked_cross_entropy(model.head, body(x), y)
        body.backpropagate(grad)
        optimizer.step()
        return loss

    return Runner(step, backend.reserved_bytes if device == "cuda" else int)


def theirs(work: Work, device: str, mode: str) -> Runner:
    torch, transformers, peft = map(importlib.import_module, ("torch", "transformers", "peft"))
    torch.set_flush_denormal(True)
    on_cuda, in_a_graph = device == "cuda", mode == "compile-graph"
    base = transformers.AutoModelForCausalLM.from_pretrained(
        Path(work.folder, "base"), dtype=torch.bfloat16 if on_cuda else torch.float32
    )
    model = peft.PeftModel.from_pretrained(base, Path(work.folder, "adapter"), is_trainable=True)
    trained = [x for x in model.to(device).train().parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0, fused=True, capturable=in_a_graph)
    x, y = (torch.as_tensor(ids, device=device) for ids in work.data())
    if mode != "eager":
        model = torch.compile(model, mode=None if in_a_graph else "reduce-overhead")

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=on_cuda, cache_enabled=False):
            loss = model(input_ids=x, labels=y, shift_labels=y, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP_NORM)
        optimizer.step()
        return loss.detach()

    run = importlib.import_module("benchmarks.torch_peer").graphed(step) if in_a_graph else step
    return Runner(run, torch.cuda.max_memory_reserved if on_cuda else int)


def build(described: str, device: str, mode: str) -> Runner:
    """For benchmarks/worker.py. Each turn's result is the losses of the first steps."""
    work = Work(*json.loads(described))
    runner = ours(work, device) if mode == OURS else theirs(work, device, mode)
    losses, peaks = [], []
    for _ in range(WARM_UP_STEPS):
        losses.append(float(runner.step()))
        peaks.append(runner.peak_bytes())

    def read(latest: Any) -> list[float]:
        # This waits for the device.
        float(latest)
        return losses

    return Runner(runner.step, lambda: max(*peaks, runner.peak_bytes()), read)


def agrees(losses: list[float], expected: list[float]) -> bool:
    fall, expected_fall = (x[0] - x[-1] for x in (losses, expected))
    starts_alike = abs(losses[0] - expected[0]) <= LOSS_TOLERANCE * expected[0]
    return starts_alike and fall > 0 and abs(fall - expected_fall) <= FALL_TOLERANCE * fall


def report(everyone: list[Contestant]) -> bool:
    """Prints a row for each, and says whether ours ran and all that ran agree with it."""
    first, is_right = everyone[0], not everyone[0].failed
    print(f"\n{'':<28}ms a step  {'times ours (quartiles)':<24}peak MiB  start-up, s  loss")
    for each in everyone:
        row = f"{each.name:<28}failed"
        if not (each.failed or first.failed):
            ratio, losses = "" if each is first else each.ratio_to(first), each.result
            is_right &= (is_alike := agrees(losses, first.result))
            row = (
                f"{each.name:<28}{each.milliseconds:9.2f}  {ratio:<24}{each.peak >> 20:8,}  "
                f"{each.start_up:11.0f}  {losses[0]:.4f} to {losses[-1]:.4f}"
            ) + ("" if is_alike else ", WRONG")
        print(row, flush=True)
    return is_right


def print_kernels(step: Callable[[], Any]) -> None:
    """Those that differ only in their block make one row."""
    step()
    kernels = importlib.import_module("minitorch_ut").explain(step).kernels
    rows = defaultdict(list)
    for kernel in kernels:
        layer = re.sub(r".*\.\d+\.|layer\.", "", kernel.layers[-1]) if kernel.layers else ""
        rows[kernel.bytes, layer, kernel.name].append(kernel.seconds)
    print(f"\n{len(kernels)} kernels, each timed by itself:")
    for (size, layer, name), seconds in rows.items():
        timing = f"{len(seconds):3} x {np.median(seconds) * 1e6:7.1f} us"
        print(f"{timing} {size / 1e6:7.2f} MB  {layer:<29} {name[:50]}", flush=True)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.lora", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--against", nargs="*", choices=list(PEERS), help="eager; and on CUDA, compile")
    add("--batch", type=int, help="16 on CUDA and 2 on the CPU")
    for name, default in Work._field_defaults.items():
        add(f"--{name.replace('_', '-')}", type=int, default=default)
    add("--turns", type=turn_count, default=5)
    add("--warm-cache", action="store_true", help="only let the peers compile, for a later run")
    add("--explain", action="store_true", help="also list our kernels")
    args, started = parser.parse_args(argv), time.perf_counter()
    on_cuda = args.device == "cuda"
    peers = ["eager", "compile"][: 1 + on_cuda] if args.against is None else args.against
    if not on_cuda and "compile-graph" in peers:
        parser.error("compile-graph needs --device cuda")
    sizes = {name: getattr(args, name) for name in Work._field_defaults}

    with tempfile.TemporaryDirectory() as folder:
        work = Work(folder, args.batch or (16 if on_cuda else 2), **sizes)
        print(
            f"rank {work.rank}, {work.batch} x {work.context} tokens on {args.device}", flush=True
        )
        work.write_weights()

        def start(mode: str) -> Contestant:
            return Contestant(PEERS.get(mode, mode), "lora", mode, json.dumps(work), args.device)

        # Everyone starts at once, and is idle before anything is timed.
        with ThreadPoolExecutor(4 if on_cuda else 1) as pool:
            everyone = list(pool.map(start, peers if args.warm_cache else [OURS, *peers]))
        if args.warm_cache:
            for each in everyone:
                each.stop()
            is_right = not any(each.failed for each in everyone)
        else:
            take_turns(everyone, args.turns)
            is_right = report(everyone)
        if args.explain:
            print_kernels(ours(work, args.device).step)
    print(f"\nThis took {time.perf_counter() - started:.0f} s.")
    return int(not is_right)


if __name__ == "__main__":
    raise SystemExit(main())
