"""The memory that this process holds and may take, and a guard against running out of it."""

import ctypes
import math
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trainer.errors import MemoryShortError
from trainer.host import limits
from trainer.units import format_bytes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LEAST_PAUSE, _MOST_PAUSE, _SECONDS_BETWEEN_CEILINGS = 0.005, 0.25, 0.1
# Checks are rarer where even this many bytes a second could not use up the room in between.
_FASTEST_GROWTH = 32 << 30
# A save must still fit, and so must what is allocated between two checks.
_LEAST_ROOM = 24 << 20
_PROCESS = psutil.Process()


def resident_memory() -> int:
    return _PROCESS.memory_info().rss


def peak_memory() -> int:
    """The most resident memory that this process has held, in bytes."""
    if sys.platform == "win32":
        return _PROCESS.memory_info().peak_wset
    # getrusage also counts the parent's memory before exec, so prefer the kernel's own mark.
    with suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def forget_peak() -> None:
    """Reset `peak_memory`, for the next run in this process. It works only on Linux."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def available_memory() -> int:
    """The bytes that this process may hold in all: a container's limit, or less if less is free."""
    free = resident_memory() + psutil.virtual_memory().available
    return min(free, limits.memory_limit() or free)


def spare_memory(limit: int | None, processes: int) -> float:
    """The bytes that this process could still take, if all on the machine took as many."""
    left = limits.memory_left()
    free = min(psutil.virtual_memory().available, math.inf if left is None else left)
    return min(free / processes, (limit or math.inf) - resident_memory())


def cacheable_bytes() -> int:
    """How many bytes of this process's files the page cache could hold."""
    return available_memory() - resident_memory()


def keep_freed_memory() -> None:
    """Have glibc keep freed memory for reuse.

    It would give each micro-batch's activations back to the kernel, and the next micro-batch would
    fault them in again.
    """
    _call_allocator("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _call_allocator("mallopt", _M_TRIM_THRESHOLD, 128 << 20)


def release_freed_memory() -> None:
    """Have the allocator give its free memory back to the kernel."""
    _call_allocator("MallocExtension_ReleaseFreeMemory")  # tcmalloc's
    _call_allocator("malloc_trim", 0)


def _call_allocator(name: str, *args: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*args)


class MemoryGuard:
    """Raises MemoryShortError just before memory runs out.

    That leaves time to save, which the kernel's OOM killer does not. Near the ceiling, it first has
    the allocator give back what is free.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._ceiling, self._cause = math.inf, ""
        self._next_check = self._ceiling_found = -math.inf
        self._after_release = 0

    def check(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        if now - self._ceiling_found > _SECONDS_BETWEEN_CEILINGS:
            self._find_ceiling()
        held = resident_memory()
        room = self._ceiling - held
        self._next_check = now + min(_MOST_PAUSE, max(_LEAST_PAUSE, room / _FASTEST_GROWTH))
        is_near = room < max(3 * _LEAST_ROOM, self._ceiling / 16)
        if room < _LEAST_ROOM or (is_near and held > self._after_release + _LEAST_ROOM):
            release_freed_memory()
            self._find_ceiling()
            held = self._after_release = resident_memory()
            if self._ceiling - held < _LEAST_ROOM:
                raise MemoryShortError(
                    f"Memory is about to run out: this run holds {format_bytes(held)}, and "
                    f"{self._cause}.",
                    "Its steps are saved, and the same command continues. First close other "
                    "programs or raise the limit, or else lower --micro-batch-tokens.",
                )

    def _find_ceiling(self) -> None:
        self._ceiling_found, held = time.monotonic(), resident_memory()
        free = psutil.virtual_memory().available
        if free < 16 * _LEAST_ROOM:
            free += psutil.swap_memory().free
        ceilings = {f"the machine has {format_bytes(free)} free": held + free}
        if (left := limits.memory_left()) is not None:
            ceilings[f"its container has {format_bytes(left)} left"] = held + left
        if self._limit:
            ceilings[f"--memory-limit is {format_bytes(self._limit)}"] = self._limit
        self._cause = min(ceilings, key=ceilings.__getitem__)
        self._ceiling = ceilings[self._cause]
