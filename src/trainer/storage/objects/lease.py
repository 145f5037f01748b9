"""The lease that allows one live run below a URL.

It is an object that its holder keeps rewriting. Each write is conditional on the version before,
so of two that want it only one succeeds, and a holder finds out if it has been replaced. No
machine's clock is compared with another's.
"""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from trainer.errors import LiveRunError, LostLeaseError, StoreError
from trainer.storage.objects.probes import require_conditional_writes
from trainer.storage.objects.store import ConflictError, Store, Version, retrying
from trainer.units import format_duration

NAME = ".trainer.lease"
_RENEWALS = 9  # within the timeout
_LONGEST = 86_400.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Found:
    """The lease as it is in the store. One that was given back has 0 seconds."""

    holder: str | None
    seconds: float
    version: Version

    @classmethod
    def read(cls, store: Store) -> "_Found | None":
        if (found := store.read(NAME)) is None:
            return None
        with suppress(ValueError, KeyError, TypeError):
            content = json.loads(found[0])
            return cls(content["holder"], min(_LONGEST, float(content["seconds"])), found[1])
        return cls(None, 0, found[1])

    def seconds_left(self, now: datetime | None) -> float:
        written = self.version.written
        # A store tells the time in whole seconds.
        age = (now - written).total_seconds() - 1 if now and written else 0
        return self.seconds - max(0, age)


def is_live(store: Store) -> bool:
    """Whether a run holds the lease, going by this machine's clock. Writes nothing."""
    found = _Found.read(store)
    return found is not None and found.seconds_left(datetime.now(UTC)) > 0


class Lease:
    def __init__(self, url: str, seconds: float) -> None:
        """A lease that others may take once it has not been renewed for `seconds`."""
        self.holder = uuid.uuid4().hex
        self.holder_before: str | None = None
        self.is_lost = False
        self._store, self._seconds = Store(url, seconds), seconds
        self._version: Version | None = None
        self._is_first = False
        self._writes = 0
        self._writing = threading.Lock()
        self._closed = threading.Event()

    def acquire(self, is_dead: Callable[[str | None], bool], patience: float) -> None:
        """Take the lease, at once if its holder `is_dead`, or else once it has run out."""
        store = self._store
        now = require_conditional_writes(store, patience)
        read = partial(retrying, partial(_Found.read, store), patience)
        found = read()
        if found and not is_dead(found.holder) and (left := found.seconds_left(now)) > 0:
            log.info(
                "A run holds the lease of %s. If it is dead, this one starts in %s.",
                *(store.url, format_duration(left)),
            )
            deadline, held = time.monotonic() + left, found
            while found and found.version == held.version and time.monotonic() < deadline:
                time.sleep(min(1.0, held.seconds / _RENEWALS))
                found = read()
            if found and found.seconds and found.version != held.version:
                raise LiveRunError(store.url)
        self.holder_before, self._is_first = found.holder if found else None, found is None
        self._version = found.version if found else None
        try:
            retrying(self.renew, patience)
        except LostLeaseError:
            raise LiveRunError(store.url) from None
        threading.Thread(target=self._keep, daemon=True).start()

    def renew(self) -> None:
        """Write the lease again. If that returns, nobody else has held it since `acquire`."""
        self._write(self._seconds)

    def require(self) -> None:
        """Raise unless the store shows that nobody else has held the lease since `acquire`."""
        found = None if self.is_lost else _Found.read(self._store)
        if found is None or found.holder != self.holder:
            self.is_lost = True
            raise LostLeaseError(self._store.url)

    def release(self, *, leave_no_trace: bool) -> None:
        """Let the next run start at once. If the store cannot be reached, the lease runs out."""
        self._closed.set()
        with suppress(StoreError, LostLeaseError):
            if self._version and not self.is_lost:
                self._write(0)
                if leave_no_trace and self._is_first:
                    self._store.delete(NAME)

    def _keep(self) -> None:
        while not (self._closed.wait(self._seconds / _RENEWALS) or self.is_lost):
            with suppress(StoreError, LostLeaseError):
                self.renew()

    def _write(self, seconds: float) -> None:
        with self._writing:
            if seconds and self._closed.is_set():
                return
            for _ in range(2):
                if self.is_lost:
                    break
                self._writes += 1  # an ETag follows from the content
                content = {"holder": self.holder, "seconds": seconds, "writes": self._writes}
                with suppress(ConflictError):
                    written = self._store.write(NAME, json.dumps(content).encode(), self._version)
                    self._version = written
                    return
                # A write of ours may have arrived although its answer did not.
                found = _Found.read(self._store)
                self.is_lost = found is None or found.holder != self.holder
                self._version = found.version if found else None
        if self.is_lost:
            raise LostLeaseError(self._store.url)
        raise StoreError(f"The store of {self._store.url} rejects the lease's conditional writes.")
