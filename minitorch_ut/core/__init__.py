"""Tensors, ops, modules, layers and capture."""

# First, because it and the ops that its operators call import each other.
from minitorch_ut.core import tensor  # noqa: F401
