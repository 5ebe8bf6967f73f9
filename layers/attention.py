"""MultiHeadAttention."""

from typing import Any

import numpy as np

from minitorch_ut import ops
from minitorch_ut.core import modes
from minitorch_ut.core.layer import Layer, as_input
from minitorch_ut.core.ops.attention import self_attention_backward
from minitorch_ut.core.ops.checks import as_flag, as_number, check_sizes
from minitorch_ut.core.ops.creation import tensor
from minitorch_ut.core.ops.dense import LinearSaved
from minitorch_ut.core.ops.positions import BACKWARDS, FORWARDS, as_base, turn
from minitorch_ut.core.parameter import grad_buffer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError
from minitorch_ut.layers.cache import KVCache, NotCacheableError
from minitorch_ut.layers.linear import Linear
from minitorch_ut.layers.plain import is_plain


class MultiHeadAttention(Layer):
    """`attn(x)` is self-attention, and `attn(q, k, v)` cross-attention, on [batch, length, width].

    `qkv` projects to queries, keys and values, in that order of columns; `out` mixes the heads.
    `allow` and `key_lengths` are those of `ops.attention`. `dropout` acts on the weights. With
    `kv_heads`, groups of query heads share keys and values. With `rotary_base` (10000 is usual),
    self-attention's queries and keys get rotary positions.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kv_heads: int | None = None,
        rotary_base: float | None = None,
    ) -> None:
        super().__init__()
        name, kv_heads = "MultiHeadAttention", heads if kv_heads is None else kv_heads
        check_heads(name, width, heads, kv_heads, rotary_base)
        self.width, self.heads, self.kv_heads = width, heads, kv_heads
        self.causal = as_flag(name, "causal", causal)
        self.rotary_base = rotary_base
        self.dropout = as_number(name, "dropout", dropout, high=1)
        self.qkv = Linear(width, self._columns(2).stop, bias)
        self.out = Linear(width, width, bias)

    def forward(
        self,
        *inputs: Tensor,
        allow: Any = None,
        key_lengths: Any = None,
        cache: KVCache | None = None,
    ) -> Any:
        self._check(inputs)
        options = {"allow": allow, "key_lengths": key_lengths}
        options = {name: mask for name, mask in options.items() if mask is not None}
        if self.training and self.dropout:
            options["dropout"] = self.dropout
        if cache is not None:
            return self.out(self._decode(inputs, cache, options))
        heads, projections = self._heads(inputs)
        mixed, saved = ops.attention(*heads, causal=self.causal, **options)
        self.save(saved, projections)
        return self.out(_join_heads(mixed.swapaxes(1, 2)))

    def backward(self, grad: Tensor) -> Any:
        saved, projections = self.saved()
        grad = self._split_heads(self.out.backward(grad)).swapaxes(1, 2)
        if not projections:
            joined = self._turn(self_attention_backward(grad, saved), BACKWARDS)
            return self._qkv_backward(_join_heads(joined))
        grads = [_join_heads(part.swapaxes(1, 2)) for part in ops.attention_backward(grad, saved)]
        for part in (2, 1, 0):
            grads[part] = self._project_backward(grads[part], part, projections[part])
        return tuple(grads)

    def weights(self, *inputs: Any, allow: Any = None, key_lengths: Any = None) -> Tensor:
        """How much each query takes from each key, before dropout: [batch, heads, q_len, k_len]."""
        inputs = tuple(as_input(self, x) for x in inputs)
        self._check(inputs)
        with modes.no_grad():
            (q, k, _), _ = self._heads(inputs)
        # With the identity as its values, attention gives its weights.
        identity = tensor(np.eye(k.shape[2]), k.dtype, k.device)
        values = identity.broadcast_to((*k.shape[:3], k.shape[2]))
        masks = {"causal": self.causal, "allow": allow, "key_lengths": key_lengths}
        return ops.attention(q, k, values, **masks)[0]

    def _heads(self, inputs: tuple[Tensor, ...]) -> tuple[list[Tensor], tuple[Any, ...]]:
        """Queries, keys and values as [batch, heads, length, head width]; what `_project` saved."""
        if len(inputs) == 1:
            whole = self._turn(self._split_heads(self.qkv(inputs[0])), FORWARDS)
            parts = ops.split(whole, [self.heads, self.heads + self.kv_heads], axis=2)
            return [x.swapaxes(1, 2) for x in parts], ()
        projected, saved = zip(*map(self._project, inputs, range(3)), strict=True)
        return [self._split_heads(x).swapaxes(1, 2) for x in projected], saved

    def _decode(
        self, inputs: tuple[Tensor, ...], cache: KVCache, options: dict[str, Any]
    ) -> Tensor:
        if len(inputs) > 1 or not self.causal:
            raise NotCacheableError("only causal self-attention can decode from a cache")
        if options:
            # A model makes its mask from the call's own tokens, so it says nothing of cached ones.
            raise NotCacheableError(f"{' and '.join(options)} cannot be applied to cached keys")
        whole = self._split_heads(self.qkv(inputs[0]))
        if self.rotary_base is not None:
            whole = self._turn(whole, FORWARDS, cache.positions, cache.capacity)
        return _join_heads(cache._attend_joined(whole, self.kv_heads, whole.shape[3] ** -0.5))

    def _turn(self, qkv: Tensor, direction: float, *place: Any) -> Tensor:
        if self.rotary_base is None:
            return qkv
        return turn(qkv, self.heads + self.kv_heads, self.rotary_base, direction, *place)

    def _split_heads(self, x: Any) -> Tensor:
        """[batch, length, columns] as [batch, length, heads, head width], without a copy."""
        head_width = self.width // self.heads
        split: Tensor = x.reshape(*x.shape[:2], x.shape[2] // head_width, head_width)
        return split

    def _columns(self, part: int) -> slice:
        """Where `qkv` puts the queries (0), the keys (1) or the values (2)."""
        shared = self.width // self.heads * self.kv_heads
        return slice(
            *(0, self.width, self.width + shared, self.width + 2 * shared)[part : part + 2]
        )

    def _project(self, x: Tensor, part: int) -> tuple[Tensor, LinearSaved | None]:
        """One part of `qkv(x)`. A `qkv` that was replaced, as by an adapter, computes it all."""
        qkv, columns = self.qkv, self._columns(part)
        if not is_plain(qkv, Linear):
            return self.qkv(x)[..., columns], None
        weight, bias = _select(qkv.weight, columns), _select(qkv.bias, columns)
        return ops.linear(x, weight, bias, activation=qkv.activation)

    def _project_backward(self, grad: Tensor, part: int, saved: LinearSaved | None) -> Any:
        columns = self._columns(part)
        if saved is None:
            whole = ops.zeros((*grad.shape[:2], self._columns(2).stop), grad.dtype, grad.device)
            whole[..., columns] = grad
            return self._qkv_backward(whole)
        return ops.linear_backward(
            grad,
            saved,
            weight_grad=_select(grad_buffer(self.qkv.weight), columns),
            bias_grad=_select(grad_buffer(self.qkv.bias), columns),
            input_grad=self.needs_input_grad,
        )

    def _qkv_backward(self, grad: Tensor) -> Any:
        return (self.qkv.backward if self.needs_input_grad else self.qkv.backpropagate)(grad)

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) not in (1, 3) or any(x is None for x in inputs):
            raise ArgumentError(f"takes one input, or query, key and value; got {len(inputs)}")
        if len(inputs) == 3 and self.rotary_base is not None:
            raise ArgumentError("rotary positions are for self-attention, which takes one input")
        named = dict(
            zip(("input",) if len(inputs) == 1 else ("query", "key", "value"), inputs, strict=True)
        )
        problem = None
        for name, x in named.items():
            if x.ndim != 3:
                problem = problem or f"{name} must be [batch, length, width]"
            elif x.shape[2] != self.width:
                problem = problem or f"{name} has width {x.shape[2]}, expected {self.width}"
        if not problem and len({len(x) for x in inputs}) > 1:
            problem = "batch sizes differ"
        if not problem and len({x.shape[1] for x in inputs[1:]}) > 1:
            problem = "key and value have different lengths"
        if problem:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in named.items())
            raise ShapeError(f"{problem}; shapes were {shapes}")


def check_heads(owner: str, width: int, heads: int, kv_heads: int, rotary_base: Any) -> None:
    check_sizes(owner, width=width, heads=heads, kv_heads=kv_heads)
    if width % heads:
        raise ArgumentError(f"{owner}: {heads} heads do not divide width {width}")
    if heads % kv_heads:
        raise ArgumentError(f"{owner}: {kv_heads} kv_heads do not divide {heads} heads")
    if rotary_base is not None and as_base(owner, rotary_base) and width // heads % 2:
        raise ArgumentError(
            f"{owner}: rotary positions need heads of even width, got {width} / {heads}"
        )


def _join_heads(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def _select(x: Tensor | None, columns: slice) -> Tensor | None:
    return None if x is None else x[..., columns]
