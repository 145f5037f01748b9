"""The launch decision: where a run starts and how it is computed. Rank 0 makes it for all."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.distributed.group import ProcessGroup
from trainer.engine.pace import count_evaluations_and_saves
from trainer.engine.task import Context, Task
from trainer.errors import InputError, TooLargeError
from trainer.launch.inputs import OpenRun
from trainer.launch.setting_warnings import warn_of_lost_settings
from trainer.objectives.fast_paths import FastPaths
from trainer.planning.disk import require_room
from trainer.progress import Display
from trainer.runs.folder import RunFolder
from trainer.runs.start import Start
from trainer.settings.image import image_name
from trainer.settings.layers import Resolved
from trainer.settings.training import TrainSettings
from trainer.settings.urls import is_url
from trainer.storage import volumes
from trainer.storage.objects.places import as_urls
from trainer.units import counted

if TYPE_CHECKING:
    from trainer.planning.arithmetic import Choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    """What rank 0 has found and decided. The other ranks never look into --out."""

    given_recipe: Mapping[str, Any]
    resolved: Resolved[TrainSettings]  # what the task was made from
    context: Context
    settings: TrainSettings  # as the run records them, with the arithmetic filled in
    inputs: Mapping[str, Any]
    fast_paths: FastPaths | None
    choice: "Choice"
    start: Start
    seconds_to_time: float | None = None  # for a budget: time steps, and await another decision

    parent_url: str | None = None  # of the context's parent, if that came from a store

    @classmethod
    def of(cls, run: OpenRun, choice: "Choice") -> "Decision":
        resolved, task, parent = run.resolved, run.task, run.context.parent
        uncached = parent and dataclasses.replace(parent)  # its cached values may not pickle
        return cls(
            resolved.settings.recipe(run.given.settings.as_dict()),
            resolved,
            dataclasses.replace(run.context, parent=uncached, display=Display()),
            final_settings(task, choice, run.group),
            task.inputs,
            task.weights.fast_paths,
            choice,
            run.start,
            parent_url=url if parent and is_url(url := as_urls(str(parent.path))) else None,
        )


def decide(run: OpenRun, ceiling: int | None) -> Decision:
    """Make the last checks, choose the arithmetic, and refuse a run that cannot fit."""
    task, folder = run.task, run.found.folder
    _check_start(run.start, task, folder)
    warn_of_lost_settings(run.resolved, task.settings, run.start)
    folder.refuse_escaping_links()
    task.settings.warn_if_ranks_idle(run.group.size)
    choice = run.fitted.choice if run.fitted else run.choose_arithmetic(ceiling)
    if not run.start.is_finished:
        require_room(task, folder, run.start.step)
    return Decision.of(run, choice)


def final_settings(task: Task, choice: "Choice", group: ProcessGroup) -> TrainSettings:
    """The settings as the run records them, with its arithmetic and its processes filled in."""
    return dataclasses.replace(
        choice.arithmetic.applied_to(task.settings),
        processes=group.local_size,
        nodes=group.size // group.local_size,
    )


@contextmanager
def asking_for_a_smaller_plan(choice: "Choice") -> Iterator[None]:
    """Turn a GPU's out-of-memory error into a request for a smaller plan, if there is one."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError:
        if choice.ceiling is None:
            raise
        raise TooLargeError(
            "A step did not fit in the GPU's memory.\nLower --micro-batch-tokens, or pass "
            "--gradient-checkpointing.",
            choice.ceiling,
        ) from None


def _check_start(start: Start, task: Task, folder: RunFolder) -> None:
    """Refuse a checkpoint beyond the last step, and warn of what the user may not expect."""
    if start.step > task.steps:
        raise InputError(
            f"The checkpoint is at step {start.step:,}, past the last step, {task.steps:,}.",
            "Raise --max-steps, which includes the steps already taken, or pass --reset-step.",
        )
    scheduled_from = 0 if task.steps_per_segment else task.settings.schedule_start
    if scheduled_from > start.step:
        raise InputError(
            f"--schedule-start {scheduled_from:,} is after the step that this starts from, "
            f"{start.step:,}.",
            "Leave it out: --extend sets it.",
        )
    if start.changes:
        log.warning("Resuming with changed settings:\n  %s", "\n  ".join(start.changes))
    if start.origin and start.step == task.steps:
        how = "raise --max-steps" if start.step == task.settings.max_steps else "add --reset-step"
        log.warning("The checkpoint is at the last step: %s to train it further.", how)
    if (task.settings.warmup_steps or 0) > task.steps - scheduled_from > 0:
        log.warning("The run ends during its warmup, and never reaches --learning-rate.")
    if (start.origin or not start.manifest) and (warning := task.length_warning(start.step)):
        log.warning("%s", warning)
    if task.patience:
        _check_patience(task, task.patience)
    if task.tokenizer and not task.tokenizer.can_encode(task.settings.sample_prompt):
        log.warning("There will be no sample: the tokenizer lacks a part of --sample-prompt.")
    if image_name() and not is_url(task.settings.out) and not volumes.is_mounted(folder.path):
        log.warning(
            '%s is not a volume and goes with the container. To keep it: -v "$PWD/out:/output"',
            folder.path,
        )


def _check_patience(task: Task, patience: int) -> None:
    if not task.inputs.get("val_data"):
        raise InputError(
            "--patience needs validation data.", "Give --val-data, or a --val-fraction above 0."
        )
    if (evaluations := count_evaluations_and_saves(1, task)[0]) <= patience + 1:
        log.warning(
            "--patience %d cannot end a run of %s early. Lower it, or --eval-interval.",
            *(patience, counted(evaluations, "evaluation")),
        )
