"""Training several runs in turn: the adapters of a family, or the combinations of a sweep."""

import gc
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from trainer.cli.output import in_words
from trainer.errors import InputError, Stopped, TrainerError
from trainer.host import memory
from trainer.host.faults import explain_fault
from trainer.host.signals import TIME_LIMIT, StopRequest
from trainer.runs.folder import RunFolder
from trainer.runs.stored.reading import records_of
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings

S = TypeVar("S", bound=TrainSettings)

log = logging.getLogger(__name__)


def train_each(
    runs: Mapping[str, Resolved[S]],
    noun: str,
    train: Callable[[str, Resolved[S]], None],
    stop: StopRequest,
) -> TrainerError | None:
    """Train the runs, which are given by name. A failure does not stop the others.

    Returns an error that names those that failed, if any did.
    """
    expected = [run.settings.expect_sha256 for run in runs.values() if run.settings.expect_sha256]
    if len(set(expected)) < len(expected):
        raise InputError(
            f"--expect-sha256 is the hash of one run, and these are {len(runs)} {noun}s."
        )
    if len(runs) > 1 and all(run.settings.time_budget for run in runs.values()):
        log.warning("--time-budget is for each of the %d %ss, not for all.", len(runs), noun)
    failures: dict[str, TrainerError] = {}
    has_trained = False
    for number, (name, resolved) in enumerate(runs.items(), start=1):
        settings = resolved.settings
        is_late = time.monotonic() - stop.launched > (settings.max_time or math.inf)
        if reason := stop.received or (has_trained and is_late and TIME_LIMIT):
            raise Stopped(reason)
        log.info("%s %d of %d: %s.", noun.capitalize(), number, len(runs), name)
        try:
            before = RunFolder(records_of(settings.out)).read_manifest()
            has_trained |= not (before and before.status == "finished")
            bare = [key for key in ("resume", "extend") if getattr(settings, key) is True]
            as_new = resolved.changed("catalogue", **dict.fromkeys(bare, False))
            train(name, resolved if before else as_new)
        except Exception as error:
            if (fault := explain_fault(error)) is None:
                raise
            log.error("%s: %s", name, in_words(fault))
            failures[name] = fault.with_traceback(None)
        gc.collect()
        memory.release_freed_memory()
        memory.forget_peak()
        stop.run_began = time.monotonic()
    if not failures:
        return None
    is_bad_input = all(isinstance(failure, InputError) for failure in failures.values())
    kind = InputError if is_bad_input else TrainerError
    return kind(f"{len(failures)} of {len(runs)} {noun}s failed: {', '.join(failures)}.")
