"""Opening a language model from a run or from Hugging Face, and writing one for transformers."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minitorch_ut import files
from minitorch_ut.backends import get_backend
from minitorch_ut.core import checkpoint
from minitorch_ut.core.ops.random import drawing_from
from minitorch_ut.errors import ArgumentError, DTypeError, FileError, OutOfMemoryError
from minitorch_ut.models import tokenizers
from minitorch_ut.models.gpt import GPT, GPTConfig
from minitorch_ut.models.hub import configs, weights
from minitorch_ut.models.hub.configs import Config
from minitorch_ut.models.hub.repository import WEIGHTS, Repository
from minitorch_ut.models.llama import Llama
from minitorch_ut.models.tokenizers import HubTokenizer, Tokenizer

Source = str | os.PathLike[str]
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def from_pretrained(name_or_folder: Source) -> GPT | Llama:
    """A model on the CPU, in float32 and in eval mode.

    It takes a GPT-2 or Llama model's name on Hugging Face, or its folder; a run's folder, for its
    best checkpoint; or one checkpoint of a run.
    """
    config = read_config(name_or_folder)
    return with_weights(config, name_or_folder).eval()


def read_config(source: Source) -> Config:
    if (path := checkpoint_in(source)) is not None:
        return config_from_record(read_notes(path)["model"])
    repository = Repository(os.fspath(source))
    if repository.find("config.json") is None:
        raise FileError(f"{source} holds no checkpoint of a run, and no config.json")
    with _naming(source):
        return configs.from_fields(repository.fields("config.json"))


def with_weights(config: Config, source: Source) -> GPT | Llama:
    least_bytes = 4 * config.width * (config.vocab_size + 4 * config.layers * config.width)
    if least_bytes > get_backend("cpu").memory_bytes:
        raise OutOfMemoryError(f"{source} needs over {least_bytes / 2**30:,.0f} GiB of memory")
    # The first weights are thrown away, so drawing them must not move the random state.
    with drawing_from(0):
        model = build(config)
    if (path := checkpoint_in(source)) is not None:
        checkpoint.load(model, path)
    else:
        with _naming(source):
            weights.set_from(model, Repository(os.fspath(source)).weights())
    return model


def load_tokenizer(name_or_folder: Source) -> Tokenizer:
    """The tokenizer of whatever `from_pretrained` takes, or of any model with a tokenizer.json."""
    if (path := checkpoint_in(name_or_folder)) is not None:
        return tokenizers.from_record(read_notes(path)["tokenizer"])
    repository = Repository(os.fspath(name_or_folder))
    if (definition := repository.text("tokenizer.json")) is None:
        raise FileError(f"{name_or_folder} has no tokenizer.json")
    given, config = repository.fields("tokenizer_config.json"), repository.fields("config.json")
    # GPT-2's tokenizer class supplies these in transformers.
    if config.get("model_type") == "gpt2" and "<|endoftext|>" in definition:
        given = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>") | given
    settings = {
        name: given[name]["content"] if isinstance(given[name], dict) else given[name]
        for name in SPECIAL_TOKENS
        if given.get(name)
    }
    if template := repository.text("chat_template.jinja") or given.get("chat_template"):
        settings["chat_template"] = template
    ends = config.get("eos_token_id")
    with _naming(name_or_folder):
        stop_ids = ends if isinstance(ends, list) else [] if ends is None else [ends]
        return HubTokenizer(definition, settings, stop_ids)


def save_pretrained(
    model: GPT | Llama, tokenizer: Tokenizer, folder: Source, *, overwrite: bool = False
) -> None:
    """Write float32 weights, the config and the tokenizer, for transformers' `from_pretrained`."""
    if not isinstance(model, GPT | Llama):
        raise DTypeError(f"transformers has no {type(model).__name__}; save it with mt.save")
    folder = Path(folder)
    definition, settings = tokenizer._hub_files()
    ids = {
        f"{name}_id": tokenizer.encode(settings[name])[-1] if name in settings else None
        for name in SPECIAL_TOKENS[:3]
    }
    ends = list(tokenizer.stop_ids)
    ids["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)  # type: ignore[assignment]
    # This class takes tokenizer.json as it is; a model's own would rebuild parts of it.
    settings = settings | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    texts = {
        "tokenizer.json": definition,
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "config.json": json.dumps(configs.to_fields(model.config) | ids, indent=2),
    }
    for name in (WEIGHTS, *texts):
        if not overwrite and (folder / name).exists():
            raise FileError(f"{folder / name} exists; choose another folder, or pass --overwrite")
    checkpoint.write_safetensors(folder / WEIGHTS, weights.to_tensors(model), {"format": "pt"})
    for name, text in texts.items():
        files.write_text(folder / name, text)


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except ArgumentError as error:
        raise FileError(f"{source}: {error}") from None


# What a run's checkpoint says of its model


def build(config: Config) -> GPT | Llama:
    return GPT(config) if isinstance(config, GPTConfig) else Llama(config)


def config_record(config: Config) -> dict[str, Any]:
    return {"arch": configs.architecture_of(config), **dataclasses.asdict(config)}


def config_from_record(record: dict[str, Any]) -> Config:
    fields = dict(record)
    return configs.DIALECTS[fields.pop("arch")].config(**fields)


def checkpoint_in(source: Source) -> Path | None:
    path = Path(source)
    places = path, path / checkpoint.BEST, path / checkpoint.LATEST
    return next((place for place in places if place.is_file()), None)


def read_notes(path: Path) -> dict[str, Any]:
    notes = checkpoint.read(path, lambda _: False).notes
    if "model" not in notes:
        raise FileError(
            f"{path} holds only weights, as mt.save writes; build the model, and use mt.load"
        )
    return notes
