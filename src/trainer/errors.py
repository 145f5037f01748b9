"""The ways a command ends other than in success, each with its exit status."""

import difflib
from collections.abc import Collection, Iterable

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL in sysexits.h


class TrainerError(Exception):
    """A failure that a retry may get past. Shown as its message, with no traceback."""

    exit_status = EXIT_FAILED

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}\n{remedy}" if remedy else problem)


class MemoryShortError(TrainerError):
    """Raised before memory runs out, and only where the work can still be saved."""


class TooLargeError(TrainerError):
    """A step did not fit on the GPU. A retry needs a memory plan of at most `ceiling` bytes."""

    def __init__(self, problem: str, ceiling: int) -> None:
        super().__init__(problem)
        self.ceiling = ceiling


class CompileError(TrainerError):
    """The compiler has failed. The run can continue without it."""


class LostPeerError(TrainerError):
    """Another rank has ended or cannot be reached."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, "Saved work is intact. Run the same command again, on each node.")


class ChangedFileError(TrainerError):
    """An input no longer holds what was hashed. Nothing has been computed from the change."""

    def __init__(self, path: object) -> None:
        super().__init__(
            f"{path} changed while it was in use.",
            "Saved work is intact. Put the file back, unless it is the cache's, and run the same "
            "command again.",
        )


class LastingError(TrainerError):
    """A failure that would happen again after a restart."""


class LiveRunError(LastingError):
    """Another run holds the lock of a folder, or the lease of a URL."""

    def __init__(self, place: object) -> None:
        super().__init__(
            f"Another run is live in {place}.", "Wait for it, stop it, or choose another --out."
        )


class LostLockError(LastingError):
    """What is now at the path of a live run's folder is not that folder."""

    def __init__(self, folder: object) -> None:
        super().__init__(
            f"This run has lost its lock: {folder} or its lock file was deleted, moved or "
            "replaced. It writes nothing more there.",
            "To resume from the last checkpoint, give the same command with --out where the "
            "folder is now.",
        )


class LostLeaseError(LastingError):
    """A run in an object store is no longer the one that may write there."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"This run has lost its lease: another has taken over {url}, or its lease was "
            "deleted. It writes nothing more there.",
            "`trainer status` shows the run that is there now, and the same command continues it.",
        )


class NotStoredError(LastingError):
    """A run in an object store has ended with work that is only in its working folder."""

    def __init__(self, url: str, cause: str, folder: object) -> None:
        super().__init__(
            f"The run's latest work is not in {url}. {cause}",
            f"It is in {folder}, which is an ordinary run folder. The same command on this "
            "machine stores it; leave out any --overwrite.",
        )


class MismatchError(LastingError):
    """A result is not the expected one, as when a replay differs from its run."""


class InputError(TrainerError):
    """Bad settings or input: a retry would fail in the same way."""

    exit_status = EXIT_BAD_INPUT


class StoreError(TrainerError):
    """An object store has failed, or does not answer."""


class StoreRefusedError(StoreError, InputError):
    """An object store has refused the keys, or has no such bucket."""


class ChangedDataError(InputError):
    """A continual run's data has changed other than by appending."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            problem,
            "A run can resume only if its data is unchanged or was appended to. Put it back, or "
            "train the model on this data with --extend RUN --reset-step and another --out.",
        )


class OtherDataError(InputError):
    """What is now at the path of a run's data does not hold what the run held out."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"What the run held out is not found in {name}. It is other data, or has changed, or "
            "these settings read it otherwise or drop those records.",
            "`trainer eval RUN --data PATH` reads the run's data at another place, and with "
            "--split all scores any data whole.",
        )


class MetricError(InputError):
    """The user's metric has failed during training, whose work can still be saved."""


class BadRecordError(InputError):
    """One record is broken. Its reader adds the location, or skips it if asked to."""


class Stopped(BaseException):
    """Unwinds work on a stop request. Not an Exception, so that no library swallows it."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or nothing when none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {nearest[0]}? " if nearest else ""


def choices(name: str, known: Collection[str]) -> str:
    """A remedy that lists the known names, after suggesting the nearest."""
    return f"{suggest(name, known)}Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """The part of a library's error that is worth showing to a user."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
