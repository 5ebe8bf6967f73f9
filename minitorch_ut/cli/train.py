"""Train or fine-tune a language model on text, and print a sample of what it learned."""

import argparse
import json
import shlex
import time
import warnings
from contextlib import ExitStack
from os.path import lexists, realpath
from pathlib import Path
from typing import Any

from minitorch_ut import files
from minitorch_ut.cli import job as jobs
from minitorch_ut.cli.job import Job
from minitorch_ut.cli.settings import add_flags, given_in
from minitorch_ut.cli.terminal import printable
from minitorch_ut.core.checkpoint import CURVE, LATEST, RUN_FILES
from minitorch_ut.errors import ArgumentError, FileError
from minitorch_ut.models import generate
from minitorch_ut.testing.debug import debug
from minitorch_ut.training import curve, parallel, runs
from minitorch_ut.training.language import TextRun

SAMPLE_TEMPERATURE = 0.8
SECONDS_BETWEEN_CURVES = 60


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
            _check_unused(folder, options)
            job = jobs.start(given_in(options), folder)
            stack.enter_context(runs.locked(folder))
            # Again, since another run may have begun there while this one read its text.
            _check_unused(folder, options)
            job.trainer._save()
            (folder / CURVE).unlink(missing_ok=True)
        else:
            folder = _resumed_folder(options)
            stack.enter_context(runs.locked(folder))
            job = jobs.resume(given_in(options), folder / LATEST)
            job.trainer._adopt_folder()
        _write_settings(job, folder / runs.SETTINGS)
        _introduce(job, folder, options.resume is not None)
        if signal := _train_and_report(job, folder):
            own = [] if job.settings.model is None else ["--model", job.settings.model]
            print(
                f"stopped and saved at step {job.trainer.step}; to continue, run: "
                f"minitorch-ut train {printable(shlex.join(['--resume', str(folder), *own]))}"
            )
            return 128 + signal
    _show_sample(job)
    return 0


def _assist(options: argparse.Namespace) -> int:
    """The part of a rank other than 0, which prints and writes nothing."""
    if options.resume is None:
        _train(jobs.start(given_in(options), Path()))
    else:
        _train(jobs.resume(given_in(options), _resumed_folder(options) / LATEST))
    return 0


def _train(job: Job) -> int:
    with debug() if job.settings.debug else ExitStack():
        return job.trainer._train()


def _check_unused(folder: Path, options: argparse.Namespace) -> None:
    if options.overwrite or not (taken := runs.names_taken(folder, RUN_FILES, options.tensorboard)):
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


def _write_settings(job: Job, path: Path) -> None:
    if lexists(path) and not runs.is_of_a_run(path):
        warnings.warn(f"{path} is not a run's, so it is kept in place of this one's", stacklevel=1)
        return
    listed = json.dumps(job.trainer.notes["settings"], indent=2)
    files.write_text(path, runs.SETTINGS_MARK + listed.removeprefix("{\n") + "\n")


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
    name = printable(job.settings.model or job.settings.arch)
    print(f"model: {name}, {sum(x.size for x in parameters):,} parameters")
    print(f"results: {printable(str(folder))}")
    if 0 < (limit := job.settings.final_eval_tokens) < len(corpus.held_out):
        print(f"the last evaluation takes {limit:,} held-out tokens (see --final-eval-tokens)")
    if not curve.can_draw():
        print('no loss curve will be drawn: it needs `pip install ".[plot]"`')
    if job.trainer._is_finished:
        print("this run has finished; to train it further, start another with --init-from")
    elif is_resumed:
        print(f"resuming at step {job.trainer.step}")


def _train_and_report(job: Job, folder: Path) -> int:
    """Gives the number of the signal that stopped it, or 0."""
    trainer, started = job.trainer, time.perf_counter()
    drawn_at = started

    def draw_at_times() -> None:
        nonlocal drawn_at
        if time.perf_counter() - drawn_at > SECONDS_BETWEEN_CURVES:
            _draw(trainer, folder)
            drawn_at = time.perf_counter()

    trainer.after_each = draw_at_times
    if not (signal := _train(job)):
        print(f"done in {time.perf_counter() - started:.1f} s: {_summary(trainer)}")
    if trainer.step and trainer.best is not None and trainer.best["step"] == 0:
        print(
            "no evaluation has beaten step 0, so this run loads as the model it began with; for "
            f"the trained one, give {printable(str(folder / LATEST))}"
        )
    if not signal and (skipped := max(x.skipped_steps for x in trainer.optimizers.values())):
        print(f"{skipped} steps were skipped, because their gradients were not finite")
    _draw(trainer, folder)
    return signal


def _draw(trainer: TextRun, folder: Path) -> None:
    if trainer.history and curve.can_draw():
        try:
            curve.draw(trainer.history, folder / CURVE)
        except OSError as error:
            # matplotlib does not start without a folder that it can write in.
            warnings.warn(f"the loss curve was not drawn: {error}", stacklevel=1)


def _summary(trainer: TextRun) -> str:
    best: Any = trainer.best
    last, losses = trainer.history[-1], trainer._history.scores
    verdict = f"best {best['val_loss']:.4f} at step {best['step']}"
    if best != last and (min(losses), losses[-1]) != (best["val_loss"], last["val_loss"]):
        verdict = f"best {min(losses):.4f} at step {best['step']}, "
        verdict += f"on text where the last step has {losses[-1]:.4f}"
    return f"held-out loss {last['val_loss']:.4f} ({verdict})"


def _show_sample(job: Job) -> None:
    if count := job.settings.sample_tokens:
        options = {"temperature": SAMPLE_TEMPERATURE, "seed": job.settings.seed, "stop": ()}
        model: Any = job.trainer.model
        pieces = generate(model, job.tokenizer, "", count, context=job.config.context, **options)
        print(f"\nsample:\n{printable(''.join(pieces))}")
