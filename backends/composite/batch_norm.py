"""BatchNorm, down the columns of a matrix. `moments` has their means and then their variances."""

from minitorch_ut.backends.composite.base import Arrays, Copies, coarse
from minitorch_ut.backends.contract import Array


class BatchNormOps(Copies):
    @coarse
    def batch_moments(
        self, x: Array, running_mean: Array | None, running_var: Array | None, momentum: float
    ) -> Arrays:
        """Updates the running pair, whose variance has Bessel's correction."""
        wide = self.widen(x)
        mean = self._column_sums(wide) / len(x)
        variance = self._column_sums((wide - mean) * (wide - mean)) / len(x)
        pairs = (running_mean, mean[0]), (running_var, variance[0] * (len(x) / (len(x) - 1)))
        moved = (None if old is None else old + momentum * (new - old) for old, new in pairs)
        return self.concatenate([mean, variance], 0, self.dtype_of(wide)), *moved

    @coarse
    def batch_norm(self, x: Array, moments: Array, weight: Array, bias: Array, eps: float) -> Array:
        gain = self.widen(weight) / self.xp.sqrt(moments[1] + eps)
        return self.cast((self.widen(x) - moments[0]) * gain + self.widen(bias), self.dtype_of(x))

    @coarse
    def batch_norm_backward(
        self, grad: Array, x: Array, moments: Array, weight: Array, eps: float, of_batch: bool
    ) -> Arrays:
        """The input's gradient, and the bias's and the weight's as two rows.

        `of_batch` says that the moments came from `x`, so that the gradient flows through them.
        """
        g, inverse = self.widen(grad), 1 / self.xp.sqrt(moments[1] + eps)
        normal = (self.widen(x) - moments[0]) * inverse
        sums = [self._column_sums(g), self._column_sums(g * normal)]
        if of_batch:
            g = g - (sums[0] + normal * sums[1]) / len(x)
        dx = self.cast(g * inverse * self.widen(weight), self.dtype_of(x))
        return dx, self.concatenate(sums, 0, self.dtype_of(moments))

    def _column_sums(self, x: Array) -> Array:
        """As sums of rows, which every back end keeps precise however long they are."""
        return self._row_sums(self.widen(x.T)).T
