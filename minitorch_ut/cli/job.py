"""From the flags of `train` to a trainer: new, from a pretrained model, or resumed."""

import argparse
import dataclasses
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import DType
from minitorch_ut.cli.flags import placement
from minitorch_ut.cli.settings import check_stored, for_new_run, for_resumed_run
from minitorch_ut.core import checkpoint
from minitorch_ut.core.modes import deterministic
from minitorch_ut.core.ops.random import seed
from minitorch_ut.errors import ArgumentError, OutOfMemoryError
from minitorch_ut.layers import Recompute
from minitorch_ut.models import pretrained, tokenizers
from minitorch_ut.models.hub.configs import Config
from minitorch_ut.models.language import initialize_by_fan_in
from minitorch_ut.models.tokenizers import ByteTokenizer, Tokenizer
from minitorch_ut.training import corpus, parallel, text
from minitorch_ut.training.loop import Trainer
from minitorch_ut.training.notes import check_notes
from minitorch_ut.training.recipe import Recipe


class Job(NamedTuple):
    settings: argparse.Namespace
    config: Config
    tokenizer: Tokenizer
    trainer: Trainer
    text_version: int

    def notes(self) -> dict[str, Any]:
        """What a checkpoint needs, beside the trainer's state."""
        paths = self.settings.data and [str(Path(x).absolute()) for x in self.settings.data]
        return {
            "model": pretrained.config_record(self.config),
            "tokenizer": self.tokenizer._record(),
            "settings": vars(self.settings) | {"data": paths},
            "text_version": self.text_version,
        }


def start(given: dict[str, Any]) -> Job:
    if (source := given.get("init_from")) is not None:
        config = pretrained.read_config(source)
        settings = for_new_run(given, pretrained.config_record(config))
        config = dataclasses.replace(config, dropout=settings.dropout)
        return _assemble(settings, config, pretrained.load_tokenizer(source), source)

    settings = for_new_run(given, None)
    name = settings.tokenizer
    tokenizer = ByteTokenizer() if name is None else pretrained.load_tokenizer(name)
    names = "arch", "context", "layers", "heads", "kv_heads", "width", "dropout"
    sizes = {name: value for name in names if (value := getattr(settings, name)) is not None}
    sizes |= {} if settings.tied else {"tied": False}
    config = pretrained.config_from_record(sizes | {"vocab_size": tokenizer.vocab_size})
    return _assemble(settings, config, tokenizer, None)


def resume(given: dict[str, Any], path: Path) -> Job:
    notes = pretrained.read_notes(path)
    with _blaming(path):
        check_notes(notes)
        check_stored(notes["settings"], notes["model"])
        config = pretrained.config_from_record(notes["model"])
        tokenizer = tokenizers.from_record(notes["tokenizer"])
    settings = for_resumed_run(given, notes["settings"])
    # Before the text, which may take long to read.
    saved = checkpoint.read(path)
    job = _assemble(settings, config, tokenizer, None, notes.get("text_version", 1))
    if job.trainer.corpus.digest != notes["progress"]["data_sha256"]:
        raise ArgumentError(
            "the text is not what this run was trained on, so it cannot continue; give the same "
            f"text with --data, or train on this with --init-from {path.parent}"
        )
    saved.notes["progress"].setdefault("comparison", _comparison_by_history(notes))
    with _blaming(path):
        job.trainer.restore(saved)
    return job


def _comparison_by_history(notes: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint that stores none."""
    settings = for_resumed_run({}, notes["settings"])
    losses = [val_loss for _, _, val_loss in notes["progress"]["history"]]
    return {"windows": settings.eval_batches * settings.batch, "losses": losses}


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise checkpoint.damaged(path, error) from None


def _assemble(
    settings: argparse.Namespace,
    config: Config,
    tokenizer: Tokenizer,
    weights: str | None,
    text_version: int = corpus.TEXT_VERSION,
) -> Job:
    backend, dtype = placement(settings)
    _check_fits(settings, config, backend, dtype)
    # Rank 0 goes first, so that the others find the tokens in its cache.
    world = parallel.current()
    if world.rank:
        world.sum(0)
    tokens = _read_corpus(settings, tokenizer, text_version)
    if world.rank == 0:
        world.sum(0)
    tokens.check_length(settings.context)

    seed(settings.seed)
    deterministic(settings.deterministic)
    model = (
        pretrained.build(config) if weights is None else pretrained.with_weights(config, weights)
    )
    if settings.init == "fan-in":
        initialize_by_fan_in(model, settings.tied)
    if settings.recompute:
        blocks = vars(model)["blocks"]
        for position, block in enumerate(blocks):
            blocks[position] = Recompute(block)
    recipe = Recipe(**{x.name: getattr(settings, x.name) for x in dataclasses.fields(Recipe)})
    trainer = Trainer(model.to(backend.device, dtype), tokens, recipe)
    return Job(settings, config, tokenizer, trainer, text_version)


def _read_corpus(settings: argparse.Namespace, tokenizer: Tokenizer, version: int) -> corpus.Corpus:
    identity = json.dumps(tokenizer._record())
    encoder = corpus.Encoder(tokenizer._encode_pieces, tokenizer.vocab_size, identity)
    if settings.data is None:
        return corpus.from_text(text.python_reference(), encoder)
    with warnings.catch_warnings():
        # Rank 0 has said the same.
        if parallel.current().rank:
            warnings.simplefilter("ignore")
        paths = [Path(x) for x in settings.data]
        return corpus.from_files(paths, settings.encoding, encoder, version)


def _check_fits(
    settings: argparse.Namespace, config: Config, backend: Backend, dtype: DType
) -> None:
    """Refuse at once what cannot fit. This counts too little, so it refuses nothing that would."""
    weights = config.width * (config.vocab_size + 4 * config.layers * config.width)
    kept = 16 + (config.layers - 1) * (1 if settings.recompute else 8)
    tokens = settings.batch // (settings.accumulate * parallel.current().size) * settings.context
    needed = 16 * weights + tokens * (kept * config.width + config.vocab_size) * dtype.itemsize
    if needed > backend.memory_bytes:
        raise OutOfMemoryError(
            f"out of memory on {backend.device}: this needs over {needed / 2**30:,.1f} GiB, and "
            f"there are {backend.memory_bytes / 2**30:,.1f}; lower --batch, --context, --width or "
            "--layers, or pass --accumulate or --recompute"
        )
