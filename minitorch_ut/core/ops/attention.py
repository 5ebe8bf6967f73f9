"""Scaled dot-product attention and its backward."""

from typing import Any, NamedTuple

from minitorch_ut.backends.dtypes import BOOL
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import AttentionOptions
from minitorch_ut.backends.views import broadcasts_to
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import as_flag, as_gradient, as_number, check_shape
from minitorch_ut.core.ops.creation import arange, as_floats, as_indices, as_tensors
from minitorch_ut.core.ops.indexing import gather_rows
from minitorch_ut.core.ops.random import next_key
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import DTypeError, ShapeError


class AttentionSaved(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    memo: Tensor | None
    allow: Tensor | None
    key: Tensor | None
    options: AttentionOptions


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    allow: Any = None,
    key_lengths: Any = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> tuple[Tensor, AttentionSaved]:
    """`softmax(scale * q @ k.T) @ v`, for inputs of [batch, heads, length, head width].

    `scale` is 1 / sqrt(head width) unless given. `allow` is True where a query may see a key, and
    broadcasts to [batch, heads, q_len, k_len]. `key_lengths` [batch] hides right padding. `causal`
    lines the last query up with the last key. A query that may see no key gives zeros. `k` and `v`
    may have fewer heads, each of which then serves a run of neighbouring query heads.
    """
    q, k, v = as_floats("attention", q, k, v)
    if not (
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[0] == k.shape[0]
        and k.shape[:3] == v.shape[:3]
        and q.shape[3] == k.shape[3]
        and 0 not in k.shape[1:]
        and q.shape[1] % k.shape[1] == 0
    ):
        raise ShapeError(
            "attention: expected q [batch, heads, q_len, width], k [batch, heads, k_len, width] "
            "and v [batch, heads, k_len, any], with a key, and heads of k and v that divide q's; "
            f"got {q.shape}, {k.shape}, {v.shape}"
        )
    allow = _mask(q, (*q.shape[:3], k.shape[2]), allow, key_lengths)
    options = AttentionOptions(
        q.shape[3] ** -0.5 if scale is None else as_number("attention", "scale", scale),
        as_flag("attention", "causal", causal),
        as_number("attention", "dropout", dropout, high=1),
    )
    key = next_key(q._backend) if options.dropout else None
    out, memo = dispatch.run("attention", q, k, v, allow, key, options)
    out = out.swapaxes(1, 2)
    return out, AttentionSaved(q, k, v, out, memo, allow, key, options)


def attention_backward(grad: Any, saved: AttentionSaved) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    dq, dk, dv = (part.swapaxes(1, 2) for part in _backward(grad, saved, joined=False))
    return dq, dk, dv


def self_attention_backward(grad: Any, saved: AttentionSaved) -> Tensor:
    """For q, k and v of one length: their gradients as [batch, length, all their heads, width]."""
    joined: Tensor = _backward(grad, saved, joined=True)
    return joined


def _backward(grad: Any, saved: AttentionSaved, joined: bool) -> Any:
    grad = as_gradient("attention_backward", grad, saved.out, saved.out.shape)
    return dispatch.run("attention_backward", grad, *saved, joined)


def _mask(q: Tensor, scores: Shape, allow: Any, key_lengths: Any) -> Tensor | None:
    """Both masks as one of four axes, which is all that back ends know of."""
    mask: Tensor | None = None
    if allow is not None:
        _, mask = as_tensors("attention", q, allow)
        if mask.dtype != BOOL:
            raise DTypeError(
                f"attention: allow must be booleans, True where attention is allowed; "
                f"got {mask.dtype}"
            )
        if not broadcasts_to(mask.shape, scores):
            raise ShapeError(
                f"attention: allow has shape {mask.shape}, which does not broadcast to "
                f"[batch, heads, q_len, k_len] = {scores}"
            )
        mask = mask[(None,) * (4 - mask.ndim)]
    if key_lengths is not None:
        lengths = as_indices("attention", "key_lengths", key_lengths, q)
        check_shape("attention", "key_lengths", lengths, scores[:1])
        positions = arange(scores[3] + 1, device=q.device)
        # Looking each length up checks its range on the device.
        lengths = gather_rows(positions, lengths, "attention", "key length")
        unpadded = positions[:-1] < lengths[:, None, None, None]
        mask = unpadded if mask is None else mask & unpadded
    return mask
