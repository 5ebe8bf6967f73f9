"""Network."""

from minitorch_ut.core.layer import Layer


class Network(Layer):
    pass
