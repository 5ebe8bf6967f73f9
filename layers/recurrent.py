"""LSTM and GRU."""

from minitorch_ut.core.layer import Layer


class LSTM(Layer):
    pass


class GRU(Layer):
    pass
