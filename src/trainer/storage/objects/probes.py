"""Trying a store with objects that are deleted again: its conditional writes, and its speed."""

import os
import tempfile
import time
import uuid
from contextlib import suppress
from datetime import datetime
from functools import partial

from trainer.errors import InputError
from trainer.storage.objects.store import (
    PART_BYTES,
    PATIENCE,
    ConflictError,
    Store,
    Version,
    retrying,
)

_PROBE = ".trainer.probe"
_MOST_TIMED_BYTES = 6 * PART_BYTES
_OBJECTS_OF_A_STOP = 12  # the small files of a checkpoint, the logs and the manifest


def require_conditional_writes(store: Store, patience: float) -> datetime | None:
    """Refuse a store on which a lease would not hold. Returns the time by the store's clock."""
    name = f"{_PROBE}-{uuid.uuid4().hex}"

    def is_taken(replacing: Version | None) -> bool:
        with suppress(ConflictError):
            return bool(retrying(lambda: store.write(name, b"probe", replacing), patience))
        return False

    retrying(partial(store.list, name), patience)  # some stores would create a missing bucket
    is_taken(None)
    try:
        version = retrying(partial(store.stat, name), patience)
        if is_taken(None) or is_taken(Version('"0"', 0, "1")) or not is_taken(version):
            raise InputError(
                f"The store of {store.url} ignores or rejects conditional writes, so two runs "
                "could overwrite each other there.",
                "Use a store that has them, or train on a disk and copy the run folder afterwards.",
            )
    finally:
        retrying(partial(store.delete, name), patience)
    return version.written if version else None


def upload_seconds(url: str, size: int) -> float:
    """Check the store as a run would, and estimate the time to store a checkpoint of that size."""
    store, name = Store(url), f"{_PROBE}-{uuid.uuid4().hex}"
    require_conditional_writes(store, PATIENCE)
    started = time.monotonic()
    retrying(partial(store.stat, name), PATIENCE)
    latency, timed = time.monotonic() - started, min(size, _MOST_TIMED_BYTES)
    with tempfile.TemporaryFile() as file:
        file.write(os.urandom(timed))
        file.flush()
        started = time.monotonic()
        retrying(partial(store.upload, name, file, timed), PATIENCE)
        seconds = time.monotonic() - started
    retrying(partial(store.delete, name), PATIENCE)
    return 2 * _OBJECTS_OF_A_STOP * latency + seconds * size / timed
