"""Telling a rank from a command that only inherits a launcher's variables."""

import os
import subprocess
import sys

import pytest

from minitorch_ut.backends import launcher
from minitorch_ut.cli.main import main

IN_A_STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000"}


@pytest.fixture(autouse=True)
def _in_a_step(monkeypatch):
    for name, value in IN_A_STEP.items():
        monkeypatch.setenv(name, value)


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("has_terminal", "is_another_group", "variables", "size"),
    [
        pytest.param(True, True, {}, 1, id="typed in srun --pty bash"),
        pytest.param(True, True, {"PMI_SIZE": "4"}, 1, id="the same with --mpi=pmi2"),
        pytest.param(True, False, {}, 4, id="a script under srun --pty"),
        pytest.param(False, True, {}, 4, id="srun in that shell"),
        pytest.param(True, True, {"PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}, 2, id="MPICH there"),
        pytest.param(True, True, {"OMPI_COMM_WORLD_SIZE": "2"}, 2, id="Open MPI there"),
    ],
)
def test_only_a_typed_command_runs_alone(
    has_terminal, is_another_group, variables, size, monkeypatch
):
    ends = os.openpty() if has_terminal else os.pipe()
    with subprocess.Popen(
        ["sleep", "60"], stdin=ends[1], start_new_session=is_another_group
    ) as task:
        for name, value in (variables | {"SLURM_TASK_PID": str(task.pid)}).items():
            monkeypatch.setenv(name, value)
        found = launcher.size()
        task.kill()
    for end in ends:
        os.close(end)
    assert found == size


def test_an_error_says_how_to_run_alone(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    assert main(["train"]) == 1
    assert "set SLURM_STEP_NUM_TASKS=1" in capsys.readouterr().err
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert launcher.size() == 1
