"""The thread that keeps a stored run up to date with its working folder."""

import logging
import threading
import time
from collections.abc import Callable

from trainer.errors import LostLeaseError, NotStoredError, first_line
from trainer.runs.lock import NAME as LOCK
from trainer.runs.stored.download import Download
from trainer.runs.stored.upload import Uploader
from trainer.runs.stored.writer import ClosedError, Writer
from trainer.storage.objects.copies import Copies
from trainer.storage.objects.lease import Lease

_SECONDS_BETWEEN_LOOKS, _SECONDS_UNSAID = 0.1, 2.0
_SECONDS_BETWEEN_PASSES = 15.0  # unless there is a new checkpoint
_SECONDS_UNTIL_THE_FIRST = 1.0

log = logging.getLogger(__name__)


class Follower:
    def __init__(self, copies: Copies, lease: Lease, download: Download, *, is_live: bool) -> None:
        """Follow the folder of a run that `is_live`, or else store what a dead one has left."""
        self.writer = Writer(copies.store, lease, download.objects)
        self._copies, self._lease, self._is_live = copies, lease, is_live
        self._failure: BaseException | None = None
        self._asked = self._done = 0  # the passes that `wait` needs
        self._given_up: NotStoredError | None = None
        self._woken = threading.Event()
        threading.Thread(target=self._follow, args=[download], daemon=True).start()

    @property
    def has_ended_the_run(self) -> bool:
        return self._failure is not None or self._lease.is_lost

    def wait(self, patience: float, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Return once the store has all that the folder has now, or raise after that silence."""
        store, began, has_said = self._copies.store, time.monotonic(), False
        self._asked = wanted = self._asked + 1
        self._woken.set()
        while self._done < wanted:
            silence = time.monotonic() - max(began, store.last_progress)
            if self._lease.is_lost:
                raise LostLeaseError(store.url)
            if self._failure or silence > patience or gives_up():
                cause = self._failure or self.writer.failure
                why = first_line(cause) if cause else "The store does not answer."
                self._given_up = NotStoredError(store.url, why, self._copies.folder)
            if self._given_up:
                raise self._given_up
            if self.writer.is_closed:  # by another thread, whose own wait has succeeded
                return
            if not has_said and (has_said := time.monotonic() > began + _SECONDS_UNSAID):
                log.info("Waiting until %s has all of the run's work.", store.url)
            time.sleep(_SECONDS_BETWEEN_LOOKS / 10)

    def _follow(self, download: Download) -> None:
        try:
            uploader = Uploader(self._copies, self.writer, is_live=self._is_live)
            if self._is_live:
                uploader.clean_up(download)
            self._keep_up(uploader)
        except ClosedError:
            pass
        except BaseException as error:  # a panic in the library is no Exception
            self._failure = error
        # A run that finds its lock's file gone writes nothing more, and ends.
        while self._is_live and self.has_ended_the_run and not self.writer.is_closed:
            (self._copies.folder / LOCK).unlink(missing_ok=True)
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _keep_up(self, uploader: Uploader) -> None:
        seen, last_pass = uploader.checkpoints()[:1], time.monotonic()

        def is_overtaken() -> bool:
            return uploader.checkpoints()[:1] != seen

        while not (self.writer.is_closed or self._lease.is_lost):
            self._woken.clear()
            asked, has_begun = self._asked, self.writer.has_written
            pause = _SECONDS_BETWEEN_PASSES if has_begun else _SECONDS_UNTIL_THE_FIRST
            if asked > self._done or is_overtaken() or time.monotonic() > last_pass + pause:
                seen = uploader.checkpoints()[:1]
                if uploader.catch_up(is_overtaken) and not is_overtaken():
                    self._done = asked
                last_pass = time.monotonic()
            self._woken.wait(_SECONDS_BETWEEN_LOOKS)
