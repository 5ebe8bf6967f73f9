"""transformers' tensors, to and from our parameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.models import stored
from minitorch_ut.models.gpt import GPT
from minitorch_ut.models.hub.configs import Config
from minitorch_ut.models.llama import Llama, LlamaConfig
from minitorch_ut.models.stored import Stored

HEAD = "lm_head.weight"
# Masks and tables that older files hold, and that transformers ignores too.
CONSTANTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")

# By the start of our name. One of our Linears may be several of theirs, side by side.
GPT2_NAMES = {
    "tokens": "wte",
    "positions": "wpe",
    "attention.layer.norm": "ln_1",
    "attention.layer.heads.qkv": "attn.c_attn",
    "attention.layer.heads.out": "attn.c_proj",
    "mlp.layer.norm": "ln_2",
    "mlp.layer.up": "mlp.c_fc",
    "mlp.layer.down": "mlp.c_proj",
    "norm": "ln_f",
}
LLAMA_NAMES = {
    "tokens": "embed_tokens",
    "attention.layer.norm": "input_layernorm",
    "attention.layer.heads.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention.layer.heads.out": "self_attn.o_proj",
    "mlp.layer.norm": "post_attention_layernorm",
    "mlp.layer.up": "mlp.gate_proj mlp.up_proj",
    "mlp.layer.down": "mlp.down_proj",
    "norm": "norm",
    "head": "lm_head",
}


class Place(NamedTuple):
    """Where one of their tensors lies in one of our parameters."""

    parameter: str
    columns: slice
    # Llama's Linears are stored [out, in]; GPT-2's are [in, out], as ours are.
    transposed: bool
    # Of their tensor.
    shape: tuple[int, ...]

    def view(self, parameters: Mapping[str, Any]) -> Any:
        part = parameters[self.parameter][..., self.columns]
        return part.T if self.transposed else part


def _places(config: Config) -> Iterator[tuple[str, Place]]:
    """The embedding comes first."""
    is_llama = isinstance(config, LlamaConfig)
    names, stem, blocks = (
        (LLAMA_NAMES, "model.", "layers") if is_llama else (GPT2_NAMES, "transformer.", "h")
    )
    for name, shape in config._shapes().items():
        ((block, own, kind),) = re.findall(r"^(?:blocks\.(\d+)\.)?(.*)\.(weight|bias)$", name)
        prefix = "" if own == "head" else stem + (f"{blocks}.{block}." if block else "")
        parts, cuts, transposed = names[own].split(), [], is_llama and own != "tokens"
        if isinstance(config, LlamaConfig) and len(parts) > 1:
            shared = config.width // config.heads * config.kv_heads
            cuts = [config.width, config.width + shared] if len(parts) == 3 else [config.hidden]
        for part, start, stop in zip(parts, [0, *cuts], [*cuts, shape[-1]], strict=True):
            theirs = (*shape[:-1], stop - start)[:: -1 if transposed else 1]
            yield f"{prefix}{part}.{kind}", Place(name, slice(start, stop), transposed, theirs)


def to_tensors(model: GPT | Llama) -> dict[str, NDArray[Any]]:
    parameters = dict(model.named_parameters())
    return {name: np.asarray(x.view(parameters), np.float32) for name, x in _places(model.config)}


def match(config: Config, tensors: list[Stored]) -> list[tuple[Place, Stored]]:
    """Each place with its tensor, if the tensors are just those that `config` describes."""
    tensors = [x for x in tensors if not CONSTANTS.fullmatch(x.name)]
    stored.check_blocks("config.json", config.layers, (x.name for x in tensors))
    places = {_bare(name): place for name, place in _places(config)}
    expected = {name: place.shape for name, place in places.items()}
    found = {_bare(x.name): x for x in tensors}
    problems = [f"{x.name} is stored twice" for x in tensors if found[_bare(x.name)] is not x]

    # A file may keep a tied pair under either name, or both.
    table, head = next(iter(places)), None if HEAD in places else found.pop(HEAD, None)
    if head is not None:
        found.setdefault(table, head)
    problems += stored.unfit(expected, found)
    if head is not None and head is not found[table] and not _are_equal(head, found[table]):
        problems.append(f"{HEAD} differs from the embedding, but tie_word_embeddings is true")
    stored.refuse("config.json", problems + stored.missing(expected, found))
    return [(places[name], x) for name, x in found.items()]


def set_from(model: GPT | Llama, tensors: list[Stored]) -> None:
    """One tensor at a time, so that the file is never in memory beside the model."""
    parameters = dict(model.named_parameters())
    for place, x in match(model.config, tensors):
        place.view(parameters).assign(x.read())


def _are_equal(first: Stored, second: Stored) -> bool:
    if first.dtype not in stored.FLOATS or second.dtype not in stored.FLOATS:
        return False
    return np.array_equal(first.read().astype(np.float32), second.read().astype(np.float32))


def _bare(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")
