"""Convolution and pooling."""

import numpy as np

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32, fused
from minitorch_ut.backends.dtypes import FLOAT32, INT32
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import Window

NO_TAPS = np.empty((0, 0), INT32)


class WindowOps(FusedOps):
    @fused(lambda x, weight, *_: all_float32(x, weight))
    def conv(
        self, x: Array, weight: Array, bias: Array | None, activation: str | None, window: Window
    ) -> Arrays:
        """float32"""
        y = self.empty((len(x) * window.out[0] * window.out[1], len(weight)), FLOAT32)
        filters, relu = self._filters(weight, x.shape[3] // weight.shape[3]), activation == "relu"
        args = y, self.pack(x), filters, self._rows(bias), relu, np.array(window), self._workers(y)
        with self.kernels.single_threaded:
            self.launch(self.kernels.convolution.forward, *args)
        return self._activate_output(y, None if relu else activation)

    @fused(lambda grad, weight, *_: all_float32(grad, weight))
    def conv_backward(self, grad: Array, weight: Array, shape: Shape, window: Window) -> Array:
        """float32"""
        dx, filters = self.empty(shape, FLOAT32), self._filters(weight, shape[3] // weight.shape[3])
        args = dx, self.pack(grad), filters, np.array(window), self._workers(grad)
        with self.kernels.single_threaded:
            self.launch(self.kernels.convolution.backward, *args)
        return dx

    @fused(lambda total, grad, x, _: all_float32(total, grad, x))
    def accumulate_conv(self, total: Array, grad: Array, x: Array, window: Window) -> Array | None:
        """float32"""
        groups = x.shape[3] // total.shape[3]
        shape = self._workers(grad), groups, len(total) // groups, total.size // len(total)
        partials = self.empty(shape, FLOAT32)
        args = partials, self.pack(grad), self.pack(x), np.array(window)
        with self.kernels.single_threaded:
            self.launch(self.kernels.convolution.filter_grad, *args)
        self.elementwise_into(total, "add", [total, partials[0].reshape(total.shape)], FLOAT32)
        return None

    @fused(lambda x, *_: all_float32(x))
    def pooling(self, x: Array, window: Window, takes_max: bool) -> Arrays:
        """float32"""
        y = self.empty((len(x), *window.out, x.shape[3]), FLOAT32)
        taps = self.empty(y.shape, INT32) if takes_max else None
        args = self._rows(y), self._tap_rows(taps), self.pack(x), np.array(window), self._workers(x)
        self.launch(self.kernels.pooling.forward, *args)
        return y, taps

    @fused(lambda grad, *_: all_float32(grad))
    def pooling_backward(
        self, grad: Array, taps: Array | None, shape: Shape, window: Window
    ) -> Array:
        """float32"""
        dx = self.empty(shape, FLOAT32)
        args = dx, self._rows(grad), self._tap_rows(taps), np.array(window), self._workers(dx)
        self.launch(self.kernels.pooling.backward, *args)
        return dx

    def _tap_rows(self, taps: Array | None) -> Array:
        return NO_TAPS if taps is None else self._rows(taps)
