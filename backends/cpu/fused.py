"""The CPU's fused ops: each hands float32 to a Numba kernel, and the rest to its composite twin.

A method's docstring says what its kernel takes; `minitorch-ut doctor` prints it.
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32 as f32

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array, Replay
from minitorch_ut.backends.cpu.primitives import NumpyBackend, check_range
from minitorch_ut.backends.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import (
    AdamWOptions,
    AttentionOptions,
    SgdOptions,
    dropout_scale,
    dropout_threshold,
)
from minitorch_ut.backends.program import Program

if TYPE_CHECKING:
    from types import ModuleType

NO_VECTOR, NO_MATRIX, NO_KEY = np.empty(0, f32), np.empty((0, 0), f32), np.empty(0, np.int64)


def _all_float32(*arrays: Array | None) -> bool:
    return all(array is None or (array.dtype == FLOAT32 and array.size) for array in arrays)


def _writable_in_place(*arrays: Array | None) -> bool:
    return _all_float32(*arrays) and all(x is None or x.flags.c_contiguous for x in arrays)


class CpuBackend(NumpyBackend):
    @functools.cached_property
    def kernels(self) -> "ModuleType":
        # Numba takes a second to load, which a model on its way to a GPU should not pay.
        from minitorch_ut.backends.cpu import kernels

        return kernels

    def compile(self, program: Program, arguments: list[Array], state: list[Array]) -> Replay:
        run = super().compile(program, arguments, state)

        def replay(arguments: list[Array], state: list[Array]) -> tuple[list[Array], list[Array]]:
            with self.kernels.single_threaded:
                return run(arguments, state)

        return replay

    def _workers(self, x: Array) -> int:
        workers: int = self.kernels.workers_for(x.size)
        return workers

    def _flat(self, x: Array | None) -> Array:
        return NO_VECTOR if x is None else self.pack(x).reshape(-1)

    def _rows(self, x: Array | None) -> Array:
        return NO_MATRIX if x is None else self.pack(x).reshape(-1, x.shape[-1])

    def _bias(self, bias: Array | None, width: int) -> Array:
        return self.full((width,), 0, FLOAT32) if bias is None else self.pack(bias)

    def _gemm(self, out: Array, a: Array, b: Array, keep: float) -> None:
        grid = self.kernels.matmul.tile_grid(*out.shape, a.shape[1])
        with self.kernels.single_threaded:
            self.kernels.matmul.tiled(out, self.as_matrices(a), self.as_matrices(b), keep, *grid)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        if not _all_float32(a, b):
            return super().matmul(a, b, dtype)
        out = self.empty((*a.shape[:-1], b.shape[-1]), FLOAT32)
        if a.ndim == 2:
            self._gemm(out, a, b, 0)
        else:
            operands = out, self.as_matrices(a), self.as_matrices(b)
            with self.kernels.single_threaded:
                for outer in np.ndindex(a.shape[:-4]):
                    index = (None,) if a.ndim == 3 else outer
                    self.kernels.matmul.batched(*(x[index] for x in operands))
        return self.cast(out, dtype)

    def scatter_add(self, table: Array, ids: Array, rows: Array, what: str) -> Array | None:
        if not (_writable_in_place(table) and _all_float32(rows)):
            return super().scatter_add(table, ids, rows, what)
        check_range(ids, len(table), what)
        self.kernels.sums.scatter_add(table, self.cast(ids, INT64), self.pack(rows))
        return None

    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32"""
        if (bias is None and residual is None) or not _all_float32(x, weight):
            return super().linear(x, weight, bias, activation, residual)
        y = self.empty((len(x), weight.shape[1]), FLOAT32)
        matrices = self.as_matrices(x), self.as_matrices(weight)
        terms = self._bias(bias, y.shape[1]), self._rows(residual)
        grid = self.kernels.matmul.tile_grid(*y.shape, len(weight))
        with self.kernels.single_threaded:
            self.kernels.matmul.tiled_linear(y, *matrices, *terms, *grid)
        return self._activate_output(y, activation)

    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """float32"""
        if _all_float32(total, a, b):
            for out, left, right in ((total, a, b), (total.T, b.T, a.T)):
                if self.row_pitch(out):
                    self._gemm(out, left, right, 1)
                    return None
        return super().accumulate_matmul(total, a, b)

    def accumulate_rows(self, total: Array, rows: Array) -> Array | None:
        """float32"""
        if not (_writable_in_place(total) and _all_float32(rows)):
            return super().accumulate_rows(total, rows)
        self.kernels.sums.accumulate_rows(total, self.pack(rows), self._workers(rows))
        return None

    def activation(self, x: Array, kind: str) -> Array:
        """float32"""
        if not _all_float32(x):
            return super().activation(x, kind)
        y, family = self.empty(x.shape, FLOAT32), self.kernels.activations
        family.forward(self._flat(y), self._flat(x), family.KINDS[kind], self._workers(x))
        return y

    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """float32"""
        if not (_all_float32(x) and _writable_in_place(bias_grad)):
            return super().activation_backward(grad, x, kind, bias_grad)
        dx, family = self.empty(x.shape, FLOAT32), self.kernels.activations
        sums = self._flat(bias_grad)
        family.backward(
            dx, self.pack(grad), self.pack(x), family.KINDS[kind], sums, self._workers(x)
        )
        return dx, None

    def softmax(
        self, x: Array, dtype: DType, scale: float, allow: Array | None, causal: bool
    ) -> Array:
        """float32, unmasked"""
        if allow is not None or causal or not _all_float32(x):
            return super().softmax(x, dtype, scale, allow, causal)
        y = self.empty(x.shape, FLOAT32)
        self.kernels.softmax.forward(self._rows(y), self._rows(x), f32(scale))
        return self.cast(y, dtype)

    def softmax_backward(self, grad: Array, y: Array, scale: float) -> Array:
        """float32"""
        if not _all_float32(grad, y):
            return super().softmax_backward(grad, y, scale)
        dx = self.empty(y.shape, FLOAT32)
        self.kernels.softmax.backward(self._rows(dx), self._rows(grad), self._rows(y), f32(scale))
        return dx

    def layer_norm(self, x: Array, weight: Array, bias: Array | None, eps: float) -> Arrays:
        """float32"""
        if not _all_float32(x):
            return super().layer_norm(x, weight, bias, eps)
        y, stats = self.empty(x.shape, FLOAT32), self.empty((len(x), 2), FLOAT32)
        inputs = self.pack(x), self.pack(weight), self._bias(bias, len(weight))
        self.kernels.normalization.forward(y, stats, *inputs, f32(eps), self._workers(x))
        return y, stats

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
        """float32"""
        if not (_all_float32(x) and _writable_in_place(weight_grad, bias_grad)):
            return super().layer_norm_backward(
                grad, x, weight, stats, residual_grad, weight_grad, bias_grad
            )
        dx = self.empty(x.shape, FLOAT32)
        inputs = *map(self.pack, (grad, x, weight, stats)), self._rows(residual_grad)
        sums = self._flat(weight_grad), self._flat(bias_grad)
        self.kernels.normalization.backward(dx, *inputs, *sums, self._workers(x))
        return dx, None, None

    def _dropout_options(self, key: Array | None, p: float) -> tuple[Array, int, f32]:
        return NO_KEY if key is None else key, dropout_threshold(p), f32(dropout_scale(p))

    def dropout(self, x: Array, key: Array, p: float, residual: Array | None) -> Array:
        """float32"""
        if not _all_float32(x):
            return super().dropout(x, key, p, residual)
        y = self.empty(x.shape, FLOAT32)
        arrays = map(self._flat, (y, x, residual))
        self.kernels.dropout.forward(*arrays, *self._dropout_options(key, p), self._workers(x))
        return y

    def _attention_options(
        self, q: Array, k: Array, allow: Array | None, key: Array | None, options: AttentionOptions
    ) -> tuple[Any, ...]:
        scores = (*q.shape[:3], k.shape[2])
        if allow is None:
            mask = np.empty((*scores[:3], 0), BOOL)
        else:
            mask = self.view(allow, self.layout_of(np.broadcast_to(allow, scores)))
        workers = min(self.kernels.workers_for(math.prod(scores)), scores[0] * scores[1])
        scratch = self.empty((workers, 3, self.kernels.attention.BLOCK * scores[3]), FLOAT32)
        dropout = self._dropout_options(key, options.dropout)
        return mask, options.scale, options.causal, dropout, scratch

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        allow: Array | None,
        key: Array | None,
        options: AttentionOptions,
    ) -> Arrays:
        """float32"""
        if not _all_float32(q, k, v):
            return super().attention(q, k, v, allow, key, options)
        batch, heads, length, _ = q.shape
        out = self.empty((batch, length, heads, v.shape[3]), FLOAT32)
        rest = self._attention_options(q, k, allow, key, options)
        with self.kernels.single_threaded:
            self.kernels.attention.forward(out.swapaxes(1, 2), *map(self.as_rows, (q, k, v)), *rest)
        return out, None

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
        """float32"""
        if not _all_float32(q, k, v):
            return super().attention_backward(grad, q, k, v, out, memo, allow, key, options, joined)
        results, grads = self._empty_attention_grads(q, k, v, joined)
        rest = self._attention_options(q, k, allow, key, options)
        with self.kernels.single_threaded:
            self.kernels.attention.backward(*grads, *map(self.as_rows, (grad, q, k, v)), *rest)
        return results

    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        ignore_index: int,
        denominator: Array | None,
        overwrite: bool,
    ) -> Arrays:
        """float32"""
        if not _all_float32(logits):
            return super().cross_entropy(logits, targets, ignore_index, denominator, overwrite)
        targets = self.cast(targets, INT64)
        counted = targets[targets != ignore_index]
        check_range(counted, logits.shape[1], "target")
        share = 1 / np.float64(max(len(counted), 1) if denominator is None else denominator)
        in_place = overwrite and logits.flags.c_contiguous
        grad = logits if in_place else self.copy(logits, FLOAT32)
        losses = self.empty(targets.shape, FLOAT64)
        self.kernels.losses.cross_entropy(losses, grad, targets, ignore_index, f32(share))
        return np.array(losses.sum() * share, f32), None if in_place else grad

    def begin_step(self, grads: list[Array], counts: Array, active: Array) -> Arrays:
        """float32 masters"""
        if not _all_float32(*grads):
            return super().begin_step(grads, counts, active)
        square_sum = self.kernels.optimizers.square_sum
        total = sum(square_sum(self._flat(grad), self._workers(grad)) for grad in grads)
        # Squares that overflow float32 would overflow Adam's moments too.
        norm = np.array(np.sqrt(f32(total)))
        if np.isfinite(norm):
            counts += active
        else:
            counts[-1] += 1
        return norm, None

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
        """float32 masters"""
        if not (_all_float32(*weights) and np.isfinite(norm)):
            return super().sgd(weights, rounded, grads, velocities, lr, norm, options)
        clip, rate = self._clipped(1.0, norm, options.clip_norm), float(lr) * options.lr_scale
        factors = np.array([clip, rate, options.momentum, options.weight_decay], f32)
        for arrays in zip(weights, grads, velocities, strict=True):
            self.kernels.optimizers.sgd(*map(self._flat, arrays), factors, self._workers(arrays[0]))
        return self._round_only(weights, rounded, 4)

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
        """float32 masters"""
        if not (_all_float32(*weights) and np.isfinite(norm)):
            return super().adamw(
                weights, rounded, grads, means, squares, counts, positions, lr, norm, options
            )
        clip, rate = self._clipped(1.0, norm, options.clip_norm), float(lr) * options.lr_scale
        betas, steps = (options.beta1, options.beta2), counts.tolist()
        factors = {
            step: np.array(
                [clip, rate]
                + [1 - beta for beta in betas]
                + [1 / (1 - beta**step) for beta in betas]
                + [options.eps, options.weight_decay],
                f32,
            )
            for step in {steps[position] for position in positions}
        }
        for position, *arrays in zip(positions, weights, grads, means, squares, strict=True):
            self.kernels.optimizers.adamw(
                *map(self._flat, arrays), factors[steps[position]], self._workers(arrays[0])
            )
        return self._round_only(weights, rounded, 5)

    def _round_only(self, weights: list[Array], rounded: list[Array | None], lists: int) -> Arrays:
        """An optimizer's updates, when its kernel has written all but the bfloat16 copies."""
        copies = [None if copy is None else x for x, copy in zip(weights, rounded, strict=True)]
        return (*[None] * len(weights), *copies, *[None] * (len(weights) * (lists - 2)))
