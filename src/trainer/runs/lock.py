"""The lock that allows one live run in a folder. It ends with its process, so is never stale.

It is on a file, and so says nothing of the path once that file is deleted or moved. A run that
finds another file there, or none, has lost its lock for good.
"""

import errno
import fcntl
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import InputError, LiveRunError, LostLockError
from trainer.storage.claims import Claim

NAME = ".trainer.lock"
_SECONDS_TO_WAIT_FOR_READERS = 5.0


class RunLock:
    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self._descriptor: int | None = None
        self._watched: int | None = None  # the file, open but not locked by this process
        self._is_lost = False

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def acquire(self) -> None:
        """Take the lock. Where its file exists already, this changes nothing on disk."""
        self.require()
        if self.is_held:
            return
        is_new = not self.path.exists()
        # NFS grants an exclusive lock only on a file that is open for writing.
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _take(descriptor)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise LiveRunError(self.path.parent) from None
            if is_new:
                self.path.unlink()
            raise InputError(
                f"The volume of {self.path.parent} has no file locks ({error.strerror}), "
                "so two runs could overwrite each other there.",
                "Put --out on a local disk or on a volume with flock, such as NFS 4.",
            ) from None
        self._descriptor = descriptor
        self._claim = Claim(self.path.parent, self.require)

    def require(self) -> None:
        """Raise if the lock file that is held or watched is no longer at its path."""
        for descriptor in (self._descriptor, self._watched):
            self._is_lost |= descriptor is not None and not _is_at(self.path, descriptor)
        if self._is_lost:
            raise LostLockError(self.path.parent)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A context for a process that writes for a run whose lock another process holds.

        Once `watch` has found the lock file, this process too stops writing if that goes.
        """
        claim = Claim(self.path.parent, self.require)
        try:
            self.watch()
            yield
        finally:
            claim.drop()
            if self._watched is not None:
                os.close(self._watched)
                self._watched = None

    def watch(self) -> None:
        """Within `watching`, take the lock file as the run's, if there is one by now."""
        if self._watched is None:
            with suppress(OSError):
                self._watched = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)

    def is_live(self) -> bool | None:
        """Whether some process holds it; None where that cannot be found out. Writes nothing."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            finally:
                os.close(descriptor)
        except OSError as error:
            return {BlockingIOError: True, FileNotFoundError: False}.get(type(error))
        return False

    def release(self) -> None:
        if self._descriptor is not None:
            self._claim.drop()
            os.close(self._descriptor)
            self._descriptor = None


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return False
        raise


def _take(descriptor: int) -> None:
    """Lock exclusively, waiting out the brief shared lock of `is_live`, which is not a run's."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_READERS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # raises if it is a run
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        time.sleep(random.SystemRandom().uniform(0, 0.02))
