"""Time greedy decoding at batch 1 beside transformers' `generate`."""

import argparse
import sys
import tempfile
from importlib import metadata

import numpy as np

import minitorch_ut as mt
from benchmarks.contestant import OURS, Contestant, take_turns, turn_count
from benchmarks.workloads import Runner
from minitorch_ut.backends import get_backend

PROMPT, NEW_TOKENS = list(range(1000, 1016)), 128
# With a static cache, transformers compiles its decode step into a graph on a GPU.
PEERS = {"transformers": "dynamic", "transformers, static cache": "static"}


def build(model: str, device: str, mode: str) -> Runner:
    dtype = str(get_backend(device).training_dtype)
    if mode == "ours":
        ours = mt.models.from_pretrained(model).to(device, dtype)
        return Runner(
            lambda: list(mt.models.generate_tokens(ours, PROMPT, NEW_TOKENS, temperature=0)),
            get_backend(device).reserved_bytes,
            list,
        )
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    theirs.to("mps" if device == "metal" else device).generation_config.eos_token_id = None
    ids = torch.tensor([PROMPT], device=theirs.device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "cache_implementation": mode}
    return Runner(
        lambda: theirs.generate(ids, **options),
        torch.cuda.max_memory_allocated,
        lambda tokens: tokens[0, len(PROMPT) :].tolist(),
    )


def save_random_gpt2(folder: str) -> str:
    mt.seed(0)
    model = mt.models.GPT(mt.models.GPTConfig(50257, 1024, 12, 12, 768))
    mt.models.save_pretrained(model, mt.models.ByteTokenizer(), folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "metal"), default="auto")
    parser.add_argument(
        "--model", default="openai-community/gpt2", help="or `random`, for GPT-2 with no download"
    )
    parser.add_argument("--turns", type=turn_count, metavar="N", default=5)
    options = parser.parse_args()
    backend = get_backend(options.device)
    print(f"{backend.hardware()}, transformers {metadata.version('transformers')}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        model = save_random_gpt2(folder) if options.model == "random" else options.model
        everyone = [
            Contestant(name, "decoding", mode, model, backend.device)
            for name, mode in ({OURS: "ours"} | PEERS).items()
        ]
        take_turns(everyone, options.turns)
    if any(each.failed for each in everyone):
        sys.exit("a contestant failed")
    ours = everyone[0]
    print("\n| | ms a token | times ours (quartiles) | tokens as ours |\n| --- | --- | --- | --- |")
    agreed = [np.cumprod(np.equal(each.result, ours.result)).sum() for each in everyone]
    for each, count in zip(everyone, agreed, strict=True):
        pace = each.milliseconds / NEW_TOKENS
        print(f"| {each.name} | {pace:.3f} | {each.ratio_to(ours)} | {count} |")
    # In bfloat16, a near tie soon sends two right runs different ways.
    if min(agreed) < (NEW_TOKENS if backend.training_dtype == "float32" else 1):
        sys.exit("the tokens differ, so these times do not count")


if __name__ == "__main__":
    main()
