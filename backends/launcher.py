"""What `mpiexec` or `srun` has told this process, which is known before MPI is loaded."""

import os

# Of Open MPI; of MPICH and Intel MPI; and of srun, but not of the batch script around it.
SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
RANKS = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
LOCAL_RANKS = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"
# srun may set the PMI variables too, but never these.
OF_MPIEXEC = "OMPI_COMM_WORLD_SIZE", "MPI_LOCALRANKID"


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((x for x in names if os.environ.get(x, "").isdecimal()), None)


def _first(names: tuple[str, ...], default: int) -> int:
    return int(os.environ[name]) if (name := _first_set(names)) else default


def size() -> int:
    return 1 if _is_typed_in_a_task() else _first(SIZES, 1)


def _is_typed_in_a_task() -> bool:
    """Whether this is a command in the shell of `srun --pty bash`, which no other task runs.

    SLURM_PTY_PORT alone does not tell: the ranks of an `srun` in that shell inherit it.
    """
    if "SLURM_PTY_PORT" not in os.environ or _first_set(OF_MPIEXEC):
        return False
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        # Only an interactive shell gives each command a process group of its own.
        has_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
        return has_terminal and os.getpgid(task) != os.getpgrp()
    except (KeyError, ValueError, OSError):
        return False


def how_to_run_alone() -> str:
    """For an error, since a process may inherit a launcher's variables and be no rank."""
    return f"to run one process alone, as in a shell that srun opened, set {_first_set(SIZES)}=1"


def rank() -> int:
    return _first(RANKS, 0) if size() > 1 else 0


def local_rank() -> int:
    """Among the ranks on this machine."""
    return _first(LOCAL_RANKS, 0) if size() > 1 else 0
