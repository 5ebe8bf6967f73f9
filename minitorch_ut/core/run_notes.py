"""What the metadata of a run's checkpoint must hold, checked before anything is built from it."""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from minitorch_ut.errors import ArgumentError

Shape = tuple[int, ...]


def _whole(least: int, bits: int = 63) -> Callable[[Any], bool]:
    return lambda x: type(x) is int and least <= x < 2**bits


def _number(x: Any) -> bool:
    return type(x) in (int, float) and abs(x) < 1e308


def _text(x: Any) -> bool:
    return isinstance(x, str)


def _one_of(*choices: Any) -> Callable[[Any], bool]:
    return lambda x: x in choices


# A form is a test of a value; a dict of forms; a tuple of them, for a list of that length; or a
# list of one, for a list of any length. A name that ends in "?" may be absent.
SIZE, COUNT = _whole(1), _whole(0)
GPT2: dict[str, Any] = dict.fromkeys(("vocab_size", "context", "layers", "heads", "width"), SIZE)
GPT2 |= {"dropout": lambda x: _number(x) and 0 <= x <= 1, "eps": lambda x: _number(x) and x >= 0}
LLAMA = GPT2 | {"kv_heads": SIZE, "hidden": SIZE, "tied": _one_of(True, False)}
LLAMA |= {"rotary_base": lambda x: _number(x) and x > 0}
MODELS = {"gpt2": GPT2, "llama": LLAMA}
SPECIAL_TOKENS = {f"{name}_token?": _text for name in ("bos", "eos", "pad", "unk")}
TOKENIZERS = {
    "bytes": {},
    "hub": {"definition": _text, "settings": SPECIAL_TOKENS, "stop_ids": [_whole(-(2**63))]},
}
RUN = {
    "model": {"arch": _one_of(*MODELS)},
    "tokenizer": {"kind": _one_of(*TOKENIZERS)},
    # `train` checks each setting as it checks its flag.
    "settings": {},
    "text_version?": _one_of(1, 2),
    "progress": {
        "step": COUNT,
        "history": [(COUNT, _number, _number)],
        "comparison?": {"windows": COUNT, "losses": [_number]},
        "data_sha256": _text,
        "data_generator": {
            "bit_generator": _one_of("PCG64"),
            "state": {"state": _whole(0, 128), "inc": _whole(0, 128)},
            "has_uint32": _whole(0, 1),
            "uinteger": _whole(0, 32),
        },
    },
}


def check(notes: dict[str, Any], shapes: Mapping[str, Shape]) -> None:
    """`shapes` are those of the file's tensors."""
    _check_form("", notes, RUN)
    model, tokenizer = notes["model"], notes["tokenizer"]
    _check_form("tokenizer", tokenizer, TOKENIZERS[tokenizer["kind"]])
    _check_form("model", model, fields := MODELS[model["arch"]])
    if unknown := model.keys() - {"arch", *fields}:
        raise ArgumentError(f"model.{min(unknown)} is not a field of {model['arch']}")
    for name, shape, sizes in _implied_shapes(model):
        if (found := shapes.get(name)) != shape:
            claim = ", ".join(f"{size} = {model[size]}" for size in sizes.split() if size in model)
            fact = "is missing" if found is None else f"has shape {found}"
            raise ArgumentError(f"the model has {claim}, but {name} {fact}")


def _check_form(name: str, value: Any, form: Any) -> None:
    if isinstance(form, dict) and isinstance(value, dict):
        for spelling, part in form.items():
            key = spelling.removesuffix("?")
            inner = f"{name}.{key}".removeprefix(".")
            if key in value:
                _check_form(inner, value[key], part)
            elif key == spelling:
                raise ArgumentError(f"{inner} is missing")
    elif isinstance(form, list) and isinstance(value, list):
        _check_form(name, value, tuple(form * len(value)))
    elif isinstance(form, tuple) and isinstance(value, list) and len(value) == len(form):
        for position, pair in enumerate(zip(value, form, strict=True)):
            _check_form(f"{name}[{position}]", *pair)
    elif not (callable(form) and form(value)):
        raise ArgumentError(f"{name} cannot be {reprlib.repr(value)}")


def _implied_shapes(model: dict[str, Any]) -> Iterator[tuple[str, Shape, str]]:
    """Tensors that bound the model's size by the file's, each with the fields that shape it."""
    width, heads = model["width"], model["heads"]
    yield "tokens.weight", (model["vocab_size"], width), "vocab_size width"
    if model["arch"] == "gpt2":
        yield "positions.weight", (model["context"], width), "context"
    qkv = width, (heads + 2 * model.get("kv_heads", heads)) * (width // heads)
    down = model.get("hidden", 4 * width), width
    for block in range(model["layers"]):
        yield f"blocks.{block}.attention.layer.heads.qkv.weight", qkv, "layers heads kv_heads"
        yield f"blocks.{block}.mlp.layer.down.weight", down, "width hidden"
