"""What `mpiexec` or `srun` has told this process, which is known before MPI is loaded."""

import os

# Of Open MPI; of MPICH and Intel MPI; and of srun, but not of the batch script around it.
SIZES = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"
RANKS = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
LOCAL_RANKS = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"


def _first(names: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[x]) for x in names if os.environ.get(x, "").isdigit()), default)


def size() -> int:
    return _first(SIZES, 1)


def rank() -> int:
    return _first(RANKS, 0) if size() > 1 else 0


def local_rank() -> int:
    """Among the ranks on this machine."""
    return _first(LOCAL_RANKS, 0) if size() > 1 else 0
