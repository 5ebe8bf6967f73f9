"""BatchNorm."""

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, can_add_into, has_kernel
from minitorch_ut.backends.cuda.launch import WIDE_BLOCK, blocks_for, pack_size
from minitorch_ut.backends.dtypes import FLOAT32


class BatchNormOps(FusedOps):
    def _centred_sums(self, grad: Array | None, x: Array, moments: Array | None) -> Array:
        sums, pack = self.full((2, x.shape[1]), 0, FLOAT32), pack_size(x.shape[1], x, grad)
        grid = self.column_grid(x, pack)
        with (
            self.column_sums(sums[0], grid[1]) as plain,
            self.column_sums(sums[1], grid[1]) as product,
        ):
            args = plain, product, grad, x, moments, *x.shape
            self.launch("batch_norm.centred_sums", (x.dtype, pack), grid, args)
        return sums

    def batch_moments(
        self, x: Array, running_mean: Array | None, running_var: Array | None, momentum: float
    ) -> Arrays:
        """float32, bfloat16"""
        if not (has_kernel(x) and can_add_into(running_mean, running_var)):
            return super().batch_moments(x, running_mean, running_var, momentum)
        x = self.pack(x)
        moments = self._centred_sums(None, x, None)
        args = moments, running_mean, running_var, x, *x.shape, momentum
        self.launch("batch_norm.finish_moments", (x.dtype,), 1, args, WIDE_BLOCK)
        return moments, None, None

    def batch_norm(self, x: Array, moments: Array, weight: Array, bias: Array, eps: float) -> Array:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().batch_norm(x, moments, weight, bias, eps)
        x, y = self.pack(x), self.empty(x.shape, x.dtype)
        pack = pack_size(len(weight), x)
        args = y, x, moments, self.pack(weight), self.pack(bias), x.size, len(weight), eps
        self.launch("batch_norm.batch_norm", (x.dtype, pack), blocks_for(x.size // pack), args)
        return y

    def batch_norm_backward(
        self, grad: Array, x: Array, moments: Array, weight: Array, eps: float, of_batch: bool
    ) -> Arrays:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().batch_norm_backward(grad, x, moments, weight, eps, of_batch)
        grad, x = self.pack(grad), self.pack(x)
        results = self.empty(x.shape, x.dtype), self.empty(moments.shape, FLOAT32)
        inputs = grad, x, moments, self._centred_sums(grad, x, moments), self.pack(weight)
        args = *results, *inputs, x.size, len(weight), eps, of_batch / len(x)
        pack = pack_size(len(weight), x, grad)
        grid = blocks_for(x.size // pack)
        self.launch("batch_norm.batch_norm_backward", (x.dtype, pack), grid, args)
        return results
