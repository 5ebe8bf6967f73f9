"""transformers' tensors, to and from our parameters."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.errors import ArgumentError
from minitorch_ut.models.gpt import GPT
from minitorch_ut.models.llama import Llama, LlamaConfig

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

    parameter: Any
    columns: slice
    # Llama's Linears are stored [out, in]; GPT-2's are [in, out], as ours are.
    transposed: bool

    def view(self) -> Any:
        part = self.parameter[..., self.columns]
        return part.T if self.transposed else part


def _places(model: GPT | Llama) -> Iterator[tuple[str, Place]]:
    config, is_llama = model.config, isinstance(model, Llama)
    names, stem, blocks = (
        (LLAMA_NAMES, "model.", "layers") if is_llama else (GPT2_NAMES, "transformer.", "h")
    )
    for name, parameter in model.named_parameters():
        match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.*)\.(weight|bias)", name)
        if match is None or match[2] not in names:
            raise ArgumentError(f"transformers' {type(model).__name__} has no place for {name}")
        block, own, kind = match.groups()
        prefix = "" if own == "head" else stem + (f"{blocks}.{block}." if block else "")
        parts, cuts = names[own].split(), []
        if isinstance(config, LlamaConfig) and len(parts) > 1:
            shared = config.width // config.heads * config.kv_heads
            cuts = [config.width, config.width + shared] if len(parts) == 3 else [config.hidden]
        for part, start, stop in zip(parts, [0, *cuts], [*cuts, None], strict=True):
            place = Place(parameter, slice(start, stop), is_llama and own != "tokens")
            yield f"{prefix}{part}.{kind}", place


def to_tensors(model: GPT | Llama) -> dict[str, NDArray[Any]]:
    return {name: np.asarray(place.view(), np.float32) for name, place in _places(model)}


def set_from(model: GPT | Llama, tensors: Iterable[tuple[str, NDArray[Any]]]) -> None:
    """One tensor at a time, so that the file is never in memory beside the model."""
    waiting = {_bare(name): place for name, place in _places(model)}
    problems, tied_head = [], None
    for name, values in tensors:
        if (place := waiting.pop(_bare(name), None)) is not None:
            if values.shape == place.view().shape:
                place.view().assign(values)
            else:
                problems.append(f"{name} has shape {values.shape}, expected {place.view().shape}")
        elif name == HEAD:
            tied_head = values
        elif not CONSTANTS.fullmatch(name):
            problems.append(f"{name} is extra")

    if tied_head is not None:
        # A file may keep a tied pair under either name, or both.
        table_name, table = next(_places(model))
        if _bare(table_name) in waiting and tied_head.shape == table.view().shape:
            waiting.pop(_bare(table_name)).view().assign(tied_head)
        elif not np.array_equal(tied_head.astype(np.float32), table.view().numpy()):
            problems.append(f"{HEAD} differs from the embedding, but tie_word_embeddings is true")
    problems += [f"{name} is missing" for name in waiting]
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise ArgumentError(f"the weights do not fit config.json: {'; '.join(problems[:8])}{more}")


def _bare(name: str) -> str:
    return name.removeprefix("transformer.").removeprefix("model.")
