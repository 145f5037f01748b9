"""Restarting from the last checkpoint: after a failure that may be transient, or after Ctrl+C."""

import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from trainer.errors import (
    CompileError,
    InputError,
    LastingError,
    Stopped,
    TooLargeError,
    TrainerError,
    first_line,
)
from trainer.host.faults import explain_fault, may_pass
from trainer.host.gpu_faults import is_cuda_broken
from trainer.host.memory import release_freed_memory
from trainer.host.signals import StopRequest
from trainer.launch.found import FoundRun
from trainer.progress import Display
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url
from trainer.units import format_duration

T = TypeVar("T")

log = logging.getLogger(__name__)


def with_restarts(
    attempt: Callable[[Resolved[TrainSettings], FoundRun, int | None], T],
    resolved: Resolved[TrainSettings],
    found: FoundRun,
    stop: StopRequest,
    display: Display,
    *,
    lock: bool,
) -> T:
    """Call `attempt` until it succeeds, or fails in a way that is not to be retried.

    Each retry gets a new reading of the folder, locked if `lock` says so, and after a plan was too
    large, the most memory that the next may need.
    """
    settings, failures, ceiling = resolved.settings, 0, None
    delay, folder = settings.restart_delay, found.folder
    run_ids_before = {found.run_id}
    if is_url(settings.out):  # until it is downloaded, the working folder may hold anything
        run_ids_before |= {None, FoundRun.read(folder, lock=False).run_id}

    def record(event: str, reason: str) -> None:
        # The cause may be a full disk. And a run that has not begun has no folder to write to.
        was_held = folder.lock.is_held
        with suppress(OSError, TrainerError):
            if settings.node_rank == 0 and folder.lock.path.exists():
                folder.lock.acquire()  # with several processes, rank 0 held it
            is_ours = folder.lock.is_held and not resolved.settings.overwrite
            if is_ours and (run := folder.read_manifest()):
                folder.record_event(event, run.checkpoint_step or 0, reason)
        if not was_held:
            folder.lock.release()

    while True:
        events = folder.events.size
        try:
            return attempt(resolved, found, ceiling)
        except (InputError, LastingError):
            raise
        except Stopped as stopped:
            is_by_hand = str(stopped) == "SIGINT" and stop.received == "SIGINT"
            if not (is_by_hand and settings.OFFERS_RESTART and display.wants_restart(delay)):
                raise
            stop.forget_signal()
            reason, pause = "after Ctrl+C", 0.0
        except TooLargeError as error:
            stop.check_signal()
            reason, pause, ceiling = "with a smaller plan", 0.0, error.ceiling
            log.warning(
                "%s Going on with smaller micro-batches or more gradient checkpointing, "
                "and the same batch size.",
                first_line(error),
            )
        except CompileError as error:
            if resolved.is_asked("compile"):
                raise
            stop.check_signal()
            resolved = resolved.changed("restart", compile=False)
            reason, pause = f"uncompiled, after: {first_line(error)}", 0.0
            log.warning("%s Going on uncompiled, which is slower.", first_line(error))
        except Exception as error:
            failures += 1
            cause = first_line(explain_fault(error) or error)
            if failures > 1 and folder.events.size == events:  # it failed before training began
                record("failure", cause)
            ends = time.monotonic() + delay - stop.launched
            if failures > settings.restarts or ends > (settings.max_time or ends):
                raise
            if stop.received or not may_pass(error):
                raise
            if is_cuda_broken():  # only a new process can use the card again
                raise
            reason, pause = f"{failures} of {settings.restarts}, after: {cause}", delay
            log.warning(
                "Restart %s\nGoing back to the last save in %s.", reason, format_duration(delay)
            )
        folder.lock.require()
        # --overwrite applies once: a restart must not delete this launch's own work.
        if FoundRun.read(folder, lock=False).run_id not in run_ids_before:
            resolved = resolved.changed("restart", overwrite=False)
        with stop.at_once(lambda signal: record("stop", signal)):
            gc.collect()
            release_freed_memory()
            time.sleep(pause)
        folder.lock.require()
        record("restart", reason)
        found = FoundRun.read(folder, lock=lock and not is_url(settings.out))
