"""Opens a GPU, or says why it cannot and what to install."""

import contextlib
import ctypes
import functools
import importlib.util
import sys

from minitorch_ut.backends import launcher
from minitorch_ut.backends.composite import Backend
from minitorch_ut.errors import DeviceError, NoSuchHardware

MODULES = {"cupy": "CuPy", "nvmath": "nvmath-python", "cudnn": "nvidia-cudnn-frontend"}


@functools.cache
def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def default_index() -> int:
    """The GPU that "cuda" stands for: the first, or under a launcher, the local rank's."""
    count = ctypes.c_int(0)
    if launcher.local_rank():
        with contextlib.suppress(OSError):
            driver_library().cuInit(0)
            driver_library().cuDeviceGetCount(ctypes.byref(count))
    return launcher.local_rank() % max(count.value, 1)


def name_of(index: int) -> str:
    return "cuda" if index == default_index() else f"cuda:{index}"


def open_device(index: int) -> Backend:
    device = name_of(index)

    def unavailable(reason: str, kind: type[DeviceError] = DeviceError) -> DeviceError:
        return kind(f"device {device!r} is not available: {reason}")

    try:
        driver = driver_library()
    except OSError:
        raise unavailable(
            "no NVIDIA driver was found; with an NVIDIA GPU, install its driver and "
            + _install(13),
            NoSuchHardware,
        ) from None
    count, version = ctypes.c_int(0), ctypes.c_int(0)
    if status := driver.cuInit(0):
        raise unavailable(f"the NVIDIA driver sees no GPU (CUDA error {status})")
    driver.cuDeviceGetCount(ctypes.byref(count))
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    if index >= count.value:
        raise unavailable(f"this machine has {count.value} GPU(s), numbered from 0")
    if major < 12:
        raise unavailable(f"the NVIDIA driver supports CUDA {major}; update it to 12 or later")
    if missing := [
        name for module, name in MODULES.items() if not importlib.util.find_spec(module)
    ]:
        raise unavailable(f"it needs {', '.join(missing)}; {_install(major)}")
    try:
        from minitorch_ut.backends.cuda.fused import CudaBackend

        return CudaBackend(index)
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise unavailable(f"its libraries failed to load ({reason}); {_install(major)}") from error


def _install(major: int) -> str:
    return f'run `pip install ".[cuda{min(major, 13)}]"` in the minitorch_ut checkout'
