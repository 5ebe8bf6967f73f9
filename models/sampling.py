"""Drawing tokens from a language model."""

from collections.abc import Sequence

import numpy as np

from minitorch_ut.core.capture import capture
from minitorch_ut.models.gpt import GPT


def sample(
    model: GPT, prompt: Sequence[int], count: int, temperature: float, seed: int
) -> list[int]:
    """`count` tokens to follow `prompt`. Past the context, the oldest tokens drop out of view."""
    generator, tokens = np.random.default_rng(seed), list(prompt)
    # One length serves every step, since padding on the right cannot reach a causal model's past.
    length = min(model.config.context, len(tokens) + count)
    predict = capture(model)(lambda ids: model(ids)[0])
    was_training = model.training
    model.eval()
    try:
        for _ in range(count):
            recent = np.array(tokens[-length:], np.int32)
            logits = predict(np.pad(recent, (0, length - len(recent)))[None])[len(recent) - 1]
            noisy = logits.numpy() + temperature * generator.gumbel(size=logits.shape)
            tokens.append(int(noisy.argmax()))
    finally:
        model.train(was_training)
    return tokens[len(prompt) :]
