"""What a back end supplies if it makes kernels of groups."""

from collections.abc import Sequence

from minitorch_ut.backends.composite.base import Copies
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.group import Group


class GroupOps(Copies):
    # Whether it has the methods below.
    generates_kernels = False

    def group(self, group: Group, arrays: list[Array]) -> None:
        """Runs `group`, which writes to some of `arrays`. Its kernel is compiled on first use."""
        raise NotImplementedError

    def prepare_groups(self, groups: Sequence[Group]) -> None:
        """Compiles ahead of use, where several at once are quicker than one by one."""

    def group_source(self, group: Group) -> str:
        """The text that its kernel is compiled from, for arrays that are well aligned."""
        raise NotImplementedError

    def partial_count(self, height: int, width: int) -> int:
        """Into how many sets, from 1 to `height`, to deal the rows of a column reduction.

        There must be enough to keep the device busy, and to keep each running sum short.
        """
        raise NotImplementedError

    def accumulates_columns(self, height: int, width: int) -> bool:
        """Whether to add such column sums straight to their total, in no fixed order."""
        return False
