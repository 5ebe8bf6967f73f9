"""BatchNorm."""

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32, fused
from minitorch_ut.backends.dtypes import FLOAT32


class BatchNormOps(FusedOps):
    @fused(lambda x, *_: all_float32(x))
    def batch_moments(
        self, x: Array, running_mean: Array | None, running_var: Array | None, momentum: float
    ) -> Arrays:
        """float32"""
        moments = self.empty((2, x.shape[1]), FLOAT32)
        args = moments, self.pack(x), running_mean, running_var, momentum, self._workers(x)
        self.launch(self.kernels.batch_norm.moments, *args)
        return moments, None, None

    @fused(lambda x, *_: all_float32(x))
    def batch_norm(self, x: Array, moments: Array, weight: Array, bias: Array, eps: float) -> Array:
        """float32"""
        y = self.empty(x.shape, FLOAT32)
        args = y, self.pack(x), moments, weight, bias, eps, self._workers(x)
        self.launch(self.kernels.batch_norm.forward, *args)
        return y

    @fused(lambda grad, *_: all_float32(grad))
    def batch_norm_backward(
        self, grad: Array, x: Array, moments: Array, weight: Array, eps: float, of_batch: bool
    ) -> Arrays:
        """float32"""
        results = self.empty(x.shape, FLOAT32), self.empty(moments.shape, FLOAT32)
        args = self.pack(grad), self.pack(x), moments, weight, eps, of_batch, self._workers(x)
        self.launch(self.kernels.batch_norm.backward, *results, *args)
        return results
