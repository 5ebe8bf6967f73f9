"""List the devices and libraries, and check each device against the float64 reference."""

import argparse
import platform
import textwrap

from minitorch_ut import __version__
from minitorch_ut.backends import get_backend, present_backends, survey
from minitorch_ut.backends.composite import COARSE_OPS, Backend
from minitorch_ut.cli.selfcheck import CHECKS, QUICK, REALISTIC, TOLERANCES, Size, relative_error
from minitorch_ut.core.tables import format_table
from minitorch_ut.errors import DeviceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--thorough",
        action="store_true",
        help="check at the sizes of real models too (always done on a Mac's GPU)",
    )


def run(options: argparse.Namespace) -> int:
    print(f"minitorch_ut {__version__}, Python {platform.python_version()}, {platform.platform()}")
    failures: list[str] = []
    print("\nDevices")
    for kind, found in survey().items():
        print(f"  {kind}: {_describe(found, failures)}")
    backends = present_backends()
    print(f"  auto chooses {get_backend('auto').device}")

    print("\nFused ops (any other input runs as a composite of primitives)")
    fused = [backend.fused_ops() for backend in backends]
    rows = [[op, *(each.get(op, "-") for each in fused)] for op in COARSE_OPS]
    _print_table([["", *(backend.device for backend in backends)], *rows])

    print("\nRelative error against float64 on the CPU (a first run compiles the kernels)")
    columns = [(backend.device, dtype) for backend in backends for dtype in TOLERANCES]
    on_a_mac = any(x.device == "metal" and not x.is_stand_in for x in backends)
    for size in [QUICK, REALISTIC] if options.thorough or on_a_mac else [QUICK]:
        rows = [[name, *(_check(name, size, *x, failures) for x in columns)] for name in CHECKS]
        _print_table([[" x ".join(map(str, size)), *(" ".join(x) for x in columns)], *rows])
    failures += [reason for backend in backends for reason in backend.dropped_kernels()]
    print("", *failures, "Some checks FAILED." if failures else "All checks passed.", sep="\n")
    return 1 if failures else 0


def _describe(found: Backend | DeviceError, failures: list[str]) -> str:
    if isinstance(found, DeviceError):
        return str(found)
    try:
        facts = found.versions()
    except DeviceError as error:
        # The comparisons can pass without the library, on slower paths.
        failures.append(f"{found.device}: {error}")
        return f"{found.hardware()}\n    {error}"
    return f"{found.hardware()}\n    " + ", ".join(
        f"{name} {value}" for name, value in facts.items()
    )


def _check(name: str, size: Size, device: str, dtype: str, failures: list[str]) -> str:
    try:
        error = relative_error(name, device, dtype, size)
    except Exception as exception:  # A broken install may raise anything; the rest must still run.
        failures.append(f"{name} on {device} in {dtype}: {exception}")
        return "FAILED"
    if error <= TOLERANCES[dtype]:
        return f"{error:.0e}"
    failures.append(f"{name} on {device} in {dtype}: error {error:.1e}, over {TOLERANCES[dtype]}")
    return f"{error:.0e} FAILED"


def _print_table(rows: list[list[str]]) -> None:
    print(textwrap.indent(format_table(rows), "  "))
