"""The files of a model, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from minitorch_ut import files
from minitorch_ut.core.checkpoint import open_safetensors
from minitorch_ut.errors import FileError
from minitorch_ut.extras import require

HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = Path(name) if Path(name).is_dir() else None
        # A name under a folder that exists, such as runs/typo, was meant as a path.
        if self.folder is None and (
            not re.fullmatch(HUB_NAME, name) or Path(name.partition("/")[0]).exists()
        ):
            raise FileError(f"{name} is not a folder, a checkpoint or a Hugging Face model's name")

    def find(self, file: str) -> Path | None:
        if self.folder is not None:
            return self.folder / file if (self.folder / file).exists() else None
        hub = require("huggingface_hub", "hub", f"{self.name} is not a folder, and downloading it")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except Exception as error:  # Its errors are of many kinds, its HTTP client's among them.
            # Offline, a file that the cache lacks counts as absent if the model is there at all.
            is_cached = isinstance(hub.try_to_load_from_cache(self.name, "config.json"), str)
            if isinstance(error, hub.errors.RemoteEntryNotFoundError) or (
                isinstance(error, hub.errors.LocalEntryNotFoundError) and is_cached
            ):
                return None
            reason = " ".join(str(error).split())[:300]
            raise FileError(
                f"{self.name} is not a folder, and Hugging Face did not give it: {reason}"
            ) from None

    def text(self, file: str) -> str | None:
        if (path := self.find(file)) is None:
            return None
        with files.explained("read", path):
            try:
                return path.read_text("utf-8-sig")
            except UnicodeDecodeError as error:
                raise FileError(f"{path} is not UTF-8 text: {error}") from None

    def fields(self, file: str) -> dict[str, Any]:
        """Of a JSON file; none, if it is absent."""
        text = self.text(file)
        try:
            fields = {} if text is None else json.loads(text)
        except json.JSONDecodeError as error:
            raise FileError(f"{file} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise FileError(f"{file} of {self.name} is not a JSON object")
        return fields

    def weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        shards = [WEIGHTS]
        if self.find(WEIGHTS) is None:
            shards = sorted(set(self.fields(WEIGHT_INDEX).get("weight_map", {}).values())) or shards
        for shard in shards:
            if (path := self.find(Path(shard).name)) is None:
                raise FileError(
                    f"{self.name} has no {shard}; only safetensors are read, never pickles "
                    "such as pytorch_model.bin"
                )
            with open_safetensors(path) as file:
                yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
