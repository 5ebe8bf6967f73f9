"""Every coarse op, written once for all back ends.

These are the definitions. A back end overrides the hot ones with fused kernels, and each kernel
is tested against the method here that it replaces.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from minitorch_ut.backends.contract import Array, Primitives, Scalar
from minitorch_ut.backends.dtypes import FLOAT32, DType, arithmetic_dtype
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import (
    AdamWOptions,
    AttentionOptions,
    SgdOptions,
    dropout_scale,
    dropout_threshold,
)

Method = TypeVar("Method", bound=Callable[..., Any])
Arrays = tuple[Array | None, ...]

COARSE_OPS: list[str] = []
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def coarse(method: Method) -> Method:
    COARSE_OPS.append(method.__name__)
    return method


class Backend(Primitives):
    def fused_ops(self) -> dict[str, str]:
        """For each coarse op with a kernel of its own, the inputs that the kernel takes."""
        return {
            op: getattr(type(self), op).__doc__ or "yes"
            for op in COARSE_OPS
            if getattr(type(self), op) is not getattr(Backend, op)
        }

    # Copies

    def identity(self, values: Array | Scalar) -> Array | Scalar:
        """As an update, this is an assignment."""
        return values

    def copy(self, x: Array, dtype: DType) -> Array:
        return self.elementwise("copy", [x], self.dtype_of(x), dtype)

    def cast(self, x: Array, dtype: DType) -> Array:
        """`x` packed and in `dtype`; itself, if it is so already."""
        if self.dtype_of(x) == dtype and self.layout_of(x).is_packed:
            return x
        return self.copy(x, dtype)

    def widen(self, x: Array) -> Array:
        return self.cast(x, arithmetic_dtype(self.dtype_of(x)))

    def full(self, shape: Shape, value: Scalar, dtype: DType) -> Array:
        return self.write(self.empty(shape, dtype), None, value)

    def concatenate(self, parts: Sequence[Array], axis: int, dtype: DType) -> Array:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        joined = self.empty(tuple(shape), dtype)
        layout, start = self.layout_of(joined), 0
        for part in parts:
            place = layout._replace(shape=part.shape, offset=start * layout.strides[axis])
            joined = self.write(joined, place, part)
            start += part.shape[axis]
        return joined

    # Linear

    @coarse
    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """`activation(x @ weight + bias)`, or `x @ weight + bias + residual`, for a 2-D `x`.

        The second result is the activation's input, unless the output serves as well (ReLU).
        """
        dtype = self.dtype_of(x)
        y = self.matmul(x, weight, arithmetic_dtype(dtype))
        for term in (bias, residual):
            if term is not None:
                y = y + self.widen(term)
        return self._activate_output(self.cast(y, dtype), activation)

    def _activate_output(self, y: Array, activation: str | None) -> Arrays:
        if activation is None:
            return y, None
        return self.activation(y, activation), None if activation == "relu" else y

    @coarse
    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """Update `total += a @ b`: a weight's gradient."""
        return total + self.matmul(a, b, self.dtype_of(total))

    @coarse
    def accumulate_rows(self, total: Array, rows: Array) -> Array | None:
        """Update `total += rows.sum(0)`: a bias's gradient."""
        return total + self.widen(rows).sum(0)

    # Activations

    @coarse
    def activation(self, x: Array, kind: str) -> Array:
        """`kind` is "relu", "gelu" (the tanh form) or "gelu_exact"."""
        wide = self.widen(x)
        y = self.xp.maximum(wide, 0) if kind == "relu" else wide * self._gelu_gate(wide, kind)
        return self.cast(y, self.dtype_of(x))

    @coarse
    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """The gradient of the 2-D input `x`, which is also summed into `bias_grad`."""
        xp, g, wide = self.xp, self.widen(grad), self.widen(x)
        if kind == "relu":
            dx = xp.where(wide <= 0, xp.zeros_like(g), g)
        else:
            gate = self._gelu_gate(wide, kind)
            if kind == "gelu":
                slope = 2 * GELU_SCALE * gate * (1 - gate) * (1 + 3 * GELU_CUBIC * wide * wide)
            else:
                slope = xp.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
            dx = g * (gate + wide * slope)
        summed = None if bias_grad is None else bias_grad + dx.sum(0)
        return self.cast(dx, self.dtype_of(x)), summed

    def _gelu_gate(self, x: Array, kind: str) -> Array:
        if kind == "gelu":
            return 0.5 + 0.5 * self.xp.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
        dtype = self.dtype_of(x)
        return 0.5 + 0.5 * self.elementwise("erf", [x * math.sqrt(0.5)], dtype, dtype)

    @coarse
    def softmax(
        self, x: Array, dtype: DType, scale: float, allow: Array | None, causal: bool
    ) -> Array:
        """Softmax of `scale * x` over the last axis. A row with nothing allowed gives zeros."""
        xp, scores = self.xp, self.widen(x) * scale
        allow = self._visible(x.shape, allow, causal)
        if allow is not None:
            scores = xp.where(allow, scores, xp.full_like(scores, -math.inf))
        peak = scores.max(-1, keepdims=True)
        weights = xp.exp(scores - xp.where(peak == -math.inf, xp.zeros_like(peak), peak))
        # A row that sees anything sums to at least 1, its peak's term.
        return self.cast(weights / xp.maximum(self._row_sums(weights), 1), dtype)

    def _row_sums(self, x: Array) -> Array:
        return self.reduce("sum", x, (x.ndim - 1,), self.dtype_of(x))

    def _visible(self, shape: Shape, allow: Array | None, causal: bool) -> Array | None:
        """`allow` and the causal mask as one, which anchors at the last query and key."""
        if not causal:
            return allow
        queries, keys = shape[-2:]
        past = self.xp.arange(keys) <= self.xp.arange(queries)[:, None] + (keys - queries)
        return past if allow is None else allow & past

    @coarse
    def softmax_backward(self, grad: Array, y: Array, scale: float) -> Array:
        g, weights = self.widen(grad), self.widen(y)
        dx = (g - (g * weights).sum(-1, keepdims=True)) * weights * scale
        return self.cast(dx, self.dtype_of(y))

    # Normalisation

    @coarse
    def layer_norm(self, x: Array, weight: Array, bias: Array | None, eps: float) -> Arrays:
        """Normalised rows, and each row's mean and inverse deviation as [rows, 2]."""
        wide = self.widen(x)
        mean = wide.mean(-1, keepdims=True)
        centred = wide - mean
        inverse = 1 / self.xp.sqrt((centred * centred).mean(-1, keepdims=True) + eps)
        y = centred * inverse * self.widen(weight)
        if bias is not None:
            y = y + self.widen(bias)
        stats = self.concatenate([mean, inverse], 1, self.dtype_of(wide))
        return self.cast(y, self.dtype_of(x)), stats

    @coarse
    def layer_norm_backward(
        self,
        grad: Array,
        x: Array,
        weight: Array,
        stats: Array,
        residual_grad: Array | None,
        weight_grad: Array | None,
        bias_grad: Array | None,
    ) -> Arrays:
        """The input's gradient plus `residual_grad`; updates the other two gradients."""
        g, inverse = self.widen(grad), stats[:, 1:]
        normal = (self.widen(x) - stats[:, :1]) * inverse
        scaled = g * self.widen(weight)
        along_normal = normal * (scaled * normal).mean(-1, keepdims=True)
        dx = (scaled - scaled.mean(-1, keepdims=True) - along_normal) * inverse
        if residual_grad is not None:
            dx = dx + self.widen(residual_grad)
        return (
            self.cast(dx, self.dtype_of(x)),
            None if weight_grad is None else weight_grad + (g * normal).sum(0),
            None if bias_grad is None else bias_grad + g.sum(0),
        )

    # Dropout. Masks are a hash of a key and an element's index, the same on every back end,
    # so backward draws the mask again instead of storing it.

    @coarse
    def next_key(self, state: Array) -> Arrays:
        """A key of two 32-bit words from `state` = [seed, draws], which it advances."""
        xp = self.xp
        low, high = state.astype(xp.uint32), (state >> 32).astype(xp.uint32)
        first = self._mix(self._mix(low[:1] + 0x3C6EF372) + low[1:])
        second = self._mix(self._mix(self._mix(high[:1] + 0x1E3779B9) + high[1:]) + low[1:])
        key = xp.concatenate([first, second ^ self._mix(low[:1])]).astype(xp.int64)
        return key, state + xp.arange(2)

    def _mix(self, bits: Array) -> Array:
        bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
        bits = (bits ^ (bits >> 15)) * 0x735A2D97
        return bits ^ (bits >> 15)

    def _random_bits(self, key: Array, shape: Shape) -> Array:
        """24 random bits for each element."""
        xp = self.xp
        index, words = xp.arange(math.prod(shape), dtype=xp.int64), key.astype(xp.uint32)
        low, high = index.astype(xp.uint32), (index >> 32).astype(xp.uint32)
        return (self._mix(self._mix(low + words[:1]) ^ (high + words[1:])) >> 8).reshape(shape)

    @coarse
    def dropout(self, x: Array, key: Array, p: float, residual: Array | None) -> Array:
        """Its own backward, given the same key."""
        scaled = self.widen(x) * dropout_scale(p)
        kept = self._random_bits(key, x.shape) >= dropout_threshold(p)
        y = self.xp.where(kept, scaled, self.xp.zeros_like(scaled))
        if residual is not None:
            y = y + self.widen(residual)
        return self.cast(y, self.dtype_of(x))

    # Attention. Inputs are [batch, heads, length, head width]; results are packed as
    # [batch, length, heads, head width], which is how the next Linear reads them.

    @coarse
    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        allow: Array | None,
        key: Array | None,
        options: AttentionOptions,
    ) -> Arrays:
        """The output, and a memo that only this back end's `attention_backward` reads."""
        dtype = self.dtype_of(q)
        scores = self.matmul(q, k.swapaxes(2, 3), arithmetic_dtype(dtype))
        weights = self.softmax(scores, dtype, options.scale, allow, options.causal)
        kept = weights if key is None else self.dropout(weights, key, options.dropout, None)
        return self.cast(self.matmul(kept, v, dtype).swapaxes(1, 2), dtype), weights

    @coarse
    def attention_backward(
        self,
        grad: Array,
        q: Array,
        k: Array,
        v: Array,
        out: Array,
        memo: Array | None,
        allow: Array | None,
        key: Array | None,
        options: AttentionOptions,
        joined: bool,
    ) -> Arrays:
        """The gradients of q, k and v; `joined`, as one array with three times the heads."""
        dtype, weights = self.dtype_of(q), memo
        kept: Array = weights
        weights_grad = self.matmul(grad, v.swapaxes(2, 3), arithmetic_dtype(dtype))
        if key is not None:
            kept = self.dropout(weights, key, options.dropout, None)
            weights_grad = self.dropout(weights_grad, key, options.dropout, None)
        scores_grad = self.softmax_backward(weights_grad, weights, options.scale)
        products = (scores_grad, k), (scores_grad.swapaxes(2, 3), q), (kept.swapaxes(2, 3), grad)
        grads = [self.matmul(a, b, dtype).swapaxes(1, 2) for a, b in products]
        if joined:
            return (self.concatenate(grads, 2, dtype),)
        return tuple(self.cast(part, dtype) for part in grads)

    def _empty_attention_grads(
        self, q: Array, k: Array, v: Array, joined: bool
    ) -> tuple[Arrays, list[Array]]:
        """For a fused backward: its results, and dq, dk and dv as views shaped like the inputs."""
        batch, heads, length, width = q.shape
        dtype = self.dtype_of(q)
        if joined:
            results: Any = (self.empty((batch, length, 3 * heads, width), dtype),)
            parts = [results[0][:, :, i * heads : (i + 1) * heads] for i in range(3)]
        else:
            parts = [self.empty((batch, x.shape[2], heads, x.shape[3]), dtype) for x in (q, k, v)]
            results = tuple(parts)
        return results, [part.swapaxes(1, 2) for part in parts]

    # Loss

    @coarse
    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        ignore_index: int,
        denominator: Array | None,
        overwrite: bool,
    ) -> Arrays:
        """The loss over [rows, classes], and its gradient: with `overwrite`, as an update."""
        xp, wide = self.xp, self.widen(logits)
        counted = (targets != ignore_index)[:, None]
        classes = xp.arange(logits.shape[1], dtype=xp.int32)
        labels = xp.where(counted[:, 0], targets, xp.zeros_like(targets))
        # Gathering the labels checks their range, and `valid` is NaN for a bad one.
        valid = self.gather(self.full((len(classes), 1), 1, FLOAT32), labels, "target")
        is_target, zeros = classes == labels[:, None], xp.zeros_like(wide)
        shifted = wide - wide.max(-1, keepdims=True)
        log_p = (shifted - xp.log(self._row_sums(xp.exp(shifted)))) * valid
        if denominator is None:
            denominator = xp.maximum(counted.sum(), 1)
        share = 1 / self.cast(denominator, self.dtype_of(wide))
        loss = xp.where(counted & is_target, -log_p, zeros).sum() * share
        grad = xp.where(counted, (xp.exp(log_p) - is_target) * share, zeros)
        return self.cast(loss, self.dtype_of(wide)), self.cast(grad, self.dtype_of(logits))

    # Optimizers. `weights` are master values, and `rounded` their bfloat16 copies or `None`s.

    @coarse
    def begin_step(self, grads: list[Array], counts: Array, active: Array) -> Arrays:
        """The gradients' norm; updates `counts`, the steps of each parameter and then the skips.

        `active` is 1 for each parameter that is trained, and 0 for the others and the skips.
        """
        xp = self.xp
        norm = xp.sqrt(sum((grad * grad).sum() for grad in grads))
        skip = (xp.arange(len(counts)) == len(counts) - 1).astype(counts.dtype)
        counts = counts + xp.where(xp.isfinite(norm), active, skip)
        return self.cast(norm, self.dtype_of(norm)), counts

    @coarse
    def sgd(
        self,
        weights: list[Array],
        rounded: list[Array | None],
        grads: list[Array],
        velocities: list[Array | None],
        lr: Array,
        norm: Array,
        options: SgdOptions,
    ) -> Arrays:
        """Updates the four lists, in that order."""
        updated = []
        for weight, grad, velocity in zip(weights, grads, velocities, strict=True):
            change = self._clipped(grad, norm, options.clip_norm) + options.weight_decay * weight
            if velocity is not None:
                change = options.momentum * velocity + change
                velocity = self._unless_skipped(norm, change, velocity)
            rate = self.cast(lr, self.dtype_of(weight)) * options.lr_scale
            weight = self._unless_skipped(norm, weight - rate * change, weight)
            updated.append((weight, weight, 0, velocity))
        return tuple(value for column in zip(*updated, strict=True) for value in column)

    @coarse
    def adamw(
        self,
        weights: list[Array],
        rounded: list[Array | None],
        grads: list[Array],
        means: list[Array],
        squares: list[Array],
        counts: Array,
        positions: Shape,
        lr: Array,
        norm: Array,
        options: AdamWOptions,
    ) -> Arrays:
        """Updates the five lists, in that order. Weight `i` is at step `counts[positions[i]]`."""
        xp, beta1, beta2 = self.xp, options.beta1, options.beta2
        updated = []
        for weight, grad, mean, square, position in zip(
            weights, grads, means, squares, positions, strict=True
        ):
            dtype = self.dtype_of(weight)
            step, rate = self.cast(counts[position], dtype), self.cast(lr, dtype) * options.lr_scale
            grad = self._clipped(grad, norm, options.clip_norm)
            mean = self._unless_skipped(norm, beta1 * mean + (1 - beta1) * grad, mean)
            square = self._unless_skipped(norm, beta2 * square + (1 - beta2) * grad * grad, square)
            deviation = xp.sqrt(square / self._unbias(beta2, step)) + options.eps
            change = mean / self._unbias(beta1, step) / deviation + options.weight_decay * weight
            weight = self._unless_skipped(norm, weight - rate * change, weight)
            updated.append((weight, weight, 0, mean, square))
        return tuple(value for column in zip(*updated, strict=True) for value in column)

    def _unbias(self, beta: float, step: Array) -> Array:
        """`1 - beta ** step`, without the cancellation."""
        return -self.xp.expm1(step * math.log(beta)) if beta else 1.0

    def _clipped(self, grad: Array, norm: Array, clip_norm: float) -> Array:
        return grad * self.xp.minimum(clip_norm / (norm + 1e-6), 1)

    def _unless_skipped(self, norm: Array, new: Array, old: Array) -> Array:
        return self.xp.where(self.xp.isfinite(norm), new, old)
