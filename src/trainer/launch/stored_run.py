"""Training with --out in an object store: rank 0 holds the lease, and mirrors a working folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.errors import InputError, NotStoredError, Stopped, TrainerError
from trainer.host.signals import StopRequest
from trainer.runs.folder import MANIFEST
from trainer.runs.stored.download import Need
from trainer.runs.stored.layout import CHECKPOINTS
from trainer.runs.stored.mirror import Mirror
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url, key_below
from trainer.storage.ephemeral import over_limit

log = logging.getLogger(__name__)


def need_of(settings: TrainSettings) -> tuple[Need, str | None]:
    """How much of the run in --out this command may read or move, and the part that it names."""
    part = key_below(str(settings.resume), settings.out)
    goes_back = part is not None and (part not in ("", CHECKPOINTS) or settings.reset_step)
    return Need.ALL if goes_back else Need.RESUME, part


@contextmanager
def mirroring(settings: TrainSettings, stop: StopRequest) -> Iterator[Mirror]:
    """A context in which the working folder stands for --out.

    However it ends, the store then has the run's work, or the error says that it has not.
    """
    if Path(settings.out, MANIFEST).is_file():
        log.warning(
            "The local folder %s holds a run. To continue that one, give it as --out.",
            Path(settings.out),
        )
    mirror = Mirror(settings.out, settings.lease_timeout, settings.store_timeout)

    def store_and_close(*, tidy: bool) -> None:
        try:
            mirror.wait(lambda: stop.is_interrupted)
        except TrainerError:
            mirror.close(tidy=False)
            raise
        mirror.close(tidy=tidy and not over_limit())  # which the exit status must still tell

    def on_stop_at_once(_: str) -> None:
        try:
            store_and_close(tidy=False)  # the main thread may still be using its files
        except TrainerError as error:
            stop.failure = error

    ending: BaseException | None = None
    try:
        with stop.at_once(on_stop_at_once):
            mirror.open(*need_of(settings))
            yield mirror
    except (Exception, Stopped) as error:
        ending = error
    # After a failure the files stay, for a restart.
    is_over = ending is None or isinstance(ending, Stopped | InputError)
    with stop.when_checked():
        try:
            store_and_close(tidy=is_over)
        except TrainerError:
            if not (is_over or mirror.has_ended_the_run or isinstance(ending, NotStoredError)):
                log.error("%s", ending)
            raise
    if ending:
        raise ending


def store_what_is_left(settings: TrainSettings, stop: StopRequest) -> None:
    """Store rank 0's work from its launcher, since all ranks end at once if one is lost."""
    if is_url(settings.out) and settings.node_rank == 0:
        mirror = Mirror(settings.out, settings.lease_timeout, settings.store_timeout)
        with stop.when_checked():
            try:
                if mirror.may_be_ahead:
                    mirror.take_over()
            finally:
                mirror.close(tidy=False)
