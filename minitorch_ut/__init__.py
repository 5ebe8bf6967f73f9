"""A deep-learning framework with no autograd: layers write their own backward."""

from minitorch_ut import layers, models, ops
from minitorch_ut.core.capture import capture
from minitorch_ut.core.checkpoint import load, save
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.modes import allow_tf32, deterministic, enable_grad, no_grad, synchronize
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops.creation import from_dlpack, tensor
from minitorch_ut.core.ops.random import seed
from minitorch_ut.core.parameter import Buffer, Parameter
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import Error, GradientError
from minitorch_ut.testing.debug import debug
from minitorch_ut.testing.gradcheck import gradcheck
from minitorch_ut.testing.profiler import profile
from minitorch_ut.training.losses import cross_entropy, mse
from minitorch_ut.training.optimizers import SGD, AdamW
from minitorch_ut.training.schedules import warmup_cosine

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AdamW",
    "Buffer",
    "Error",
    "GradientError",
    "Layer",
    "Module",
    "Parameter",
    "Tensor",
    "allow_tf32",
    "capture",
    "cross_entropy",
    "debug",
    "deterministic",
    "enable_grad",
    "from_dlpack",
    "gradcheck",
    "layers",
    "load",
    "models",
    "mse",
    "no_grad",
    "ops",
    "profile",
    "save",
    "seed",
    "synchronize",
    "tensor",
    "warmup_cosine",
]
