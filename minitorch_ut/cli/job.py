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
from minitorch_ut.cli import own_model
from minitorch_ut.cli.flags import placement
from minitorch_ut.cli.settings import check_stored, for_new_run, for_resumed_run
from minitorch_ut.core import checkpoint
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.modes import deterministic
from minitorch_ut.core.ops.random import seed
from minitorch_ut.errors import ArgumentError, OutOfMemoryError
from minitorch_ut.models import pretrained, tokenizers
from minitorch_ut.models.hub.configs import Config
from minitorch_ut.models.language import initialize_by_fan_in
from minitorch_ut.models.pretrained import OwnConfig
from minitorch_ut.models.tokenizers import ByteTokenizer, Tokenizer
from minitorch_ut.training import corpus, parallel, text
from minitorch_ut.training.language import NextToken, TextRun
from minitorch_ut.training.notes import OF_TRAIN, check_form
from minitorch_ut.training.recipe import Recipe


class Job(NamedTuple):
    settings: argparse.Namespace
    config: Config | OwnConfig
    tokenizer: Tokenizer
    trainer: TextRun


def start(given: dict[str, Any], folder: Path) -> Job:
    config: Config | OwnConfig | None
    if (source := given.get("init_from")) is not None:
        config = own_model.stored_config(source, given.get("model"))
        config = config or pretrained.read_config(source)
        settings = for_new_run(given, pretrained.config_record(config))
        if not isinstance(config, OwnConfig):
            config = dataclasses.replace(config, dropout=settings.dropout)
        return _assemble(settings, config, pretrained.load_tokenizer(source), folder, source)

    settings = for_new_run(given, None)
    name = settings.tokenizer
    tokenizer = ByteTokenizer() if name is None else pretrained.load_tokenizer(name)
    if settings.model is not None:
        config = OwnConfig(settings.model, "", tokenizer.vocab_size, settings.context)
    else:
        names = "arch", "context", "layers", "heads", "kv_heads", "width", "dropout"
        sizes = {name: value for name in names if (value := getattr(settings, name)) is not None}
        sizes |= {} if settings.tied else {"tied": False}
        config = pretrained.config_from_record(sizes | {"vocab_size": tokenizer.vocab_size})
    return _assemble(settings, config, tokenizer, folder, None)


def resume(given: dict[str, Any], path: Path) -> Job:
    notes, own = pretrained.read_notes(path), own_model.stored_config(path, given.get("model"))
    with _blaming(path):
        check_form(notes, OF_TRAIN)
        check_stored(notes["settings"], notes["model"])
        config = own or pretrained.config_from_record(notes["model"])
        tokenizer = tokenizers.from_record(notes["tokenizer"])
    settings = for_resumed_run(given, notes["settings"])
    # Before the text, which may take long to read.
    saved, text_version = checkpoint.read(path), notes.get("text_version", 1)
    job = _assemble(settings, config, tokenizer, path.parent, path if own else None, text_version)
    if job.trainer.corpus.digest != notes["progress"]["data_sha256"]:
        raise ArgumentError(
            "the text is not what this run was trained on, so it cannot continue; give the same "
            f"text with --data, or train on this with --init-from {path.parent}"
        )
    if own and job.trainer._parameter_names() != notes["progress"].get("parameters"):
        raise ArgumentError(
            f"--model {settings.model} has its parameters in another order than {path}, so the run "
            f"cannot continue; put them back, or start another with --init-from {path}"
        )
    saved.notes["progress"].setdefault("comparison", _comparison_by_history(notes))
    with _blaming(path):
        job.trainer._restore(saved)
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
    config: Config | OwnConfig,
    tokenizer: Tokenizer,
    folder: Path,
    weights: str | Path | None,
    text_version: int = corpus.TEXT_VERSION,
) -> Job:
    backend, dtype = placement(settings)
    recipe = Recipe(**{x.name: getattr(settings, x.name) for x in dataclasses.fields(Recipe)})
    deterministic(settings.deterministic)
    if isinstance(config, OwnConfig):
        # Before the text, which may take long to read.
        model, config = _own_model(settings, recipe, config, weights)
        optimizers = recipe.optimizers(model, config.vocab_size)
        tokens = _shared_corpus(settings, tokenizer, text_version)
    else:
        _check_fits(settings, config, backend, dtype)
        tokens = _shared_corpus(settings, tokenizer, text_version)
        model = _built_in_model(settings, config, weights).to(backend.device, dtype)
        optimizers = recipe.optimizers(model, config.vocab_size)

    paths = settings.data and [str(Path(x).absolute()) for x in settings.data]
    notes = {
        "model": pretrained.config_record(config),
        "tokenizer": tokenizer._record(),
        "settings": vars(settings) | {"data": paths},
        "text_version": text_version,
    }
    step = NextToken(model, tokens, recipe, is_own=isinstance(config, OwnConfig))
    is_tuned = settings.init_from is not None
    trainer = TextRun(step, optimizers, notes, folder, settings.tensorboard, is_tuned)
    return Job(settings, config, tokenizer, trainer)


def _built_in_model(settings: argparse.Namespace, config: Config, weights: Any) -> Layer:
    seed(settings.seed)
    model = (
        pretrained.build(config) if weights is None else pretrained.with_weights(config, weights)
    )
    if settings.init == "fan-in":
        initialize_by_fan_in(model, settings.tied)
    if settings.recompute:
        own_model.recompute_blocks(model)
    return model


def _own_model(
    settings: argparse.Namespace, recipe: Recipe, config: OwnConfig, weights: Any
) -> tuple[Layer, OwnConfig]:
    builder = own_model.Builder(settings.model, settings.seed)
    model = builder.build(config) if weights is None else builder.with_weights(config, weights)
    if settings.recompute:
        own_model.recompute_blocks(model)
    backend, dtype = placement(settings)
    model.to(backend.device, dtype)
    if not model.training:
        model.train()
    with builder.blamed("trying the model"):
        shape = recipe.rows_in_a_part(), recipe.context
        own_model.rehearse(model, config.vocab_size, shape, settings.recompute)
    return model, builder.config(config.vocab_size, config.context)


def _shared_corpus(
    settings: argparse.Namespace, tokenizer: Tokenizer, version: int
) -> corpus.Corpus:
    # Rank 0 goes first, so that the others find the tokens in its cache.
    world = parallel.current()
    if world.rank:
        world.sum(0)
    tokens = _read_corpus(settings, tokenizer, version)
    if world.rank == 0:
        world.sum(0)
    tokens.check_length(settings.context)
    return tokens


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
