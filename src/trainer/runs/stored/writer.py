"""Changing the objects of a stored run, in such a way that only the lease's holder can.

A process may be paused at any line, and wake when another holds the lease. So each write is made
to fail in that case:

- A small object is written on the condition that it is as this process knew it.
- An upload in parts asks for the lease after it has begun, and the next holder cancels all that
  have begun.
- A deletion can have no condition. Each takes one object, just after asking for the lease.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, TypeVar

from trainer.errors import StoreError, first_line
from trainer.storage.objects.lease import Lease
from trainer.storage.objects.store import PART_BYTES, ConflictError, Store, Version, pauses
from trainer.units import format_duration

_SECONDS_BEFORE_WARNING, _SECONDS_BETWEEN_WARNINGS = 3.0, 300.0

T = TypeVar("T")

log = logging.getLogger(__name__)


class ClosedError(Exception):
    """Nobody waits for the write any more."""


class Writer:
    """Writes and deletes objects. Each call tries until it succeeds, or until `close`."""

    def __init__(self, store: Store, lease: Lease, objects: dict[str, Version]) -> None:
        self.store, self.objects = store, objects
        self.has_written = self.has_failed = False
        self.failure: StoreError | None = None  # for as long as the store keeps failing
        self._lease = lease
        self._closed = threading.Event()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        self._closed.set()

    def put(self, name: str, content: bytes) -> Version:
        self.objects[name] = version = self.insisting(partial(self._put, name, content))
        return version

    def put_file(self, name: str, file: BinaryIO, size: int) -> Version:
        if size <= PART_BYTES:
            return self.put(name, os.pread(file.fileno(), size, 0))

        def upload() -> Version:
            self._lease.require()
            return self.store.upload(name, file, size, self._lease.require)

        self.has_written = True
        self.objects[name] = version = self.insisting(upload)
        return version

    def delete(self, name: str) -> None:
        def delete() -> None:
            self._lease.require()
            self.store.delete(name)

        self.insisting(delete)
        self.objects.pop(name, None)

    def list_again(self, folder: str) -> None:
        """Learn of the objects that other nodes have put in a folder."""
        listed = self.insisting(partial(self.store.list, folder))
        for name in [name for name in self.objects if name.startswith(f"{folder}/")]:
            del self.objects[name]
        self.objects |= listed

    def insisting(self, work: Callable[[], T]) -> T:
        began, waits = time.monotonic(), pauses()
        warn_at, has_warned = began + _SECONDS_BEFORE_WARNING, False
        while not self._closed.is_set():
            try:
                result = work()
            except StoreError as error:
                self.failure, self.has_failed = error, True
                if time.monotonic() > warn_at and not self._closed.is_set():
                    log.warning("%s The run keeps its work, and keeps trying.", first_line(error))
                    warn_at, has_warned = time.monotonic() + _SECONDS_BETWEEN_WARNINGS, True
                self._closed.wait(next(waits))
                continue
            if has_warned:
                lasted = format_duration(time.monotonic() - began)
                log.info("%s can be written again, after %s.", self.store.url, lasted)
            self.failure, self.store.last_progress = None, time.monotonic()
            return result
        raise ClosedError

    def _put(self, name: str, content: bytes) -> Version:
        self.has_written = True
        with suppress(ConflictError):
            return self._put_over(self.objects.get(name), name, content)
        # It met our own write, whose answer was lost, or one from before this lease.
        with suppress(ConflictError):
            return self._put_over(self.store.stat(name), name, content)
        raise StoreError(f"The store of {self.store.url} rejects a conditional write of {name}.")

    def _put_over(self, known: Version | None, name: str, content: bytes) -> Version:
        self._lease.require()
        return self.store.write(name, content, known)
