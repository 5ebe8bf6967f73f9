"""LayerNorm and RMSNorm."""

from typing import Any

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, can_add_into, has_kernel
from minitorch_ut.backends.cuda.launch import BLOCK, WARP, blocks_for, pack_size
from minitorch_ut.backends.dtypes import FLOAT32

# A row lives in registers, at most this many elements to a thread.
PER_THREAD = 32


def _fits(x: Array) -> bool:
    return has_kernel(x) and x.shape[1] <= PER_THREAD * BLOCK


def _shape_kernel(centres: bool, x: Array, *others: Array | None) -> tuple[tuple[Any, ...], int]:
    """The template arguments, and the number of blocks that gives each row its own threads."""
    rows, width = x.shape
    lanes = WARP if width <= PER_THREAD * WARP else BLOCK
    # Narrower accesses are better than idle lanes.
    pack = pack_size(width // lanes if width % (4 * lanes) == 0 else width, x, *others)
    return (x.dtype, width, pack, lanes, int(centres)), blocks_for(rows, BLOCK // lanes)


class NormalizationOps(FusedOps):
    def layer_norm(
        self, x: Array, weight: Array, bias: Array | None, eps: float, centres: bool
    ) -> Arrays:
        """float32, bfloat16, up to 8192 wide"""
        if not _fits(x):
            return super().layer_norm(x, weight, bias, eps, centres)
        inputs = [self.pack_optional(each) for each in (x, weight, bias)]
        y, stats = self.empty(x.shape, x.dtype), self.empty((len(x), 2), FLOAT32)
        template, grid = _shape_kernel(centres, *inputs)
        self.launch("normalization.layer_norm", template, grid, (y, stats, *inputs, len(x), eps))
        return y, stats

    def layer_norm_backward(
        self,
        grad: Array,
        x: Array,
        weight: Array,
        stats: Array,
        centres: bool,
        residual_grad: Array | None,
        weight_grad: Array | None,
        bias_grad: Array | None,
    ) -> Arrays:
        """float32, bfloat16, up to 8192 wide"""
        if not (_fits(x) and can_add_into(weight_grad, bias_grad)):
            return super().layer_norm_backward(
                grad, x, weight, stats, centres, residual_grad, weight_grad, bias_grad
            )
        grad, x, weight, residual_grad = map(self.pack_optional, (grad, x, weight, residual_grad))
        dx = self.empty(x.shape, x.dtype)
        template, grid = _shape_kernel(centres, x, grad, weight, residual_grad)
        grid = min(grid, 2 * self.processors)
        with (
            self.column_sums(weight_grad, grid) as weight_sums,
            self.column_sums(bias_grad, grid) as bias_sums,
        ):
            args = weight_sums, bias_sums, dx, grad, x, weight, stats, residual_grad, len(x)
            self.launch("normalization.layer_norm_backward", template, grid, args)
        return dx, None, None
