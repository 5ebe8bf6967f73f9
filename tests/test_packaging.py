"""The package as users install it. These tests need the package index."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from safetensors.numpy import load_file

from minitorch_ut.backends.metal.loader import OLDEST_MLX
from tests.helpers import ROOT, assert_same_state

pytestmark = pytest.mark.packaging

TRAIN = "train --steps 2 --layers 1 --width 16 --batch 256 --sample-tokens 4".split()
PIP = [sys.executable, "-m", "pip"]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "NUMBA_CACHE_DIR")}
FOLDERS = "backends", "layers", "models"
# In float64, which compiles nothing.
PRINT_WHERE_IT_RUNS_FROM = """
import numpy as np, minitorch_ut as mt
assert mt.models.MLP([2, 3]).to("cpu", "float64")(np.ones((4, 2))).shape == (4, 3)
print(mt.backends.__file__, mt.layers.__file__, mt.models.__file__, sep="\\n")
"""


def run(*command, stream="stdout", **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return getattr(result, stream)


def clone(folder, symlinks):
    """Of what is committed."""
    run("git", "clone", "-c", f"core.symlinks={symlinks}", ROOT, folder / "clone")
    assert (folder / "clone/minitorch_ut/layers").is_dir() == symlinks
    return folder / "clone"


def installed(folder, *requirement):
    """A new virtual environment."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    run(*PIP, "--python", folder / "venv/bin/python", "install", "--no-compile", *requirement)
    return folder / "venv"


def test_a_released_wheel_trains_and_its_first_run_gives_the_bits_of_the_next(tmp_path):
    """The wheel is built from the sdist, as a release's is."""
    run(sys.executable, "-m", "build", "--outdir", tmp_path, clone(tmp_path, False))
    home = installed(tmp_path, *tmp_path.glob("*.whl"))
    command = home / "bin/minitorch-ut", *TRAIN, "--device", "cpu", "--out"
    options = dict(cwd=tmp_path, env=ENVIRONMENT | {"NUMBA_DEBUG_CACHE": "1"})
    assert "data saved" in run(*command, "first", **options)
    assert "data saved" not in run(*command, "next", **options)
    assert_same_state(*(load_file(tmp_path / x / "latest.safetensors") for x in ("first", "next")))

    program = "from minitorch_ut import layers; reveal_type(layers.Linear(1, 2))"
    mypy = sys.executable, "-m", "mypy", "--python-executable", home / "bin/python"
    assert "minitorch_ut.layers.linear.Linear" in run(*mypy, "-c", program, **options)


def test_an_install_from_git_trains_where_no_cache_can_be_written(tmp_path):
    home = installed(tmp_path, f"git+{ROOT.as_uri()}")
    # Files in the way of the folders, since permissions do not hold root back.
    (kernels,) = home.glob("lib/*/site-packages/minitorch_ut/backends/cpu/kernels")
    for path in (kernels / "__pycache__", tmp_path / "home"):
        path.touch()
    environment = ENVIRONMENT | dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
    command = home / "bin/minitorch-ut", *TRAIN, "--device", "cpu", "--out", "run"
    messages = run(*command, stream="stderr", cwd=tmp_path, env=environment)
    assert messages.count("NUMBA_CACHE_DIR") == 1
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["step"] == 2


@pytest.mark.parametrize("symlinks", [True, False])
@pytest.mark.parametrize("route", [["--wheel"], []], ids=["direct", "through an sdist"])
def test_a_wheel_holds_every_source_and_nothing_else(route, symlinks, tmp_path):
    source = clone(tmp_path, symlinks)
    tracked = run("git", "ls-files", "minitorch_ut", *FOLDERS, cwd=source).split()
    expected = {"minitorch_ut/" + x.removeprefix("minitorch_ut/") for x in tracked}
    run(sys.executable, "-m", "build", *route, "--outdir", tmp_path, source)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == expected - {f"minitorch_ut/{name}" for name in FOLDERS}


@pytest.mark.parametrize("symlinks", [True, False])
@pytest.mark.parametrize("editable", [True, False], ids=["editable", "not installed"])
def test_a_checkout_runs_where_it_lies(editable, symlinks, tmp_path):
    source = clone(tmp_path, symlinks)
    # The dependencies come from this environment; its own editable install does not.
    dependencies = sysconfig.get_path("purelib")
    if editable:
        home = installed(tmp_path, "--no-deps", "--editable", source)
        (site,) = home.glob("lib/*/site-packages")
        (site / "dependencies.pth").write_text(dependencies)
        python, environment = [home / "bin/python"], ENVIRONMENT
    else:
        python = [sys.executable, "-S"]
        environment = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([str(source), dependencies])}
    files = run(*python, "-c", PRINT_WHERE_IT_RUNS_FROM, cwd=tmp_path, env=environment)
    for file, name in zip(files.splitlines(), FOLDERS, strict=True):
        assert (source / name / "__init__.py").samefile(file)


@pytest.mark.skipif(sys.platform != "linux", reason="builds a stand-in for libcuda.so.1")
@pytest.mark.parametrize(
    ("cuda", "capability", "extras"),
    [(13, 90, "plot,cuda13"), (12, 86, "plot,cuda12"), (13, 70, "plot,cuda12"), (13, 61, "plot")],
)
def test_make_installs_the_extra_that_suits_the_gpu(cuda, capability, extras, tmp_path):
    driver = f"""
        int cuInit(int flags) {{ return 0; }}
        int cuDriverGetVersion(int* version) {{ *version = {cuda}000; return 0; }}
        int cuDeviceGetCount(int* count) {{ *count = 1; return 0; }}
        int cuDeviceGet(int* device, int index) {{ *device = index; return 0; }}
        int cuDeviceGetAttribute(int* value, int attribute, int device) {{
            *value = attribute == 75 ? {capability // 10} : {capability % 10};
            return 0;
        }}"""
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1", input=driver)
    environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(tmp_path)}
    settings = f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}"
    assert f'".[{extras}]"' in run("make", "--dry-run", *settings, cwd=ROOT, env=environment)


@pytest.mark.parametrize("major", [12, 13])
def test_the_cuda_extras_resolve(major):
    """With uv, which resolves without downloading gigabytes of libraries."""
    command = (
        "-m uv pip compile pyproject.toml --system-certs --python-platform x86_64-manylinux_2_28"
    )
    pins = run(sys.executable, *command.split(), "--extra", f"cuda{major}", cwd=ROOT)
    suffix = "-cu12" if major == 12 else ""
    for needed in (
        f"cupy-cuda{major}x==",
        f"cuda-bindings=={major}.",
        f"nvidia-cublas{suffix}=={major}.",
        f"nvidia-cuda-nvrtc{suffix}=={major}.",
        f"nvidia-cudnn-cu{major}==9.",
        "nvidia-cudnn-frontend==",
        "nvmath-python==",
    ):
        assert needed in pins


def resolved(platform, macos, *flags):
    command = "-m uv pip compile pyproject.toml --system-certs --no-header --python-platform"
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": macos, "UV_PYTHON_DOWNLOADS": "never"}
    return run(sys.executable, *command.split(), platform, *flags, cwd=ROOT, env=environment)


def test_mlx_comes_with_the_package_on_apple_silicon():
    (pin,) = (x for x in resolved("macos", "14.0").split() if x.startswith("mlx-metal=="))
    assert Version(pin.partition("==")[2]) >= Version(OLDEST_MLX)


@pytest.mark.parametrize(("release", "wanted"), [("21.6.0", 0), ("22.6.0", 0), ("23.0.0", 1)])
def test_mlx_is_left_out_before_macos_14(release, wanted):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    mac = {"sys_platform": "darwin", "platform_machine": "arm64", "platform_release": release}
    needed = [x for x in map(Requirement, listed) if x.name == "mlx" and x.marker.evaluate(mac)]
    assert len(needed) == wanted


@pytest.mark.parametrize("python", ["3.11", "3.13", "3.14"])
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-apple-darwin", "windows"])
def test_other_machines_need_no_compiler(platform, python):
    """Installers take the newest version, even where only an older one has a wheel."""
    flags = "--python-version", python, "--extra", "hub", "--extra", "plot"
    # uv cannot be told Darwin's release, which leaves MLX out on macOS 13. It takes an old MLX
    # instead, and Python 3.14 has none.
    macos = "14.0" if (platform, python) == ("aarch64-apple-darwin", "3.14") else "13.0"
    with_wheels = resolved(platform, macos, *flags, "--only-binary", ":all:")
    assert resolved(platform, macos, *flags) == with_wheels
