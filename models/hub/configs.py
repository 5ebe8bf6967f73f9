"""Our configs, to and from config.json and a run's checkpoint."""

import dataclasses
import re
import warnings
from typing import Any, NamedTuple

from minitorch_ut.errors import ArgumentError
from minitorch_ut.models.gpt import GPTConfig
from minitorch_ut.models.hub.fields import checked
from minitorch_ut.models.llama import LlamaConfig

Config = GPTConfig | LlamaConfig


class Dialect(NamedTuple):
    config: type[Config]
    # transformers' classes that are this model; an export names the first.
    classes: tuple[str, ...]
    # By our name: their field, and the value that transformers takes when it is absent.
    fields: dict[str, tuple[str, Any]]
    # The fields that we have one way only, with the spellings of that way.
    fixed: dict[str, tuple[Any, ...]]


DIALECTS = {
    "gpt2": Dialect(
        GPTConfig,
        ("GPT2LMHeadModel", "GPT2Model"),
        {
            "vocab_size": ("vocab_size", 50257),
            "context": ("n_positions", 1024),
            "layers": ("n_layer", 12),
            "heads": ("n_head", 12),
            "width": ("n_embd", 768),
            "dropout": ("resid_pdrop", 0.1),
            "eps": ("layer_norm_epsilon", 1e-5),
        },
        {
            "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
            "tie_word_embeddings": (True,),
        },
    ),
    "llama": Dialect(
        LlamaConfig,
        ("LlamaForCausalLM", "LLaMAForCausalLM"),
        {
            "vocab_size": ("vocab_size", 32000),
            "context": ("max_position_embeddings", 2048),
            "layers": ("num_hidden_layers", 32),
            "heads": ("num_attention_heads", 32),
            "width": ("hidden_size", 4096),
            "dropout": ("attention_dropout", 0.0),
            "kv_heads": ("num_key_value_heads", 0),
            "hidden": ("intermediate_size", 11008),
            "rotary_base": ("rope_theta", 10000.0),
            "eps": ("rms_norm_eps", 1e-6),
            "tied": ("tie_word_embeddings", False),
        },
        {
            "hidden_act": ("silu", "swish"),
            "attention_bias": (False,),
            "mlp_bias": (False,),
        },
    ),
}
# Fields that change a model unless they are empty or have this value.
UNSUPPORTED = dict.fromkeys(
    "auto_map pruned_heads quantization_config rope_interleaved sliding_window".split()
) | {"is_causal": True, "partial_rotary_factor": 1}
# Fields that do not change the logits.
IGNORED = re.compile(
    r"_.*|summary_.*|output_.*|transformers.*|.*_token_id|.*_pdrop|(torch_)?dtype|id2label|label2id"
    r"|architectures|model_type|n_ctx|initializer_range|use_cache|task_specific_params"
    r"|pretraining_tp|is_llama_config|reorder_and_upcast_attn|gradient_checkpointing"
)


def architecture_of(config: Config) -> str:
    return next(name for name, dialect in DIALECTS.items() if isinstance(config, dialect.config))


def from_fields(given: dict[str, Any]) -> Config:
    fields = {name: value for name, value in given.items() if value is not None}
    dialect = DIALECTS.get(str(fields.get("model_type")))
    if dialect is None:
        raise _refusal("model_type", fields.get("model_type"), *DIALECTS)
    for name in checked("architectures", fields.get("architectures", []), list):
        if name not in dialect.classes:
            raise _refusal("architectures", name, dialect.classes[0])
    _lift_rope_fields(fields)
    for name, harmless in UNSUPPORTED.items():
        if (value := fields.pop(name, harmless)) != harmless and (value or harmless):
            raise _refusal(name, value)

    sizes = {
        ours: checked(theirs, fields.pop(theirs, default), type(default))
        for ours, (theirs, default) in dialect.fields.items()
    }
    config = dialect.config(**sizes)
    derived = {"n_inner": (4 * config.width,), "head_dim": (config.width // config.heads,)}
    for name, spellings in (dialect.fixed | derived).items():
        if (value := fields.pop(name, spellings[0])) not in spellings:
            raise _refusal(name, value, spellings[0])
    if unknown := [name for name in fields if not IGNORED.fullmatch(name)]:
        warnings.warn(f"config.json: ignoring unknown fields: {', '.join(unknown)}", stacklevel=5)
    return config


def _lift_rope_fields(fields: dict[str, Any]) -> None:
    """transformers 5 nests what version 4 kept at the top."""
    for name in ("rope_scaling", "rope_parameters"):
        nested = fields.pop(name, {})
        if not isinstance(nested, dict) or nested.get("rope_type", nested.get("type")) not in (
            None,
            "default",
        ):
            raise _refusal(name, nested)
        fields |= {key: value for key, value in nested.items() if key not in ("rope_type", "type")}


def _refusal(name: str, value: Any, *supported: Any) -> ArgumentError:
    choices = f"; expected {' or '.join(map(repr, supported))}" if supported else ""
    return ArgumentError(f"{name} = {value!r:.200} is not supported{choices}")


def to_fields(config: Config) -> dict[str, Any]:
    model_type = architecture_of(config)
    dialect = DIALECTS[model_type]
    fields: dict[str, Any] = {"model_type": model_type, "architectures": [dialect.classes[0]]}
    for ours, (theirs, default) in dialect.fields.items():
        if (value := getattr(config, ours)) is None and not isinstance(default, bool):
            raise ArgumentError(f"config.json has no way to say {ours}=None; save it with mt.save")
        # NumPy's numbers are not JSON.
        fields[theirs] = type(default)(value)
    fields |= {name: spellings[0] for name, spellings in dialect.fixed.items()}
    if isinstance(config, GPTConfig):
        fields |= dict.fromkeys(("attn_pdrop", "embd_pdrop"), fields["resid_pdrop"])
    return fields | {"dtype": "float32"}


def to_record(config: Config) -> dict[str, Any]:
    return {"arch": architecture_of(config), **dataclasses.asdict(config)}


def from_record(record: dict[str, Any]) -> Config:
    fields = dict(record)
    if (dialect := DIALECTS.get(str(fields.pop("arch", None)))) is None:
        raise _refusal("arch", record.get("arch"), *DIALECTS)
    for name, value in fields.items():
        if name not in dialect.fields:
            raise _refusal(name, value)
        checked(name, value, type(dialect.fields[name][1]))
    for field in dataclasses.fields(dialect.config):
        if field.default is dataclasses.MISSING and field.name not in fields:
            raise ArgumentError(f"{field.name} is missing")
    return dialect.config(**fields)
