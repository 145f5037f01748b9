"""The process group of a run. Rank 0 alone decides, writes and reports."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, TypeVar

if TYPE_CHECKING:
    from trainer.distributed.endings import Ending

T = TypeVar("T")


class ProcessGroup:
    """A group of one process, or of any size for planning. `torch_group.py` has the real one."""

    rank = local_rank = 0

    def __init__(self, local_size: int = 1, nodes: int = 1) -> None:
        self.local_size, self.size = local_size, local_size * nodes
        # Called from another thread, just before this process exits because a rank has ended.
        self.on_abort: Callable[[Ending], None] = lambda _: None

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Return rank 0's value on every rank."""
        return value

    def all_gather(self, *numbers: float) -> list[tuple[float, ...]]:
        """Return, for each number, its value on every rank, in rank order."""
        return [(number,) for number in numbers]

    def all_gather_objects(self, value: T, check_stop: Callable[[], None]) -> list[T]:
        """Return every rank's value, in rank order. A long wait for them calls `check_stop`."""
        return [value]


def exit_as_rank(status: int) -> NoReturn:
    """Flush the output and exit at once, without Python's shutdown.

    gloo's threads abort a Python that is shutting down, even after a clean finish.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def is_under_torchrun() -> bool:
    """Whether this is one of several ranks, started by torchrun or with its variables set."""
    size = os.environ.get("WORLD_SIZE", "")
    return size.isdecimal() and int(size) > 1 and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
