"""The cores and memory that this process may use, which in a container are not the host's."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, within the affinity mask, the cgroup's quota and OMP_NUM_THREADS."""
    bounds = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        bounds.append(len(os.sched_getaffinity(0)))
    if (quota := cpu_quota()) is not None:
        bounds.append(math.floor(quota))  # one thread too many is throttled, and stalls the others
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        bounds.append(int(asked))
    return max(1, min(bounds))


def usable_memory() -> int:
    """Bytes. A limit and not what is free just now, so that the same machine gives one plan."""
    total: int = psutil.virtual_memory().total
    return min(total, memory_limit() or total)


def peak_memory() -> int:
    """The most resident memory that this process has held, in bytes."""
    # getrusage also counts the parent's memory before exec, so prefer the kernel's own mark.
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that cgroups allow, if they set a limit."""
    quotas = []
    for folder in _cgroup_folders("cpu", root):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def memory_limit(root: Path = Path("/")) -> int | None:
    limits = [
        _read(folder / name)
        for folder in _cgroup_folders("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((int(limit) for limit in limits if limit.isdecimal()), default=None)


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup and all above it, in v1 and v2. A container sees its own as the top one."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top = root / "sys/fs/cgroup" / (controller if controllers else "")
        own = Path(path.lstrip("/"))
        yield from (top / part for part in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
