"""Opens the Metal device, or says why it cannot and what to install."""

import os
import platform
import sys

from minitorch_ut.backends.composite import Backend
from minitorch_ut.errors import DeviceError, NoSuchHardware

# Set to 1, it runs this back end on MLX's CPU device, which is how it is tested without a Mac.
ON_CPU = "MINITORCH_UT_METAL_ON_CPU"


def open_device() -> Backend:
    def unavailable(reason: str, kind: type[DeviceError] = DeviceError) -> DeviceError:
        return kind(f"device 'metal' is not available: {reason}")

    on_cpu = os.environ.get(ON_CPU) == "1"
    if not on_cpu and (sys.platform, platform.machine()) != ("darwin", "arm64"):
        raise unavailable(
            "it needs a Mac with Apple silicon, and a Python built for arm64 "
            f"({ON_CPU}=1 runs it on the CPU, for tests)",
            NoSuchHardware,
        )
    # MLX reads this once. Without it, M5 chips round the inputs of float32 matmuls.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    try:
        import mlx.core as mx

        from minitorch_ut.backends.metal.fused import MetalBackend
    except ImportError as error:
        raise unavailable(
            f"MLX failed to load ({error}); it needs macOS 14 or later on a Mac; "
            'run `pip install ".[metal]"` in the minitorch_ut checkout'
        ) from error
    if not on_cpu and not mx.metal.is_available():
        raise unavailable("MLX finds no GPU, as happens in some virtual machines")
    return MetalBackend(on_cpu)
