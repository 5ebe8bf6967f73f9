"""Back ends run ops on native arrays. `get_backend` gives the one for a device name."""

import functools
import re

from minitorch_ut.backends.composite import Backend
from minitorch_ut.errors import DeviceError

# The order in which "auto" tries them.
DEVICE_KINDS = ("cuda", "cpu")


def get_backend(device: str) -> Backend:
    """The back end of "cpu", "cuda", "cuda:N" or "auto"; a missing one is a `DeviceError`."""
    if device == "auto":
        return present_backends()[0]
    if device == "cpu":
        return _cpu()
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        return _cuda(int(match[1] or 0))
    if device == "metal":
        raise DeviceError("device 'metal' is not available: this release has no Metal back end")
    raise DeviceError(f"unknown device {device!r}; expected 'cpu', 'cuda', 'cuda:N' or 'auto'")


@functools.cache
def present_backends() -> tuple[Backend, ...]:
    """One back end for each kind of device that works here, the best first."""
    found = []
    for kind in DEVICE_KINDS:
        try:
            found.append(get_backend(kind))
        except DeviceError:
            continue
    return tuple(found)


@functools.cache
def _cpu() -> Backend:
    from minitorch_ut.backends.cpu.fused import CpuBackend

    return CpuBackend()


@functools.cache
def _cuda(index: int) -> Backend:
    from minitorch_ut.backends.cuda.loader import open_device

    return open_device(index)
