"""Opens the Metal device, or says why it cannot and what to install."""

import os
import platform
import re
import sys

from minitorch_ut.backends.composite import Backend
from minitorch_ut.errors import DeviceError, NoSuchHardware

# Set to 1, it runs this back end on MLX's CPU device, which is how it is tested without a Mac.
ON_CPU = "MINITORCH_UT_METAL_ON_CPU"
OLDEST_MACOS, OLDEST_MLX = "14", "0.32.5"
ADVICE = 'run `pip install ".[metal]"` in the minitorch_ut checkout'


def _is_older(version: str, other: str) -> bool:
    first, second = ([int(x) for x in re.findall(r"\d+", text)] for text in (version, other))
    return first < second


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
    if (macos := platform.mac_ver()[0]) and _is_older(macos, OLDEST_MACOS):
        raise unavailable(
            f"it needs macOS {OLDEST_MACOS} or later, and this is {macos}; "
            f"update macOS, and then {ADVICE}"
        )
    # MLX reads this once. Without it, M5 chips round the inputs of float32 matmuls.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    try:
        import mlx.core as mx

        if _is_older(mx.__version__, OLDEST_MLX):
            raise unavailable(f"it needs MLX {OLDEST_MLX}, and found {mx.__version__}; {ADVICE}")
        from minitorch_ut.backends.metal.fused import MetalBackend
    except ImportError as error:
        raise unavailable(f"MLX failed to load ({error}); {ADVICE}") from error
    if not on_cpu and not mx.metal.is_available():
        raise unavailable("MLX finds no GPU, as happens in some virtual machines")
    return MetalBackend(on_cpu)
