"""A pod's limit on ephemeral storage, which no file system reports.

The kubelet enforces it by evicting the pod, and begins with SIGTERM. Exit 75 would then tell the
Job to start another pod for free, for ever. So `trainer k8s` tells the pod its limit in a variable.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trainer.errors import InputError
from trainer.units import format_bytes

# The limit in bytes, then each folder that counts towards it: 10737418240:/cache:/tmp
LIMIT_VARIABLE = "TRAINER_POD_DISK"
_FOR_LOGS = 64 << 20  # the container's logs count too, and cannot be seen from inside


def limit_as_text(limit: int, folders: Iterable[str]) -> str:
    return ":".join([str(limit), *folders])


def bytes_left(folder: Path) -> int | None:
    """What the limit leaves for this folder, or None if it has no limit."""
    limit, folders = _read_limit()
    if not any(map(folder.absolute().is_relative_to, folders)):
        return None
    return max(0, _usable(limit) - _bytes_in(folders))


def over_limit() -> InputError | None:
    """The error to end with, if the pod holds so much that it is evicted."""
    limit, folders = _read_limit()
    if (used := _bytes_in(folders)) <= _usable(limit):
        return None
    return InputError(
        f"This pod has filled its {format_bytes(limit)} of ephemeral storage, with "
        f"{format_bytes(used)} in {' and '.join(map(str, folders))}. Another would do the same.",
        "Saved work is intact. Make the Job again with more --ephemeral-storage or a "
        "--cache-claim.",
    )


def _read_limit() -> tuple[int, list[Path]]:
    limit, *folders = os.environ.get(LIMIT_VARIABLE, "").split(":")
    return (int(limit), [*map(Path, filter(None, folders))]) if limit.isdecimal() else (0, [])


def _usable(limit: int) -> int:
    return limit - min(_FOR_LOGS, limit // 10)


def _bytes_in(folders: Iterable[Path]) -> int:
    """Count as the kubelet does: the blocks in use, and a file with several links once."""
    blocks = {(file.st_dev, file.st_ino): file.st_blocks for top in folders for file in _stats(top)}
    return 512 * sum(blocks.values())


def _stats(top: Path) -> Iterator[os.stat_result]:
    for parent, folders, files in os.walk(top):
        for name in (*folders, *files):
            with suppress(OSError):  # files come and go meanwhile
                yield os.lstat(os.path.join(parent, name))
