"""ConvTranspose2d and Upsample."""

from minitorch_ut.core.layer import Layer


class ConvTranspose2d(Layer):
    pass


class Upsample(Layer):
    pass
