"""A stored run's working folder, from taking its lease to giving that back."""

import fcntl
import logging
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trainer.errors import LiveRunError, StoreError, StoreRefusedError, first_line
from trainer.runs.folder import MANIFEST
from trainer.runs.lock import NAME as LOCK
from trainer.runs.manifest import read_if_valid
from trainer.runs.stored import layout
from trainer.runs.stored.download import Download, Need
from trainer.runs.stored.follower import Follower
from trainer.storage import files
from trainer.storage.objects import lease, places
from trainer.storage.objects.copies import Copies, while_unchanged
from trainer.storage.objects.partial_uploads import cancel_partial_uploads
from trainer.storage.objects.store import PATIENCE, Store, retrying
from trainer.storage.volumes import RUN_CACHE

_HOLDERS_REMEMBERED = 100

log = logging.getLogger(__name__)


class Mirror:
    """Holds a stored run's lease, from `open` to `close`, and uploads what the run writes."""

    def __init__(self, url: str, lease_seconds: float, patience: float) -> None:
        """`patience` is how many seconds to wait for a store that fails, where the run must."""
        self._store, self._patience = Store(url, patience), patience
        self._place, self.folder = places.working_place(url), places.working_folder(url)
        self._copies = Copies(self._store, self.folder, self._place / "notes")
        self._lease = lease.Lease(url, lease_seconds)
        # The leases of this machine's launches, and whether the folder is a whole copy of the run.
        self._history = self._place / "launches.json"
        self._holders: list[str] = []
        self._lock: int | None = None
        self._follower: Follower | None = None
        self._is_closed = False
        self._closing = threading.Lock()
        self.has_lock_file = False  # the stored run

    @property
    def may_be_ahead(self) -> bool:
        """Whether the last launch on this machine has left a working folder, and not emptied it."""
        return read_if_valid(self._history, dict).get("is_whole") is True

    @property
    def has_ended_the_run(self) -> bool:
        return self._follower is not None and self._follower.has_ended_the_run

    def take_over(self) -> None:
        """Take the lease, and store what an earlier launch on this machine could not."""
        self._take_working_folder()
        may_be_ahead = self.may_be_ahead
        before = [*read_if_valid(self._history, dict).get("holders", ())][-_HOLDERS_REMEMBERED:]
        self._holders = [*before, self._lease.holder]
        self._note(is_whole=may_be_ahead)
        self._lease.acquire(before.__contains__, PATIENCE)
        self._clean_up_after_others()
        if not may_be_ahead:
            return
        stored = Download(self._copies)
        is_unchanged = self._copies.was_copy(MANIFEST, stored.objects.get(MANIFEST))
        if self._lease.holder_before in before or is_unchanged:
            self._follower = Follower(self._copies, self._lease, stored, is_live=False)
            try:
                self._follower.wait(self._patience)
            finally:
                self._follower.writer.close()
        else:
            self._set_aside_unstored_work()

    def open(self, need: Need, part: str | None = None) -> None:
        """Take the lease, make the working folder a copy of the stored run, and mirror it."""

        def download() -> Download:
            (stored := Download(self._copies)).run(need, part)
            return stored

        self.take_over()
        self._note(is_whole=False)
        stored = while_unchanged(download, self._store.url)
        self.has_lock_file = LOCK in stored.objects
        self._note(is_whole=True)
        self._follower = Follower(self._copies, self._lease, stored, is_live=True)

    def wait(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Return once the store has all that the working folder has now, or else raise."""
        if self._follower:
            self._follower.wait(self._patience, gives_up)

    def close(self, *, tidy: bool) -> None:
        """Give the lease back. With `tidy`, after a `wait`, also empty the working folder."""
        with self._closing:
            if self._is_closed:
                return
            self._is_closed, writer = True, self._follower and self._follower.writer
            if writer:
                writer.close()
            if tidy and writer and writer.has_failed:
                with suppress(StoreError):
                    cancel_partial_uploads(self._store, layout.is_of_run)
            self._lease.release(leave_no_trace=not (writer and writer.has_written))
            if tidy and writer:
                self._empty_working_folder()
            if self._lock is not None:
                os.close(self._lock)

    def _take_working_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self._place / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LiveRunError(self._store.url) from None

    def _note(self, *, is_whole: bool) -> None:
        files.write_json(self._history, {"holders": self._holders, "is_whole": is_whole})

    def _clean_up_after_others(self) -> None:
        try:
            retrying(partial(cancel_partial_uploads, self._store, layout.is_of_run), PATIENCE)
        except StoreRefusedError as error:
            log.warning(
                "Uploads that an earlier launch left open cannot be cancelled. %s\nAllow "
                "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
                first_line(error),
            )

    def _set_aside_unstored_work(self) -> None:
        """Keep the working folder's files, if it has a checkpoint or a model that is only here."""
        names = (path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*.json"))
        markers = filter(layout.is_marker, names)
        if all(self._copies.is_unchanged(name, (self.folder / name).stat()) for name in markers):
            return
        (aside := self._place / f"unstored-{self._lease.holder[:8]}").mkdir()
        for path in self.folder.iterdir():
            if path.name not in (LOCK, RUN_CACHE):
                path.rename(aside / path.name)
        log.warning(
            "%s has changed since this machine last had it. What was never stored is now in %s.",
            *(self._store.url, aside),
        )

    def _empty_working_folder(self) -> None:
        """The manifest stays for the termination message, and the lock for whoever watches it."""
        self._note(is_whole=False)
        shutil.rmtree(self._place / "notes", ignore_errors=True)
        for path in self.folder.iterdir():
            if path.is_dir() and path.name != RUN_CACHE:
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (MANIFEST, LOCK, RUN_CACHE):
                path.unlink(missing_ok=True)
