"""The step in JAX: one jitted function with donated buffers, and cuDNN's attention on a GPU."""

import functools
import math

import jax
import numpy as np
import optax
from jax import numpy as jnp

from benchmarks.workloads import CLIP_NORM, INITIAL_STD, LR, WEIGHT_DECAY, Runner, Workload


def initial_weights(work: Workload) -> dict:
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


def loss_of(weights: dict, ids: jax.Array, targets: jax.Array, heads: int, on_gpu: bool):
    x = weights["tokens"][ids] + weights["positions"]
    x = x.astype(jnp.bfloat16) if on_gpu else x
    for block in weights["blocks"]:
        projected = dense(layer_norm(x, *block["attention_norm"]), *block["qkv"])
        q, k, v = jnp.unstack(projected.reshape(*ids.shape, 3, heads, -1), axis=2)
        kernel = "cudnn" if on_gpu else None
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x += dense(mixed.reshape(x.shape), *block["out"])
        hidden = jax.nn.gelu(dense(layer_norm(x, *block["mlp_norm"]), *block["up"]))
        x += dense(hidden, *block["down"])
    logits = layer_norm(x, *weights["norm"]) @ weights["tokens"].astype(x.dtype).T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets)
    return losses.mean()


def build(work: Workload, device: str, mode: str) -> Runner:
    jax.config.update("jax_platforms", device)
    optimizer = optax.chain(
        optax.clip_by_global_norm(CLIP_NORM), optax.adamw(LR, weight_decay=WEIGHT_DECAY)
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(weights: dict, moments: tuple, x: jax.Array, y: jax.Array) -> tuple:
        loss, grads = jax.value_and_grad(loss_of)(weights, x, y, work.heads, device != "cpu")
        changes, moments = optimizer.update(grads, moments, weights)
        return optax.apply_updates(weights, changes), moments, loss

    def steps():
        weights, batch = initial_weights(work), [jnp.asarray(x, jnp.int32) for x in work.data()]
        moments = optimizer.init(weights)
        while True:
            weights, moments, loss = update(weights, moments, *batch)
            yield loss

    return Runner(steps().__next__, lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"])
