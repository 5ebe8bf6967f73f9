"""From the flags of `train` to a trainer: new, from a pretrained model, or resumed."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import DType
from minitorch_ut.cli.flags import placement
from minitorch_ut.cli.settings import for_new_run, for_resumed_run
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
from minitorch_ut.training.recipe import Recipe


class Job(NamedTuple):
    settings: argparse.Namespace
    config: Config
    tokenizer: Tokenizer
    trainer: Trainer

    def notes(self) -> dict[str, Any]:
        """What a checkpoint needs, beside the trainer's state."""
        paths = self.settings.data and [str(Path(x).absolute()) for x in self.settings.data]
        return {
            "model": pretrained.config_record(self.config),
            "tokenizer": self.tokenizer._record(),
            "settings": vars(self.settings) | {"data": paths},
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
    settings = for_resumed_run(given, notes["settings"])
    config = pretrained.config_from_record(notes["model"])
    job = _assemble(settings, config, tokenizers.from_record(notes["tokenizer"]), None)
    if job.trainer.corpus.digest != notes["progress"]["data_sha256"]:
        raise ArgumentError(
            "the text is not what this run was trained on, so it cannot continue; give the same "
            f"text with --data, or train on this with --init-from {path.parent}"
        )
    job.trainer.restore(checkpoint.read(path))
    return job


def _assemble(
    settings: argparse.Namespace, config: Config, tokenizer: Tokenizer, weights: str | None
) -> Job:
    backend, dtype = placement(settings)
    _check_fits(settings, config, backend, dtype)
    # Rank 0 goes first, so that the others find the tokens in its cache.
    world = parallel.current()
    if world.rank:
        world.sum(0)
    tokens = _read_corpus(settings, tokenizer)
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
    return Job(
        settings, config, tokenizer, Trainer(model.to(backend.device, dtype), tokens, recipe)
    )


def _read_corpus(settings: argparse.Namespace, tokenizer: Tokenizer) -> corpus.Corpus:
    identity = json.dumps(tokenizer._record())
    encoder = corpus.Encoder(tokenizer._encode_pieces, tokenizer.vocab_size, identity)
    if settings.data is None:
        return corpus.from_text(text.python_reference(), encoder)
    return corpus.from_files(text.list_files(map(Path, settings.data)), settings.encoding, encoder)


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
