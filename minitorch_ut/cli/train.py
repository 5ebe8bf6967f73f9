"""Train or fine-tune a language model on text, and print a sample of what it learned."""

import argparse
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os.path import realpath
from pathlib import Path
from typing import Any

from tqdm import tqdm

from minitorch_ut.cli import job as jobs
from minitorch_ut.cli.job import Job
from minitorch_ut.cli.settings import add_flags, given_in
from minitorch_ut.cli.terminal import printable
from minitorch_ut.core.checkpoint import CURVE, LATEST
from minitorch_ut.errors import ArgumentError, FileError
from minitorch_ut.models import generate
from minitorch_ut.testing.debug import debug
from minitorch_ut.training import curve, parallel, runs
from minitorch_ut.training.loop import Metrics, Stopped, Trainer

SAMPLE_TEMPERATURE = 0.8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the results (default: a new folder in runs/)"
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--resume",
        type=Path,
        nargs="?",
        const=True,
        metavar="DIR",
        help="continue the run in DIR, or in --out, from its latest checkpoint",
    )
    either.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    add_flags(parser)


def run(options: argparse.Namespace) -> int:
    if parallel.join().rank:
        return _assist(options)
    with ExitStack() as stack:
        if options.resume is None:
            folder = options.out or runs.new_folder()
            _check_unused(folder, options.overwrite)
            job = jobs.start(given_in(options))
            stack.enter_context(runs.locked(folder))
            # Again, since another run may have begun there while this one read its text.
            _check_unused(folder, options.overwrite)
        else:
            folder = _resumed_folder(options)
            stack.enter_context(runs.locked(folder))
            job = jobs.resume(given_in(options), folder / LATEST)

        signals = stack.enter_context(_stopping_on_signals(job.trainer))
        results = runs.Run(folder, job.trainer, job.notes())
        if options.resume is None:
            results.begin()
        else:
            results.rewrite_metrics()
        _introduce(job, folder, options.resume is not None)
        if not _train(job, results):
            print(
                f"stopped and saved at step {job.trainer.step}; to continue, run: "
                f"minitorch-ut train --resume {printable(shlex.quote(str(folder)))}"
            )
            return 128 + next(iter(signals), signal.SIGTERM)
    _show_sample(job)
    return 0


def _assist(options: argparse.Namespace) -> int:
    """The part of a rank other than 0, which prints and writes nothing."""
    if options.resume is None:
        job = jobs.start(given_in(options))
    else:
        job = jobs.resume(given_in(options), _resumed_folder(options) / LATEST)
    with _stopping_on_signals(job.trainer), suppress(Stopped):
        for _ in _evaluations(job):
            pass
    return 0


def _evaluations(job: Job) -> Iterator[Metrics]:
    with debug() if job.settings.debug else ExitStack():
        yield from job.trainer.run(evaluates_first=job.settings.init_from is not None)


def _check_unused(folder: Path, overwrite: bool) -> None:
    if overwrite or not (taken := runs.names_taken(folder)):
        return
    cure = "--overwrite to replace it, or give --out another folder"
    if taken == [CURVE]:
        raise ArgumentError(f"{folder / CURVE} exists, and a run writes its own; pass {cure}")
    resume = "--resume to continue it, " if LATEST in taken else ""
    raise ArgumentError(f"{folder} already holds a run ({', '.join(taken)}); pass {resume}{cure}")


def _resumed_folder(options: argparse.Namespace) -> Path:
    folder: Path | None = options.out if options.resume is True else options.resume
    if folder is None:
        raise ArgumentError("--resume needs the run's folder: --resume DIR, or --out DIR")
    if options.out is not None and realpath(options.out) != realpath(folder):
        raise ArgumentError(f"a run resumes in its own folder, {folder}; leave --out out")
    if not (folder / LATEST).is_file():
        raise FileError(f"{folder} has no {LATEST} to resume from; start the run without --resume")
    return folder


@contextmanager
def _stopping_on_signals(trainer: Trainer) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM stop the trainer between steps. A second Ctrl-C does not wait."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        trainer.stop_requested = True

    is_main = threading.current_thread() is threading.main_thread()
    before = {x: signal.signal(x, handle) for x in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _introduce(job: Job, folder: Path, is_resumed: bool) -> None:
    corpus, parameters = job.trainer.corpus, job.trainer.model.parameters()
    backend = parameters[0]._backend
    source = ", ".join(map(str, job.settings.data or ["the Python language reference"]))
    print(f"device: {backend.device} ({backend.hardware()}), precision: {parameters[0].dtype}")
    if (world := job.trainer.world).size > 1:
        way = type(world._channel(backend)).__name__.upper()
        print(f"ranks: {world.size}, averaging through {way}; --batch is shared among them")
    sizes = f"{len(corpus.train):,} tokens, {len(corpus.held_out):,} held out"
    print(f"data: {printable(source)}: {sizes}")
    print(f"model: {job.settings.arch}, {sum(x.size for x in parameters):,} parameters")
    print(f"results: {printable(str(folder))}")
    if 0 < (limit := job.settings.final_eval_tokens) < len(corpus.held_out):
        print(f"the last evaluation takes {limit:,} held-out tokens (see --final-eval-tokens)")
    if not curve.can_draw():
        print('no loss curve will be drawn: it needs `pip install ".[plot]"`')
    if job.trainer.is_finished:
        print("this run has finished; to train it further, start another with --init-from")
    elif is_resumed:
        print(f"resuming at step {job.trainer.step}")


def _train(job: Job, results: runs.Run) -> bool:
    """Whether it ran to the end."""
    trainer, started = job.trainer, time.perf_counter()
    try:
        for metrics in _evaluations(job):
            results.record(metrics)
            tqdm.write("step {}: train loss {:.4f}, held-out loss {:.4f}".format(*metrics))
    except Stopped:
        results.save()
        results.draw()
        _say_if_untrained(trainer, results.folder)
        return False
    print(f"done in {time.perf_counter() - started:.1f} s: {_summary(trainer)}")
    _say_if_untrained(trainer, results.folder)
    if skipped := max(x.skipped_steps for x in trainer.optimizers.values()):
        print(f"{skipped} steps were skipped, because their gradients were not finite")
    results.draw()
    return True


def _summary(trainer: Trainer) -> str:
    last, best, losses = trainer.history[-1], trainer.best, trainer.compared_losses
    verdict = f"best {best.val_loss:.4f} at step {best.step}"
    if best is not last and (min(losses), losses[-1]) != (best.val_loss, last.val_loss):
        verdict = f"best {min(losses):.4f} at step {best.step}, "
        verdict += f"on text where the last step has {losses[-1]:.4f}"
    return f"held-out loss {last.val_loss:.4f} ({verdict})"


def _say_if_untrained(trainer: Trainer, folder: Path) -> None:
    if trainer.step and trainer.history and trainer.best.step == 0:
        print(
            "no evaluation has beaten step 0, so this run loads as the model it began with; for "
            f"the trained one, give {printable(str(folder / LATEST))}"
        )


def _show_sample(job: Job) -> None:
    if count := job.settings.sample_tokens:
        options = {"temperature": SAMPLE_TEMPERATURE, "seed": job.settings.seed, "stop": ()}
        pieces = generate(job.trainer.model, job.tokenizer, "", count, **options)
        print(f"\nsample:\n{printable(''.join(pieces))}")
