"""The step in JAX: one jitted function with donated buffers, and cuDNN's attention on a GPU."""

import functools
import itertools
import math

import jax
import numpy as np
import optax
from jax import numpy as jnp

from benchmarks.workloads import (
    CLIP_NORM,
    INITIAL_STD,
    LR,
    WEIGHT_DECAY,
    Classifier,
    Field,
    Language,
    Runner,
    Workload,
)


def gpt_weights(work: Language) -> dict:
    generator, width = np.random.default_rng(0), work.width

    def matrix(rows: int, columns: int, adds: int = 1) -> np.ndarray:
        values = generator.standard_normal((rows, columns), np.float32)
        return values * (INITIAL_STD / math.sqrt(adds))

    def linear(rows: int, columns: int, adds: int = 1) -> tuple:
        return matrix(rows, columns, adds), np.zeros(columns, np.float32)

    def block() -> dict:
        return {
            "attention_norm": norm,
            "qkv": linear(width, 3 * width),
            "out": linear(width, width, 2 * work.layers),
            "mlp_norm": norm,
            "up": linear(width, 4 * width),
            "down": linear(4 * width, width, 2 * work.layers),
        }

    norm = np.ones(width, np.float32), np.zeros(width, np.float32)
    tables = {"tokens": matrix(work.vocab_size, width), "positions": matrix(work.context, width)}
    blocks = [block() for _ in range(work.layers)]
    return jax.tree.map(jnp.array, {**tables, "blocks": blocks, "norm": norm})


def dense(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    return x @ weight.astype(x.dtype) + bias.astype(x.dtype)


def layer_norm(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    return (jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5) * gain + bias).astype(x.dtype)


def gpt_logits(weights: dict, ids: jax.Array, work: Language, on_gpu: bool) -> jax.Array:
    x = weights["tokens"][ids] + weights["positions"]
    x = x.astype(jnp.bfloat16) if on_gpu else x
    for block in weights["blocks"]:
        projected = dense(layer_norm(x, *block["attention_norm"]), *block["qkv"])
        q, k, v = jnp.unstack(projected.reshape(*ids.shape, 3, work.heads, -1), axis=2)
        kernel = "cudnn" if on_gpu else None
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x += dense(mixed.reshape(x.shape), *block["out"])
        hidden = jax.nn.gelu(dense(layer_norm(x, *block["mlp_norm"]), *block["up"]))
        x += dense(hidden, *block["down"])
    return layer_norm(x, *weights["norm"]) @ weights["tokens"].astype(x.dtype).T


def network_weights(work: Classifier | Field) -> dict:
    generator = np.random.default_rng(0)

    def layer(*shape: int) -> list:
        bound = math.prod(shape[:-1]) ** -0.5
        return [jnp.float32(generator.uniform(-bound, bound, x)) for x in (shape, shape[-1:])]

    return {
        "convolutions": [layer(3, 3, *channels) for channels in work.convolutions],
        "linears": [layer(*sizes) for sizes in itertools.pairwise(work.sizes)],
    }


def network_logits(
    weights: dict, x: jax.Array, work: Classifier | Field, on_gpu: bool
) -> jax.Array:
    x = jnp.moveaxis(x, 1, -1)
    for weight, bias in weights["convolutions"]:
        axes, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        x = jax.lax.conv_general_dilated(
            x, weight.astype(x.dtype), (1, 1), "SAME", None, None, axes
        )
        x = jax.nn.relu(x + bias.astype(x.dtype))
        x = jax.lax.reduce_window(x, -math.inf, jax.lax.max, window, window, "VALID")
    x = x.reshape(len(x), -1)
    for linear in weights["linears"][:-1]:
        x = jax.nn.relu(dense(x, *linear))
    return dense(x, *weights["linears"][-1])


def build(work: Workload, device: str, mode: str) -> Runner:
    jax.config.update("jax_platforms", device)
    initial_weights, logits_of = (
        (gpt_weights, gpt_logits)
        if isinstance(work, Language)
        else (network_weights, network_logits)
    )

    def loss_of(weights: dict, x: jax.Array, targets: jax.Array) -> jax.Array:
        logits = logits_of(weights, x, work, device != "cpu").astype(jnp.float32)
        if isinstance(work, Field):
            return optax.squared_error(logits, targets).mean()
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    optimizer = optax.chain(
        optax.clip_by_global_norm(CLIP_NORM), optax.adamw(LR, weight_decay=WEIGHT_DECAY)
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights: dict, moments: tuple, x: jax.Array, y: jax.Array) -> tuple:
        loss, grads = jax.value_and_grad(loss_of)(weights, x, y)
        changes, moments = optimizer.update(grads, moments, weights)
        return optax.apply_updates(weights, changes), moments, loss

    def steps():
        weights, batch = initial_weights(work), [jnp.asarray(x) for x in work.data()]
        if device != "cpu" and not isinstance(work, Language):
            batch[0] = batch[0].astype(jnp.bfloat16)
        moments = optimizer.init(weights)
        while True:
            weights, moments, loss = update(weights, moments, *batch)
            yield loss

    return Runner(steps().__next__, lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"])
