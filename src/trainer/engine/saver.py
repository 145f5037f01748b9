"""Saving a run's checkpoints, in the background where the state could be copied."""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Protocol

from trainer.errors import StoreError, first_line
from trainer.runs.checkpoints import Checkpoints, Progress, Saving
from trainer.runs.manifest import Manifest

log = logging.getLogger(__name__)


class SaveState(Protocol):
    def __call__(self, folder: Path, *, may_defer: bool = False) -> Saving:
        """Put a checkpoint's tensors in an empty folder."""


class Saver:
    """Saves one checkpoint at a time."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._checkpoints = checkpoints
        self._pending: Future[None] | None = None
        self._needs_store = False

    @property
    def waits_for_store(self) -> bool:
        """Whether other nodes are still uploading, which an outage could make long."""
        return self._needs_store and self._pending is not None and not self._pending.done()

    def save(
        self,
        progress: Progress,
        manifest: Manifest,
        save_state: SaveState,
        then: Callable[[], None] = lambda: None,
        *,
        keep: bool,
        may_defer: bool = False,
    ) -> None:
        """Save a checkpoint, and call `then` once it counts, perhaps on another thread."""
        snapshot = dataclasses.replace(manifest, checkpoint_step=progress.step)
        write = partial(save_state, may_defer=may_defer)
        try:
            rest = self._checkpoints.save(progress, snapshot, write, keep=keep)
        except StoreError as error:
            log.warning("%s Saving through node 0 instead.", first_line(error))
            rest = self._checkpoints.save(progress, snapshot, write, keep=keep)
        if rest is None:
            then()
            return

        def finish() -> None:
            rest.finish()
            then()

        thread = ThreadPoolExecutor(1)
        self._pending, self._needs_store = thread.submit(finish), rest.needs_store
        thread.shutdown(wait=False)

    def settle(self, *, wait: bool) -> None:
        """Raise the error of a save in the background, if that has ended."""
        if self._pending and (wait or self._pending.done()):
            pending, self._pending = self._pending, None
            try:
                pending.result()
            except StoreError as error:
                log.warning("%s That checkpoint is left out.", first_line(error))
