"""The package as users install it. These tests need the package index."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.packaging

TRAIN = "train --steps 2 --layers 1 --width 16 --batch 256 --sample-tokens 4 --out run".split()
PIP = [sys.executable, "-m", "pip"]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_runs_outside_the_checkout(source, tmp_path):
    """Both install what is committed. The wheel is built from the sdist, as a release's is."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
    home, environment = (
        tmp_path / "venv",
        {k: v for k, v in os.environ.items() if k != "PYTHONPATH"},
    )
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(*PIP, "--python", home / "bin/python", "install", "--no-compile", requirement)

    assert "sample:" in run(home / "bin/minitorch-ut", *TRAIN, cwd=tmp_path, env=environment)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["step"] == 2
    (site,) = home.glob("lib/*/site-packages")
    assert not any((site / name).exists() for name in ("layers", "backends", "models", "tests"))
    installed = {path.name for path in site.glob("minitorch_ut/backends/*/kernels/*.[cm]*")}
    assert installed == {path.name for path in ROOT.glob("backends/*/kernels/*.[cm]*")}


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


def test_mlx_comes_with_the_package_on_apple_silicon():
    command = "-m uv pip compile pyproject.toml --system-certs --python-platform macos"
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    assert "mlx-metal==" in run(sys.executable, *command.split(), cwd=ROOT, env=environment)
