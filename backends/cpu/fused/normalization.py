"""LayerNorm and RMSNorm."""

from numpy import float32 as f32

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32, fused, writable_in_place
from minitorch_ut.backends.dtypes import FLOAT32


class NormalizationOps(FusedOps):
    @fused(lambda x, *_: all_float32(x))
    def layer_norm(
        self, x: Array, weight: Array, bias: Array | None, eps: float, centres: bool
    ) -> Arrays:
        """float32"""
        y, stats = self.empty(x.shape, FLOAT32), self.empty((len(x), 2), FLOAT32)
        shift = self.full(weight.shape, 0, FLOAT32) if bias is None else self.pack(bias)
        inputs = self.pack(x), self.pack(weight), shift, f32(eps), centres
        self.launch(self.kernels.normalization.forward, y, stats, *inputs, self._workers(x))
        return y, stats

    @fused(lambda grad, *rest: all_float32(grad) and writable_in_place(*rest[-2:]))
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
        """float32"""
        dx = self.empty(x.shape, FLOAT32)
        inputs = *map(self.pack, (grad, x, weight, stats)), centres, self._rows(residual_grad)
        sums = self._flat(weight_grad), self._flat(bias_grad)
        self.launch(self.kernels.normalization.backward, dx, *inputs, *sums, self._workers(x))
        return dx, None, None
