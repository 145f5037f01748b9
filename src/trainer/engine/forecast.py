"""What a run will take: the plan that --dry-run shows."""

import logging
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from trainer.engine import disk
from trainer.engine.arithmetic import Choice
from trainer.engine.pace import pauses_from
from trainer.engine.probe import Probe
from trainer.engine.task import Task
from trainer.host import files, volumes
from trainer.host.limits import seconds_waited_for_cores
from trainer.host.team import Team, is_started_as_member
from trainer.runs.folder import RunFolder
from trainer.runs.restart import Start
from trainer.settings.errors import first_line

_PROBE_BYTES = 16 << 20
_BUSY_SHARE = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    parameters: int
    trained_parameters: int
    tokens: int
    steps: int
    steps_done: int
    passes: float  # over the data
    peak_memory_bytes: int  # of each process; on a GPU, of the card's memory
    allowed_memory_bytes: int
    disk_bytes: int  # the most that --out holds at any time
    free_disk_bytes: int | None
    seconds: float | None  # from launch to exit, for the steps that are left
    cores_were_busy: bool  # during the probe


def forecast(
    task: Task, choice: Choice, team: Team, folder: RunFolder, start: Start, launched: float
) -> Forecast:
    """`launched` is when a real run would have been, to get as far as this by now."""
    done = task.steps if start.is_finished else start.step
    seconds: float | None = None
    started, waited = time.monotonic(), seconds_waited_for_cores()
    try:
        if start.is_finished:
            seconds = 0.0
        elif folder.lock.is_live():  # a probe would take its cores and its memory
            log.warning(
                "A run is live in %s: this one would exit 1, and is not timed.", folder.path
            )
        elif not (is_started_as_member() and os.environ["RANK"] != "0"):
            seconds = _seconds(task, choice, team, done, launched)
    except Exception as error:  # a model's code may fail in any way on a stand-in
        log.warning("The time is unknown, as the probe failed: %s", first_line(error))
    thread_seconds = (time.monotonic() - started) * choice.arithmetic.threads
    return Forecast(
        task.footprint.parameters,
        task.footprint.trained_parameters,
        task.tokens,
        task.steps,
        done,
        round(task.passes, 4),
        choice.peak_bytes,
        choice.allowed_bytes,
        disk.bytes_at_most(task, 0 if start.manifest else start.step),
        volumes.free_bytes(folder.path),
        seconds and round(seconds, 1),
        bool(seconds) and seconds_waited_for_cores() - waited > _BUSY_SHARE * thread_seconds,
    )


def _seconds(task: Task, choice: Choice, team: Team, done: int, launched: float) -> float:
    probe = Probe(task, choice.arithmetic, team)
    starting = time.monotonic() - launched
    timings, steps = probe.timings(), task.steps - done
    evaluations, saves = pauses_from(done + 1, task)
    moved = disk.bytes_moved(task, evaluations, saves)
    evaluations += done == 0 and bool(task.steps_per_epoch)
    computing = task.tokens * steps / task.steps * timings.trained_token
    computing += evaluations * task.evaluation_tokens * timings.evaluated_token
    return starting + computing / team.size + steps * timings.update + moved * _seconds_a_byte()


def _seconds_a_byte() -> float:
    """To write and hash one. --out must stay untouched, so a temporary file stands in for it."""
    content = os.urandom(_PROBE_BYTES)
    with tempfile.NamedTemporaryFile() as file:
        started = time.perf_counter()
        file.write(content)
        file.flush()
        files.sync(Path(file.name))
        files.sha256_file(Path(file.name))
        return (time.perf_counter() - started) / _PROBE_BYTES
