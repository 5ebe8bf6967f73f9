"""CUDA's fused ops, by family. What a kernel cannot take goes to its composite twin.

A method's docstring says what its kernel takes; `minitorch-ut doctor` prints it.
"""

from minitorch_ut.backends.cuda.fused.attention import AttentionOps
from minitorch_ut.backends.cuda.fused.chains import ChainOps
from minitorch_ut.backends.cuda.fused.groups import GroupOps
from minitorch_ut.backends.cuda.fused.hopper_dense import HopperDenseOps
from minitorch_ut.backends.cuda.fused.losses import LossOps
from minitorch_ut.backends.cuda.fused.optimizers import OptimizerOps
from minitorch_ut.backends.cuda.fused.positions import PositionOps
from minitorch_ut.backends.cuda.fused.random import RandomOps
from minitorch_ut.backends.cuda.fused.ranks import RankOps
from minitorch_ut.backends.cuda.fused.sorting import SortingOps
from minitorch_ut.backends.cuda.fused.windows import WindowOps


class CudaBackend(
    AttentionOps,
    ChainOps,
    GroupOps,
    HopperDenseOps,
    LossOps,
    OptimizerOps,
    PositionOps,
    RandomOps,
    RankOps,
    SortingOps,
    WindowOps,
):
    pass
