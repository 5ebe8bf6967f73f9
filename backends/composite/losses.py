"""Cross-entropy and squared error."""

from minitorch_ut.backends.composite.base import Arrays, Copies, coarse
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.dtypes import FLOAT32


class LossOps(Copies):
    @coarse
    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        ignore_index: int,
        denominator: Array | None,
        overwrite: bool,
        smoothing: float,
    ) -> Arrays:
        """The loss over [rows, classes], and its gradient: with `overwrite`, as an update."""
        xp, wide = self.xp, self.widen(logits)
        counted = (targets != ignore_index)[:, None]
        classes = xp.arange(logits.shape[1], dtype=xp.int32)
        labels = xp.where(counted[:, 0], targets, xp.zeros_like(targets))
        # Gathering the labels checks their range, and `valid` is NaN for a bad one.
        valid = self.gather(self.full((len(classes), 1), 1, FLOAT32), labels, "target")
        is_target, zeros = classes == labels[:, None], xp.zeros_like(wide)
        shifted = wide - wide.max(-1, keepdims=True)
        log_p = (shifted - xp.log(self._sum(xp.exp(shifted), 1))) * valid
        if denominator is None:
            denominator = xp.maximum(counted.sum(), 1)
        share = 1 / self.cast(denominator, self.dtype_of(wide))
        wanted = is_target.astype(wide.dtype) * (1 - smoothing) + smoothing / len(classes)
        loss = self._total(xp.where(counted & (wanted > 0), -wanted * log_p, zeros)) * share
        grad = xp.where(counted, (xp.exp(log_p) - wanted) * share, zeros)
        return self.cast(loss, self.dtype_of(wide)), self.cast(grad, self.dtype_of(logits))

    @coarse
    def count_targets(self, targets: Array, ignore_index: int) -> Array:
        """How many are not ignored, in float32."""
        return self.cast((targets != ignore_index).sum(), FLOAT32)

    @coarse
    def squared_error(self, x: Array, y: Array, denominator: Array | None) -> Arrays:
        """The mean, and its gradient for `x`."""
        wide = self.widen(x)
        dtype, count = self.dtype_of(wide), max(x.size, 1) if denominator is None else denominator
        error = wide - self.cast(y, dtype)
        loss = self._total(error * error) / count
        return self.cast(loss, dtype), self.cast(error * (2 / count), self.dtype_of(x))
