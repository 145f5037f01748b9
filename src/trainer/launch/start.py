"""From a pipeline's settings to its run, in this process or in several."""

import dataclasses
from functools import partial
from pathlib import Path

from trainer.distributed.group import ProcessGroup
from trainer.errors import InputError
from trainer.host.libraries import share_cores_if_short
from trainer.host.portable import pin_this_process
from trainer.host.signals import StopRequest
from trainer.launch.attempt import Attempt
from trainer.launch.folders import out_folder
from trainer.launch.found import FoundRun
from trainer.launch.inputs import Expected
from trainer.launch.restarts import with_restarts
from trainer.launch.stored_run import need_of
from trainer.launch.torchrun import count_processes, run_under_torchrun
from trainer.pipelines.pipeline import Pipeline
from trainer.progress import Display
from trainer.runs.folder import RunFolder
from trainer.runs.stored.download import Need
from trainer.runs.stored.reading import fetch_run, records_of
from trainer.settings.layers import Resolved
from trainer.settings.sources import paths_of
from trainer.settings.stream import SegmentSettings
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url, key_below
from trainer.storage import volumes


def launch(
    pipeline: Pipeline,
    resolved: Resolved[TrainSettings],
    stop: StopRequest,
    display: Display,
    expected: Expected | None = None,
) -> None:
    """Train the run that the settings describe. `expected` makes it a replay."""
    # With several nodes, locking waits until they have joined: if it fails, all must be told.
    found = find_run(resolved.settings, lock=resolved.settings.nodes == 1)
    folder = found.folder
    try:
        resolved, group, is_pinned_in_time = choose_processes(resolved, found)
        attempt = partial(
            Attempt(pipeline, folder, group, stop, display, expected).run_on_rank_zero
        )
        trains_here = group.size == 1 and is_pinned_in_time
        if not trains_here:
            folder.lock.release()  # for rank 0, which is another process
            attempt = partial(run_under_torchrun, group.local_size, stop, expected)
        _limit_segments(resolved.settings, stop)
        with folder.lock.watching():
            with_restarts(attempt, resolved, found, stop, display, lock=trains_here)
    finally:
        folder.lock.release()


def run_as_rank(
    pipeline: Pipeline,
    group: ProcessGroup,
    stop: StopRequest,
    display: Display,
    resolved: Resolved[TrainSettings],
    ceiling: int | None,
    expected: Expected | None = None,
) -> None:
    """Do one rank's part of a run that torchrun has started.

    `ceiling` is the most memory that the plan may need, after an earlier plan was too large.
    """
    if len(set(group.all_gather(group.local_size)[0])) > 1:
        raise InputError("The nodes differ in their number of processes.", "Give each the same.")
    if not group.is_rank_zero:
        folder = RunFolder(out_folder(resolved.settings))
        Attempt(pipeline, folder, group, stop, display, expected).run_on_other_rank(resolved)
        return
    found = find_run(resolved.settings, lock=True)
    _limit_segments(resolved.settings, stop)
    attempt = Attempt(pipeline, found.folder, group, stop, display, expected)
    attempt.run_on_rank_zero(resolved, found, ceiling)
    found.folder.lock.release()


def find_run(settings: TrainSettings, *, lock: bool) -> FoundRun:
    """Check --out, and read the run in it. A node that never writes there only reads."""
    for path in paths_of(settings.data):
        if key_below(path, settings.out) == "":
            raise _same_folder()
    if is_url(settings.out):
        return look_at_run(settings)
    folder = RunFolder(Path(settings.out))
    if lock or settings.node_rank == 0:
        volumes.require_writable(folder.path)
        folder.refuse_escaping_links(trains=False)
        if any(Path(path).resolve() == folder.path.resolve() for path in paths_of(settings.data)):
            raise _same_folder()
    return FoundRun.read(folder, lock=lock)


def look_at_run(settings: TrainSettings) -> FoundRun:
    """Read the run in --out with no lock. One in a store is read again under its lease."""
    if not is_url(settings.out):
        return FoundRun.read(RunFolder(Path(settings.out)), lock=False)
    if settings.dry_run:
        copy = fetch_run(settings.out, *need_of(settings))
    else:
        copy = records_of(settings.out, Need.MANIFEST)
    found = FoundRun.read(RunFolder(copy), lock=False)
    return dataclasses.replace(found, folder=RunFolder(out_folder(settings)))


def _same_folder() -> InputError:
    return InputError("--data and --out are the same folder.", "Choose another --out.")


def choose_processes(
    resolved: Resolved[TrainSettings], found: FoundRun
) -> tuple[Resolved[TrainSettings], ProcessGroup, bool]:
    """Settle what must be known before torch loads: --portable, the processes and their threads.

    The last result is False if --portable needs a new process.
    """
    settings = resolved.settings
    resolved, is_pinned_in_time = pin_cpu(resolved, found)
    before = found.settings_before(settings)
    processes = count_processes(resolved, before)
    if processes > 1 or settings.nodes > 1:  # their workers inherit what this sets
        threads = before.get("threads") if before.get("processes") == processes else None
        share_cores_if_short(settings.threads or threads, processes)
    return resolved, ProcessGroup(processes, settings.nodes), is_pinned_in_time


def pin_cpu(
    resolved: Resolved[TrainSettings], found: FoundRun
) -> tuple[Resolved[TrainSettings], bool]:
    """Settle --portable: as asked, else as the run had it, and pin the CPU's kernels to match.

    The second result is False if that needs a new process.
    """
    before = found.settings_before(resolved.settings)
    if before and not resolved.is_given("portable"):
        resolved = resolved.changed("run", portable=before.get("portable") is True)
    return resolved, pin_this_process(resolved.settings.portable)


def _limit_segments(settings: TrainSettings, stop: StopRequest) -> None:
    stop.segments_left = settings.max_segments if isinstance(settings, SegmentSettings) else None
