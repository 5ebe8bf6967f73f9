"""LayerNorm and RMSNorm."""

from collections.abc import Sequence
from typing import Any

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, can_add_into, has_kernel
from minitorch_ut.backends.cuda.launch import BLOCK, WARP, blocks_for, pack_size
from minitorch_ut.backends.dtypes import FLOAT32

# A row lives in registers, at most this many elements to a thread.
PER_THREAD = 32
MAX_BLOCKS_EACH = 2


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
        inputs = grad, x, weight, stats, centres, residual_grad
        return self._launch_norm_backward(inputs, weight_grad, bias_grad, None), None, None

    def layer_norm_backward_and_sum(self, inputs: list[Any], total: Array) -> Arrays:
        """float32, bfloat16, up to 8192 wide"""
        *read, weight_grad, bias_grad = inputs
        if not (_fits(read[1]) and can_add_into(weight_grad, bias_grad, total)):
            return super().layer_norm_backward_and_sum(inputs, total)
        return self._launch_norm_backward(read, weight_grad, bias_grad, total), None, None, None

    def _launch_norm_backward(self, inputs: Sequence[Any], *totals: Array | None) -> Array:
        """`totals` get the weight's gradient, the bias's, and the result's rows."""
        grad, x, weight, stats, centres, residual_grad = inputs
        grad, x, weight = map(self.pack, (grad, x, weight))
        residual_grad = self.pack_optional(residual_grad)
        dx = self.empty(x.shape, x.dtype)
        template, grid = _shape_kernel(centres, x, grad, weight, residual_grad)
        kernel, template = (
            "normalization.layer_norm_backward",
            (*template, int(totals[2] is not None)),
        )
        # Each block ends by adding to the totals, so there are no more than can run at once.
        at_once = min(self.launch.blocks_at_once(kernel, template, BLOCK, 0), MAX_BLOCKS_EACH)
        grid = min(grid, at_once * self.processors)
        with (
            self.column_sums(totals[0], grid) as weight_sums,
            self.column_sums(totals[1], grid) as bias_sums,
            self.column_sums(totals[2], grid) as dx_sums,
        ):
            sums = weight_sums, bias_sums, dx_sums
            args = *sums, dx, grad, x, weight, stats, residual_grad, len(x)
            self.launch(kernel, template, grid, args)
        return dx
