"""Back ends run ops on native arrays. `get_backend` gives the one for a device name."""

import functools
import re
import warnings

from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.cuda.loader import default_index
from minitorch_ut.errors import DeviceError, NoSuchHardware

# The order in which "auto" tries them.
DEVICE_KINDS = ("cuda", "metal", "cpu")
# The CPU under another name. With it, `check_layer` sees a hard-coded device where there is no GPU.
SECOND_CPU = "another device"


def get_backend(device: str) -> Backend:
    """The back end of "cpu", "cuda[:N]", "metal" or "auto"; a missing one is a `DeviceError`."""
    if device == "auto":
        return _best()
    if device in ("cpu", SECOND_CPU):
        return _cpu(device)
    if isinstance(device, str) and (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device)):
        return _cuda(default_index() if match[1] is None else int(match[1]))
    if device == "metal":
        return _metal()
    raise DeviceError(
        f"unknown device {device!r}; expected 'cpu', 'cuda', 'cuda:N', 'metal' or 'auto'"
    )


@functools.cache
def survey() -> dict[str, Backend | DeviceError]:
    """For each kind of device, the best first: its back end, or why it has none."""
    found: dict[str, Backend | DeviceError] = {}
    for kind in DEVICE_KINDS:
        try:
            found[kind] = get_backend(kind)
        except DeviceError as error:
            found[kind] = error
    return found


def present_backends() -> list[Backend]:
    return [found for found in survey().values() if isinstance(found, Backend)]


@functools.cache
def _best() -> Backend:
    best = next(backend for backend in present_backends() if not backend.is_stand_in)
    for found in survey().values():
        if isinstance(found, DeviceError) and not isinstance(found, NoSuchHardware):
            warnings.warn(f"using {best.device}, because {found}", stacklevel=4)
    return best


@functools.cache
def _cpu(name: str) -> Backend:
    from minitorch_ut.backends.cpu.fused import CpuBackend

    backend = CpuBackend()
    backend.device = name
    return backend


@functools.cache
def _cuda(index: int) -> Backend:
    from minitorch_ut.backends.cuda.loader import open_device

    return open_device(index)


@functools.cache
def _metal() -> Backend:
    from minitorch_ut.backends.metal.loader import open_device

    return open_device()
