"""What a run will take: the plan that --dry-run shows."""

import logging
import math
import os
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from trainer.distributed.group import ProcessGroup, is_under_torchrun
from trainer.engine.pace import count_evaluations_and_saves
from trainer.engine.task import Task
from trainer.errors import first_line
from trainer.host.limits import seconds_waited_for_cores
from trainer.objectives.router import RouterLossError
from trainer.planning import disk
from trainer.planning.arithmetic import Choice
from trainer.planning.probe import Probe, Timings
from trainer.runs.folder import RunFolder
from trainer.runs.start import Start
from trainer.runs.stored.reading import is_held
from trainer.settings.urls import is_url
from trainer.storage import files, volumes
from trainer.storage.objects.probes import upload_seconds
from trainer.units import format_bytes, format_duration

_PROBE_BYTES = 16 << 20
_BUSY_SHARE = 0.1
_EXPORT_BYTES_A_PARAMETER = 6  # read in float32, and written in half of that
_COST_OF_ANSWERING = 2  # an estimate, in forward passes over the questions and their references
_SECONDS_A_FOLDER = 0.05  # for the small files of a checkpoint or of best/

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    parameters: int
    trained_parameters: int
    tokens: int
    steps: int
    steps_done: int
    passes: float  # epochs, under the name of its JSON key
    peak_memory_bytes: int  # of each process; on a GPU, of the card's memory
    allowed_memory_bytes: int
    disk_bytes: int  # the most that --out holds at any time
    free_disk_bytes: int | None
    seconds: float | None  # from launch to exit, for the steps that are left
    cores_were_busy: bool  # during the probe
    save_seconds: float  # from a stop until the checkpoint is in --out


def forecast(
    task: Task,
    choice: Choice,
    group: ProcessGroup,
    folder: RunFolder,
    start: Start,
    launched: float,
    seconds: float | None = None,
) -> Forecast:
    """Estimate the run's memory, disk space and time.

    `launched` is when a real run would have had to start, to get as far as this by now. `seconds`
    is the run's time, if that has been measured already.
    """
    done = task.steps if start.is_finished else start.step
    is_probed = seconds is None
    started, waited = time.monotonic(), seconds_waited_for_cores()
    try:
        if start.is_finished:
            seconds = 0.0
        elif is_held(folder):  # a probe would take its cores and its memory
            log.warning(
                "A run is live in %s: this one would exit 1, and is not timed.", folder.path
            )
        elif is_probed and not (is_under_torchrun() and os.environ["RANK"] != "0"):
            seconds = _seconds(task, choice, group, done, launched)
    except RouterLossError:
        raise
    except Exception as error:  # a model's code may fail in any way on a stand-in
        log.warning("The time is unknown, as the probe failed: %s", first_line(error))
    thread_seconds = (time.monotonic() - started) * choice.arithmetic.threads
    were_busy = seconds_waited_for_cores() - waited > _BUSY_SHARE * thread_seconds
    return Forecast(
        task.footprint.parameters,
        task.footprint.trained_parameters,
        task.tokens,
        task.steps,
        done,
        round(task.epochs, 4),
        choice.peak_bytes,
        choice.allowed_bytes,
        disk.bytes_at_most(task, 0 if start.manifest else start.step),
        volumes.free_bytes(folder.path),
        seconds and round(seconds, 1),
        is_probed and bool(seconds) and were_busy,
        round(_save_seconds(task, choice, group, warns=not start.is_finished), 2),
    )


def _seconds(task: Task, choice: Choice, group: ProcessGroup, done: int, launched: float) -> float:
    probe = Probe(task, choice.arithmetic, group)
    starting = time.monotonic() - launched
    return starting + Duration(task, probe.timings(), group.size, done).up_to(task.steps)


def _save_seconds(task: Task, choice: Choice, group: ProcessGroup, *, warns: bool) -> float:
    """Estimate a save from a small one, and warn if the grace period would not cover it."""
    settings, size = task.settings, disk.checkpoint_bytes(task)
    nodes = group.size // group.local_size
    is_sharded = choice.arithmetic.parallel == "fsdp" and group.size > 1
    # The processes of one node share its disk and its link.
    of_node = size / nodes if is_sharded and is_url(settings.out) else size
    seconds = _SECONDS_A_FOLDER + of_node * _seconds_a_byte()
    if is_url(settings.out):
        seconds += upload_seconds(settings.out, int(of_node))
    if warns and seconds > settings.grace_period:
        log.warning(
            "A checkpoint of %s takes about %s to save, and --grace-period is %s. A kill by then "
            "loses the steps since the last one. Allow more, as by `docker stop --timeout`, or "
            "save often with --save-every.",
            *(format_bytes(size), format_duration(seconds), format_duration(settings.grace_period)),
        )
    return seconds


def _seconds_a_byte() -> float:
    """The seconds to write and hash a byte, in a temporary file since --out stays untouched."""
    content = os.urandom(_PROBE_BYTES)
    with tempfile.NamedTemporaryFile() as file:
        started = time.perf_counter()
        file.write(content)
        file.flush()
        files.sync(Path(file.name))
        files.sha256_file(Path(file.name))
        return (time.perf_counter() - started) / _PROBE_BYTES


@dataclass(frozen=True)
class Duration:
    """Estimates the time of a run's steps, evaluations, saves and export."""

    task: Task
    timings: Timings
    processes: int
    steps_done: int
    seconds_a_byte: float = field(default_factory=_seconds_a_byte)

    def up_to(self, last_step: int) -> float:
        """The seconds that are left, if the run were to end at that step."""
        task, timings, steps = self.task, self.timings, last_step - self.steps_done
        evaluations, saves = count_evaluations_and_saves(self.steps_done + 1, task, last_step)
        moved = disk.bytes_moved(task, evaluations, saves)
        if task.settings.export != "none":
            moved += _EXPORT_BYTES_A_PARAMETER * task.footprint.trained_parameters
        writing = moved * self.seconds_a_byte + (evaluations + saves) * _SECONDS_A_FOLDER
        if self.steps_done == 0 and task.weights.is_pretrained:
            evaluations += 1  # before step 1
        evaluated = task.evaluation_tokens + _COST_OF_ANSWERING * task.scored_tokens
        computing = task.tokens * steps / task.steps * timings.trained_token
        computing += evaluations * evaluated * timings.evaluated_token
        # Unlike an evaluation, these are in the precision of training.
        predicted = min(timings.evaluated_token, timings.trained_token / 2)
        predicted = 0.0 if timings.includes_sampling else predicted
        computing += task.predicted_tokens(self.steps_done, last_step) * predicted
        sampling = timings.sample_answers * (2 if self.steps_done == 0 else 1)  # first and last
        seconds = computing / self.processes + steps * timings.update + writing + sampling
        saves_by_time = seconds // (task.settings.save_every or math.inf)
        return seconds + saves_by_time * disk.checkpoint_bytes(task) * self.seconds_a_byte
