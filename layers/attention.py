"""MultiHeadAttention."""

from typing import Any

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.attention import self_attention_backward
from minitorch_ut.core.ops.checks import as_number, check_sizes
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError
from minitorch_ut.layers.fusion import Fusion, call_and_add, can_fuse
from minitorch_ut.layers.linear import Linear


class MultiHeadAttention(Layer):
    """`attn(x)` is self-attention, and `attn(q, k, v)` cross-attention, on [batch, length, width].

    `qkv` projects to queries, keys and values, in that order of columns; `out` mixes the heads.
    `allow` and `key_lengths` are those of `ops.attention`. `dropout` acts on the weights.
    """

    _fusions = frozenset({Fusion.RESIDUAL})

    def __init__(
        self, width: int, heads: int, causal: bool = False, dropout: float = 0.0, bias: bool = True
    ) -> None:
        super().__init__()
        check_sizes("MultiHeadAttention", width=width, heads=heads)
        if width % heads:
            raise ArgumentError(f"MultiHeadAttention: {heads} heads do not divide width {width}")
        self.width, self.heads, self.causal = width, heads, causal
        self.dropout = as_number("MultiHeadAttention", "dropout", dropout, high=1)
        self.qkv = Linear(width, 3 * width, bias)
        self.out = Linear(width, width, bias)

    def forward(
        self,
        *inputs: Tensor,
        allow: Any = None,
        key_lengths: Any = None,
        _residual: Tensor | None = None,
    ) -> Any:
        self._check(inputs)
        if len(inputs) == 1:
            projected = ops.split(self.qkv(inputs[0]), 3, axis=-1)
        else:
            projected = [self._project(x, part) for part, x in enumerate(inputs)]
        mixed, saved = ops.attention(
            *map(self._split_heads, projected),
            causal=self.causal,
            allow=allow,
            key_lengths=key_lengths,
            dropout=self.dropout if self.training else 0.0,
        )
        self.save(saved, len(inputs))
        return call_and_add(self.out, [self._join_heads(mixed)], {}, _residual)

    def backward(self, grad: Tensor) -> Any:
        saved, input_count = self.saved()
        grad = self._split_heads(self.out.backward(grad))
        qkv_backward = self.qkv.backward if self.needs_input_grad else self.qkv.backpropagate
        if input_count == 1:
            joined = self_attention_backward(grad, saved)
            return qkv_backward(joined.reshape(*joined.shape[:2], 3 * self.width))
        grads = [self._join_heads(part) for part in ops.attention_backward(grad, saved)]
        return tuple([qkv_backward(self._widen(grads[part], part)) for part in (2, 1, 0)][::-1])

    def _split_heads(self, x: Any) -> Tensor:
        """[batch, length, width] as [batch, heads, length, head width], without a copy."""
        split: Tensor = x.reshape(*x.shape[:2], self.heads, self.width // self.heads)
        return split.swapaxes(1, 2)

    def _join_heads(self, x: Tensor) -> Tensor:
        return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], self.width)

    def _project(self, x: Tensor, part: int) -> Any:
        """One third of `qkv(x)`. A `qkv` that was replaced, as by an adapter, computes it all."""
        columns = slice(part * self.width, (part + 1) * self.width)
        if can_fuse(self.qkv, Fusion.COLUMNS):
            return self.qkv(x, _columns=columns)
        return self.qkv(x)[..., columns]

    def _widen(self, grad: Tensor, part: int) -> Tensor:
        """The gradient of what `_project` had `qkv` compute."""
        if can_fuse(self.qkv, Fusion.COLUMNS):
            return grad
        unused = ops.zeros_like(grad)
        return ops.concatenate([grad if i == part else unused for i in range(3)], axis=-1)

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) not in (1, 3) or any(x is None for x in inputs):
            raise ArgumentError(f"takes one input, or query, key and value; got {len(inputs)}")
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
