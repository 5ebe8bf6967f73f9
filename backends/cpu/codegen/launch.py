"""A group's kernel with its words, ready to run on any arrays."""

import numpy as np

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.codegen import jit, loops
from minitorch_ut.backends.cpu.codegen.plan import plan
from minitorch_ut.backends.cpu.kernels.threads import call_in_parallel
from minitorch_ut.backends.group import Group

# Where a tuple's items start. The kernel reads each array's address from the array itself, since
# asking NumPy for one takes longer than a small kernel does.
ITEMS = tuple.__basicsize__


def source(group: Group) -> str:
    return loops.source(plan(group, jit.host().lanes, 1)[0])


class Launch:
    def __init__(self, group: Group, workers: int) -> None:
        form, words = plan(group, jit.host().lanes, workers)
        self.words = np.array(list(words.values()), np.int64)
        self.words_address, self.address = self.words.ctypes.data, jit.address_of(form)
        self.function = jit.Function(self.address)
        # Sets that add to one total must take turns.
        shares = words["sets"] > 1 and any(x.how == "accumulate" for x in group.stores)
        self.workers = 1 if shares else min(workers, words["sets"] * words["blocks"])

    def run(self, *arrays: Array) -> None:
        if self.workers == 1:
            self.function(self.words_address, id(arrays) + ITEMS, 0, 1)
        else:
            call_in_parallel(self.address, self.words_address, id(arrays) + ITEMS, self.workers)
