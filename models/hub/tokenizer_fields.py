"""What a tokenizer keeps of tokenizer_config.json and generation_config.json."""

from typing import Any

from minitorch_ut.errors import ArgumentError
from minitorch_ut.models.hub.fields import checked, listed

SPECIAL_TOKENS = [f"{role}_token" for role in "bos eos pad unk sep cls mask".split()]
# One list, by its names in transformers 4 and 5.
TOKEN_LISTS = "additional_special_tokens", "extra_special_tokens"
SIDES = "padding_side", "truncation_side"


def class_defaults(
    given: dict[str, Any], config: dict[str, Any], definition: str
) -> dict[str, Any]:
    """The settings that transformers has from the tokenizer's class, which an export replaces."""
    if config.get("model_type") == "gpt2" and "<|endoftext|>" in definition:
        return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    if "LlamaTokenizer" in str(given.get("tokenizer_class")):
        return {"padding_side": "left"}
    return {}


def settings(given: dict[str, Any]) -> dict[str, Any]:
    """Of tokenizer_config.json or special_tokens_map.json, with each token as a plain string."""
    kept: dict[str, Any] = {}
    for name, value in given.items():
        if value is None or value == "":
            continue
        if name in SPECIAL_TOKENS:
            kept[name] = _token(name, value)
        elif name in TOKEN_LISTS and isinstance(value, dict):
            kept[name] = {role: _token(name, x) for role, x in value.items()}
        elif name in TOKEN_LISTS:
            kept[name] = [_token(name, x) for x in checked(name, value, list)]
        elif name in SIDES:
            if value not in ("left", "right"):
                raise ArgumentError(f"{name} must be 'left' or 'right', got {value!r:.80}")
            kept[name] = value
        elif name == "chat_template":
            # Several templates are kept by name, in a list or an object.
            kept[name] = value if isinstance(value, list | dict) else checked(name, value, str)
    return kept


def _token(name: str, value: Any) -> Any:
    return checked(name, value.get("content") if isinstance(value, dict) else value, str)


def generation(given: dict[str, Any]) -> dict[str, Any]:
    """Of generation_config.json: all but what tells how that file was written."""
    dropped = "_from_model_config", "_commit_hash", "transformers_version"
    kept = {name: x for name, x in given.items() if x is not None and name not in dropped}
    for name, kind in (("eos_token_id", int), ("stop_strings", str)):
        if name in kept:
            kept[name] = [x for x in listed(name, kept[name], kind) if x != ""]
    return kept
