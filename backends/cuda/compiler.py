"""Compiles the kernels in `kernels/` with NVRTC, and caches them on disk. It needs no GPU."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from minitorch_ut.errors import DeviceError
from minitorch_ut.files import cache_folder

SOURCES = Path(__file__).with_name("kernels")


class Compiled(NamedTuple):
    symbol: str
    cubin: bytes


@functools.cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cu*"))}


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed in {function.__name__}: {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def nvrtc_version() -> str:
    return ".".join(map(str, _call(nvrtc.nvrtcVersion)))


def compile_kernel(file: str, instance: str, arch: str) -> Compiled:
    """Compile one `instance`, such as "dropout<bf16, 8>", for an `arch` such as "sm_90"."""
    headers = {name.encode(): text for name, text in _sources().items() if name.endswith(".cuh")}
    program = _call(
        nvrtc.nvrtcCreateProgram,
        _sources()[file],
        file.encode(),
        len(headers),
        list(headers.values()),
        list(headers),
    )
    try:
        _call(nvrtc.nvrtcAddNameExpression, program, instance.encode())
        options = [b"--std=c++17", b"-default-device", f"--gpu-architecture={arch}".encode()]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise DeviceError(f"cannot compile {instance} for {arch}:\n{log[:-1].decode()}")
        cubin = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        symbol = _call(nvrtc.nvrtcGetLoweredName, program, instance.encode())
        return Compiled(symbol.decode(), bytes(cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_kernel(file: str, instance: str, arch: str) -> Compiled:
    """A cache file is the SHA-256 of the rest, the symbol, a newline and the cubin."""
    identity = repr((instance, arch, nvrtc_version(), _sources())).encode()
    path = cache_folder() / f"{hashlib.sha256(identity).hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            symbol, _, cubin = stored[32:].partition(b"\n")
            return Compiled(symbol.decode(), cubin)
    compiled = compile_kernel(file, instance, arch)
    body = compiled.symbol.encode() + b"\n" + compiled.cubin
    # A cache that cannot be written costs only time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(body).digest() + body)
    return compiled
