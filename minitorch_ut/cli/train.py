"""Train a GPT on text files, and print a sample of what it learned."""

import argparse
import dataclasses
import json
import secrets
import tempfile
import time
import unicodedata
from pathlib import Path

from tqdm import tqdm

from minitorch_ut.backends import get_backend
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import DType, as_dtype
from minitorch_ut.cli.presets import add_settings, apply_preset
from minitorch_ut.core.ops.random import seed
from minitorch_ut.errors import ArgumentError, OutOfMemoryError
from minitorch_ut.models import GPT, GPTConfig
from minitorch_ut.models.sampling import sample
from minitorch_ut.training import data
from minitorch_ut.training.loop import Recipe, Trainer

METRICS_FILE = "metrics.jsonl"
SAMPLE_TEMPERATURE = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="text files, read in order (default: Python's own language reference)",
    )
    parser.add_argument("--encoding", default="utf-8", help="of those files (default: utf-8)")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the results (default: a new folder in runs/)"
    )
    parser.add_argument(
        "--device", default="auto", metavar="D", help="cpu, cuda[:N], metal or auto (default: auto)"
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float64"),
        default="auto",
        help="(default: bfloat16 on an NVIDIA GPU that has it, else float32)",
    )
    add_settings(parser)


def run(options: argparse.Namespace) -> int:
    apply_preset(options)
    backend = get_backend(options.device)
    dtype = backend.training_dtype if options.dtype == "auto" else as_dtype(options.dtype)
    _check_fits(options, backend, dtype)
    if options.out is not None:
        _check_unused(options.out)
    texts = [data.read_text(path, options.encoding) for path in options.data or []]
    corpus = data.make_corpus(texts or [data.python_reference()], options.context)

    seed(options.seed)
    sizes = options.context, options.layers, options.heads, options.width
    model = GPT(GPTConfig(data.VOCAB_SIZE, *sizes, options.dropout)).to(backend.device, dtype)
    recipe = Recipe(**{x.name: getattr(options, x.name) for x in dataclasses.fields(Recipe)})
    trainer = Trainer(model, corpus, recipe)
    out = _make_folder(options.out)
    source = _printable(", ".join(map(str, options.data or ["the Python language reference"])))
    print(f"device: {backend.device} ({backend.hardware()}), precision: {dtype}")
    print(f"data: {source}: {len(corpus.train):,} tokens, {len(corpus.held_out):,} held out")
    print(f"model: {sum(x.size for x in model.parameters()):,} parameters")
    print(f"metrics: {_printable(str(out / METRICS_FILE))}")

    started, history = time.perf_counter(), []
    for metrics in trainer.run():
        history.append(metrics)
        _append(out / METRICS_FILE, json.dumps(metrics._asdict()))
        tqdm.write("step {}: train loss {:.4f}, held-out loss {:.4f}".format(*metrics))
    best = min(history, key=lambda metrics: metrics.val_loss)
    print(
        f"done in {time.perf_counter() - started:.1f} s: held-out loss {history[-1].val_loss:.4f} "
        f"(best {best.val_loss:.4f} at step {best.step})"
    )
    if skipped := trainer.optimizer.skipped_steps:
        print(f"{skipped} steps were skipped, because their gradients were not finite")
    if options.sample_tokens:
        tokens = sample(model, b"\n", options.sample_tokens, SAMPLE_TEMPERATURE, options.seed)
        print(f"\nsample:\n{_printable(bytes(tokens).decode(errors='replace'))}")
    return 0


def _check_fits(options: argparse.Namespace, backend: Backend, dtype: DType) -> None:
    """Refuse at once what cannot fit. This counts too little, so it refuses nothing that would."""
    per_block = 12 * options.width**2 * 16
    per_block += 16 * options.batch * options.context * options.width * dtype.itemsize
    if (needed := options.layers * per_block) > backend.memory_bytes:
        raise OutOfMemoryError(
            f"out of memory on {backend.device}: this needs over {needed / 2**30:,.1f} GiB, and "
            f"there are {backend.memory_bytes / 2**30:,.1f}; "
            "lower --batch, --context, --width or --layers"
        )


def _check_unused(out: Path) -> None:
    if (out / METRICS_FILE).exists():
        raise ArgumentError(f"{out} already holds a run; give --out another folder")


def _make_folder(out: Path | None) -> Path:
    try:
        if out is not None:
            out.mkdir(parents=True, exist_ok=True)
            # Finds an unwritable folder now, and not at the first evaluation.
            tempfile.TemporaryFile(dir=out).close()
            return out
        out = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        out.mkdir(parents=True)
        return out
    except OSError as error:
        raise ArgumentError(f"cannot write in {out}: {error.strerror}") from None


def _append(path: Path, line: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            print(line, file=file)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def _printable(text: str) -> str:
    """Control characters would be commands to the terminal."""
    return "".join(
        "\N{REPLACEMENT CHARACTER}" if unicodedata.category(x) == "Cc" and x not in "\n\t" else x
        for x in text
    )
