"""A run's working folder, and the thread that mirrors it to an object store."""

import fcntl
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trainer.errors import (
    LastingError,
    LostLeaseError,
    StoreError,
    StoreRefusedError,
    TrainerError,
    first_line,
)
from trainer.runs.folder import MANIFEST
from trainer.runs.lock import NAME as LOCK
from trainer.runs.manifest import read_if_valid
from trainer.runs.stored import layout
from trainer.runs.stored.download import Download, Need
from trainer.runs.stored.upload import Uploader
from trainer.runs.stored.writer import ClosedError, Writer
from trainer.storage import files
from trainer.storage.objects import lease, places
from trainer.storage.objects.copies import Copies, while_unchanged
from trainer.storage.objects.partial_uploads import cancel_partial_uploads
from trainer.storage.objects.store import PATIENCE, Store, Version, retrying
from trainer.storage.volumes import RUN_CACHE

_SECONDS_BETWEEN_LOOKS, _SECONDS_UNSAID = 0.1, 2.0
_SECONDS_BETWEEN_PASSES = 15.0  # unless there is a new checkpoint

log = logging.getLogger(__name__)


class NotStoredError(LastingError):
    """A run has ended with work that is only in its working folder."""


class Mirror:
    """Holds a stored run's lease, from `open` to `close`, and uploads what the run writes."""

    def __init__(self, url: str, lease_seconds: float, patience: float) -> None:
        """`patience` is how many seconds to wait for a store that fails, where the run must."""
        self._store, self._patience = Store(url, patience), patience
        self._place, self.folder = places.working_place(url), places.working_folder(url)
        self._copies = Copies(self._store, self.folder, self._place / "notes", patience)
        self._lease = lease.Lease(url, lease_seconds)
        # Says under which lease the working folder was a whole copy, and so may be ahead.
        self._last_lease = self._place / "lease.json"
        self._lock: int | None = None
        self._writer: Writer | None = None
        self._failure: BaseException | None = None
        self._asked = self._done = 0  # the passes that `wait` needs
        self._closed = threading.Event()
        self._closing = threading.Lock()

    def open(self, need: Need) -> None:
        """Take the lease, make the working folder a copy of the stored run, and mirror it."""
        store, patience = self._store, min(PATIENCE, self._patience)
        self._take_working_folder()
        last = read_if_valid(self._last_lease, dict).get("holder")
        self._lease.acquire(lambda holder: holder == last is not None, patience)
        self._clean_up_after_others()
        if last is not None and last == self._lease.holder_before:
            self._note_lease()
            self._begin(self._listed_objects(), None)
            try:
                self.wait(lambda: False)
            finally:
                self._pause()
        elif last is not None:
            log.info("Another launch has had %s since this machine did.", store.url)
        self._last_lease.unlink(missing_ok=True)
        download = while_unchanged(partial(self._download, need), store.url)
        self._note_lease()
        self._asked = self._done = 0
        self._begin(download.objects, download)

    def wait(self, gives_up: Callable[[], bool]) -> None:
        """Return once the store has all that the working folder has now, or else raise."""
        if self._writer is None or self._writer.is_closed:
            return
        self._asked = wanted = self._asked + 1
        began, has_said = time.monotonic(), False
        while self._done < wanted:
            if self._lease.is_lost:
                raise LostLeaseError(self._store.url)
            if not has_said and (has_said := time.monotonic() > began + _SECONDS_UNSAID):
                log.info("Waiting until %s has all of the run's work.", self._store.url)
            silence = time.monotonic() - max(began, self._store.last_progress)
            if self._failure or silence > self._patience or gives_up():
                raise self._not_stored(self._failure or self._writer.failure)
            time.sleep(_SECONDS_BETWEEN_LOOKS / 10)

    @property
    def has_ended_the_run(self) -> bool:
        return bool(self._failure) or self._lease.is_lost

    def close(self, *, tidy: bool) -> None:
        """Give the lease back. With `tidy`, also free the disk that the working folder takes."""
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
            self._pause()
            has_written = self._writer is not None and self._writer.has_written
            if tidy and self._writer and self._writer.has_failed:
                with suppress(StoreError):
                    cancel_partial_uploads(self._store, layout.is_of_run)
            self._lease.release(leave_no_trace=not has_written)
            if self._lock is not None:
                if tidy and self._done:
                    self._empty_working_folder()
                os.close(self._lock)

    def _take_working_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self._place / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise lease.taken(self._store.url) from None

    def _clean_up_after_others(self) -> None:
        try:
            cancel = partial(cancel_partial_uploads, self._store, layout.is_of_run)
            retrying(cancel, self._patience)
        except StoreRefusedError as error:
            log.warning(
                "Uploads that an earlier launch left open cannot be cancelled. %s\nAllow "
                "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload.",
                first_line(error),
            )

    def _listed_objects(self) -> dict[str, Version]:
        return {name: own for name, own in self._copies.list().items() if layout.is_of_run(name)}

    def _download(self, need: Need) -> Download:
        download = Download(self._copies)
        download.run(need)
        if LOCK in download.objects:
            (self.folder / LOCK).touch()
            self._copies.note(LOCK, (self.folder / LOCK).stat(), download.objects[LOCK])
        else:
            (self.folder / LOCK).unlink(missing_ok=True)
        return download

    def _note_lease(self) -> None:
        files.write_json(self._last_lease, {"holder": self._lease.holder})

    def _begin(self, objects: dict[str, Version], download: Download | None) -> None:
        self._writer = writer = Writer(self._store, self._lease, objects)
        threading.Thread(target=self._mirror, args=[writer, download], daemon=True).start()

    def _pause(self) -> None:
        if self._writer:
            self._writer.close()

    def _mirror(self, writer: Writer, download: Download | None) -> None:
        try:
            uploader = Uploader(self._copies, writer)
            if download:
                uploader.clean_up(download)
            self._keep_up(uploader, writer)
        except ClosedError:
            pass
        except BaseException as error:  # a panic in the library is no Exception
            self._failure = error
        # A run that finds its lock's file gone writes nothing more, and ends.
        while self.has_ended_the_run and not self._closed.is_set():
            (self.folder / LOCK).unlink(missing_ok=True)
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _keep_up(self, uploader: Uploader, writer: Writer) -> None:
        def newest() -> object:
            return uploader.checkpoints()[:1]

        seen, last_pass = newest(), time.monotonic()
        while not (writer.is_closed or self._lease.is_lost):
            asked, has_begun = self._asked, writer.has_written
            pause = _SECONDS_BETWEEN_PASSES if has_begun else 10 * _SECONDS_BETWEEN_LOOKS
            if asked > self._done or newest() != seen or time.monotonic() > last_pass + pause:
                seen = newest()
                if uploader.catch_up(lambda: newest() != seen) and newest() == seen:  # noqa: B023
                    self._done = asked
                last_pass = time.monotonic()
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _empty_working_folder(self) -> None:
        """The manifest stays for the termination message, and the lock for whoever watches it."""
        self._last_lease.unlink(missing_ok=True)
        shutil.rmtree(self._place / "notes", ignore_errors=True)
        for path in self.folder.iterdir():
            if path.is_dir() and path.name != RUN_CACHE:
                shutil.rmtree(path, ignore_errors=True)
            elif path.name not in (MANIFEST, LOCK, RUN_CACHE):
                with suppress(OSError):
                    path.unlink()

    def _not_stored(self, cause: BaseException | None) -> TrainerError:
        why = first_line(cause) if cause else "The store does not answer."
        return NotStoredError(
            f"The run's latest work is not in {self._store.url}. {why}",
            f"It is in {self.folder}, which is an ordinary run folder. The same command on this "
            "machine stores it.",
        )
