"""GroupNorm."""

from minitorch_ut.core.layer import Layer


class GroupNorm(Layer):
    pass
