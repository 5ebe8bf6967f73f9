"""Continue a prompt with a run's model, or with one from Hugging Face."""

import argparse
import sys

from minitorch_ut.cli import own_model
from minitorch_ut.cli.flags import AMOUNT, COUNT, POSITIVE, SHARE, add_placement, placement
from minitorch_ut.cli.terminal import printable
from minitorch_ut.core.layer import Layer
from minitorch_ut.models import from_pretrained, generate, load_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model", metavar="RUN_OR_NAME", help="a run, a checkpoint, or a Hugging Face name or folder"
    )
    add("--model", dest="builder", metavar="FILE.py:FUNCTION", help="as the run was trained with")
    add("--prompt", default="", metavar="TEXT", help="what to continue (default: nothing)")
    add("--max-tokens", type=COUNT, default=200, metavar="N", help="(default: 200)")
    add("--temperature", type=AMOUNT, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    add("--top-k", type=POSITIVE, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=SHARE, default=1.0, metavar="P", help="and from the fewest that sum to P")
    add("--seed", type=COUNT, metavar="N", help="(default: another each time)")
    add_placement(parser, "auto")


def run(options: argparse.Namespace) -> int:
    backend, dtype = placement(options)
    model, context = _open(options.model, options.builder)
    model.to(backend.device, dtype)
    tokenizer = load_tokenizer(options.model)
    if (length := len(tokenizer.encode_prompt(options.prompt))) > context:
        print(f"the prompt has {length} tokens; the model sees its last {context}", file=sys.stderr)
    sampling = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "seed")}
    pieces = generate(
        model, tokenizer, options.prompt, options.max_tokens, context=context, **sampling
    )
    print(printable(options.prompt), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()
    return 0


def _open(source: str, builder: str | None) -> tuple[Layer, int]:
    """The model and its context."""
    if (config := own_model.stored_config(source, builder)) is None or builder is None:
        model = from_pretrained(source)
        return model, model.config.context
    return own_model.Builder(builder).with_weights(config, source).eval(), config.context
