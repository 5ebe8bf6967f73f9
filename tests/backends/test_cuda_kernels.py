"""Compiles every CUDA kernel. This needs NVRTC, and no GPU."""

import importlib
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from minitorch_ut.errors import DeviceError
from tests.helpers import ROOT

pytestmark = pytest.mark.nvrtc

KERNELS = ROOT / "backends/cuda/kernels"
ARCHITECTURES = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_90", "sm_120"]
GLOBAL_ACCESS = re.compile(r"\b(ld|st|atom|red|cp)\.\S*global")


def module(name):
    return importlib.import_module(f"minitorch_ut.backends.cuda.{name}")


@pytest.fixture
def compiler():
    return module("compiler")


def test_every_kernel_is_listed():
    pattern = r"__global__ void (?:__\w+__\((?:[^()]|\([^()]*\))*\)\s+)*(\w+)"
    written = {
        (x.name, name) for x in KERNELS.glob("*.cu") for name in re.findall(pattern, x.read_text())
    }
    assert written == {(file, x.partition("<")[0]) for file, x in module("catalog").instances()}
    assert all(chain.fits(227 << 10) for chain in module("catalog").CHAINS)


def test_kernels_keep_to_the_width_of_the_python():
    lines = [line for path in KERNELS.glob("*.cu*") for line in path.read_text().splitlines()]
    assert [line for line in lines if len(line) > 100] == []


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_kernels_compile_and_wait_for_prior_grids_and_none_spills_on_hopper(arch):
    catalog, inspector = module("catalog"), module("inspector")
    if arch == "sm_70" and not module("compiler").nvrtc_version().startswith("12."):
        pytest.skip("CUDA 13 dropped Volta")

    def spilled_bytes(kernel):
        file, instance, *source = kernel
        compiled = inspector.build(file, instance, arch, False, "full", *source)
        body = compiled.ptx.partition(f".entry {compiled.symbol}(")[2]
        before, wait, _ = body.partition("griddepcontrol.wait")
        assert bool(wait) == (int(arch[3:]) >= 90), instance
        assert not (wait and GLOBAL_ACCESS.search(before)), instance
        # The compiler may hoist such a load. Only the math library's constant tables may use it.
        is_hoistable = "ld.global.nc" in compiled.ptx and "__cudart_" not in compiled.ptx
        assert not (wait and is_hoistable), instance
        return inspector.resources(compiled)[1]

    kernels = [kernel for kernel in catalog.instances() if catalog.runs_on(*kernel, arch)]
    kernels += [
        (module("compiler").GENERATED, name, source)
        for op in module("specimens").PARAMETERS
        if arch == "sm_90" or not op.startswith("linear")
        for _, source, name in module("specimens").kernels_of(op)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        spills = dict(zip(kernels, threads.map(spilled_bytes, kernels), strict=True))
    assert arch != "sm_90" or {kernel: count for kernel, count in spills.items() if count} == {}


@pytest.mark.parametrize(
    "op", re.findall(r"^DEFINE_OP\((\w+)", (KERNELS / "operations.cuh").read_text(), re.M)
)
def test_elementwise_ops_compile(compiler, op):
    from minitorch_ut.core.ops.elementwise import BITWISE, FLOAT_VALUED

    types = ["float", "double"] * (op not in BITWISE) + ["u8", "i64"] * (op not in FLOAT_VALUED)
    for name in types:
        instance = f"elementwise<op_{op}, 2, {name}, {name}, {name}, Number, Number>"
        assert compiler.compile_kernel("elementwise.cu", instance, "sm_90").cubin


def test_a_card_or_a_driver_that_nvrtc_does_not_suit_is_named(compiler):
    major = int(compiler.nvrtc_version().partition(".")[0])
    compiler.check_target(module("machine").OLDEST_CAPABILITY[major], major)
    with pytest.raises(DeviceError, match="cannot compile for sm_35"):
        compiler.check_target(35, major)
    with pytest.raises(DeviceError, match=f"too new for a driver of CUDA {major - 1}"):
        compiler.check_target(90, major - 1)


def test_a_damaged_cache_file_is_compiled_again(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = compiler.cached_kernel("losses.cu", "mean_loss", "sm_90")
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(path.read_bytes()[:-100])
    assert compiler.cached_kernel("losses.cu", "mean_loss", "sm_90") == first
    monkeypatch.setattr(compiler, "compile_kernel", None)
    assert compiler.cached_kernel("losses.cu", "mean_loss", "sm_90") == first
