"""The CPU's part in a job of several ranks."""

import os
import socket
from typing import Any

from minitorch_ut.backends.composite.ranks import Communicator
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps


class RankOps(FusedOps):
    def join_ranks(self, communicator: Communicator) -> Any:
        """Ranks that may run on the same cores share them out, or their threads would fight."""
        allowed = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
        host, cores = socket.gethostname(), set(allowed)
        places = communicator.gather([host, sorted(cores)])
        sharing = sum(name == host and not cores.isdisjoint(theirs) for name, theirs in places)
        self.kernels.limit_threads(max(1, len(cores) // sharing))
        return communicator

    def _average_on_host(self, x: Array, communicator: Communicator) -> Array:
        self.launch(communicator.average, x)
        return x
