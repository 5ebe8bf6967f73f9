"""Opening a language model and its tokenizer, from a run or from Hugging Face."""

import math
import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from minitorch_ut.backends import get_backend
from minitorch_ut.core import checkpoint
from minitorch_ut.core.ops.checks import check_sizes
from minitorch_ut.core.ops.random import drawing_from
from minitorch_ut.errors import ArgumentError, FileError, OutOfMemoryError
from minitorch_ut.models import stored, tokenizers
from minitorch_ut.models.gpt import GPT, GPTConfig
from minitorch_ut.models.hub import configs, tokenizer_fields, weights
from minitorch_ut.models.hub.configs import Config
from minitorch_ut.models.hub.fields import checked, listed, naming
from minitorch_ut.models.hub.repository import Repository
from minitorch_ut.models.llama import Llama
from minitorch_ut.models.tokenizers import HubFiles, HubTokenizer, Tokenizer

Source = str | os.PathLike[str]


def from_pretrained(name_or_folder: Source) -> GPT | Llama:
    """A model on the CPU, in float32 and in eval mode.

    It takes a GPT-2 or Llama model's name on Hugging Face, or its folder; a run's folder, for its
    best checkpoint; or one checkpoint of a run.
    """
    config = read_config(name_or_folder)
    return with_weights(config, name_or_folder).eval()


def read_config(source: Source) -> Config:
    """It is checked against the shapes of the weights, so a damaged one builds nothing."""
    if (path := checkpoint_in(source)) is not None:
        if (own := own_config(notes := read_notes(path))) is not None:
            raise needs_its_code(source, own)
        return config_from_record(notes["model"])
    repository = Repository(os.fspath(source))
    if repository.find("config.json") is None:
        raise FileError(f"{source} holds no checkpoint of a run, and no config.json")
    config = repository.parsed("config.json", configs.from_fields)
    with naming(source):
        weights.match(config, repository.weights())
    return config


def with_weights(config: Config, source: Source) -> GPT | Llama:
    needed = 4 * sum(map(math.prod, config._shapes().values()))
    if needed > get_backend("cpu").memory_bytes:
        raise OutOfMemoryError(f"{source} needs over {needed / 2**30:,.0f} GiB of memory")
    # The first weights are thrown away, so drawing them must not move the random state.
    with drawing_from(0):
        model = build(config)
    if (path := checkpoint_in(source)) is not None:
        checkpoint.load(model, path)
    else:
        with naming(source):
            weights.set_from(model, Repository(os.fspath(source)).weights())
    return model


def load_tokenizer(name_or_folder: Source) -> Tokenizer:
    """The tokenizer of whatever `from_pretrained` takes, or of any model with a tokenizer.json.

    Its `stop_ids` are its own end of text, and those in config.json and generation_config.json.
    """
    if (path := checkpoint_in(name_or_folder)) is not None:
        return tokenizers.from_record(read_notes(path)["tokenizer"], f"{path}: its tokenizer")
    repository = Repository(os.fspath(name_or_folder))
    if (definition := repository.text("tokenizer.json")) is None:
        raise FileError(f"{name_or_folder} has no tokenizer.json")
    config, given = repository.fields("config.json"), repository.fields("tokenizer_config.json")
    settings = repository.parsed("special_tokens_map.json", tokenizer_fields.settings)
    given = tokenizer_fields.class_defaults(given, config, definition) | settings | given
    with naming(f"{name_or_folder}: tokenizer_config.json"):
        settings = tokenizer_fields.settings(given)
    if template := repository.text("chat_template.jinja"):
        settings["chat_template"] = template
    generation = repository.parsed("generation_config.json", tokenizer_fields.generation)
    with naming(f"{name_or_folder}: config.json"):
        ends = listed("eos_token_id", config.get("eos_token_id"), int)
    return HubTokenizer(
        HubFiles(definition, settings, generation),
        ends + generation.get("eos_token_id", []),
        f"{name_or_folder}: tokenizer.json",
    )


# What a run's checkpoint says of its model


config_from_record = configs.from_record
OWN = "own"


class OwnConfig(NamedTuple):
    """Of a model from `train --model`. Its `source` is only ever shown, and never run."""

    source: str
    # Of that file.
    sha256: str
    vocab_size: int
    context: int


def config_record(config: Config | OwnConfig) -> dict[str, Any]:
    if isinstance(config, OwnConfig):
        return {"arch": OWN, **config._asdict()}
    return configs.to_record(config)


def own_config(notes: dict[str, Any]) -> OwnConfig | None:
    if (record := notes["model"]).get("arch") != OWN:
        return None
    kinds = OwnConfig.__annotations__.items()
    config = OwnConfig(*[checked(name, record.get(name), kind) for name, kind in kinds])
    check_sizes("its model", vocab_size=config.vocab_size, context=config.context)
    return config


def needs_its_code(source: Source, config: OwnConfig) -> ArgumentError:
    return ArgumentError(
        f"{source} was trained with --model, and code is never run because a checkpoint names it; "
        f"if you trust that file, pass --model {shlex.quote(config.source)} to train or generate. "
        "In Python, build the model and use mt.load; it cannot be exported to transformers"
    )


def build(config: Config) -> GPT | Llama:
    return GPT(config) if isinstance(config, GPTConfig) else Llama(config)


def checkpoint_in(source: Source) -> Path | None:
    path = Path(source)
    places = path, path / checkpoint.BEST, path / checkpoint.LATEST
    return next((place for place in places if place.is_file()), None)


def read_notes(path: Path) -> dict[str, Any]:
    """Its `tokenizer` is well formed, and a built-in `model` describes the file's tensors."""
    notes = checkpoint.read(path, lambda _: False).notes
    if "model" not in notes:
        raise FileError(
            f"{path} holds only weights, as mt.save writes; build the model, and use mt.load"
        )
    with naming(f"{path} is damaged"):
        tokenizers.parse_record(checked("tokenizer", notes.get("tokenizer"), dict))
        checked("model", notes["model"], dict)
        if own_config(notes) is not None:
            return notes
        config = config_from_record(notes["model"])
        found = {x.name: x for x in stored.stored_in(path) if checkpoint.is_of_model(x.name)}
        stored.check_blocks("its config", config.layers, found)
        shapes = config._shapes()
        stored.refuse("its config", stored.unfit(shapes, found) + stored.missing(shapes, found))
    return notes
