"""Reading and checking a run's inputs: its data, its model and its checkpoint."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.distributed.group import ProcessGroup
from trainer.engine.task import Context, Task
from trainer.errors import ChangedDataError, MismatchError, first_line
from trainer.host.libraries import share_cores_if_short
from trainer.launch import extension
from trainer.launch.found import FoundRun
from trainer.launch.recorded import with_recorded_settings
from trainer.launch.resume import ResumeRules, changed_inputs
from trainer.launch.setting_warnings import warn_of_unused
from trainer.launch.side_inputs import make_task
from trainer.models.source import ModelSource
from trainer.pipelines.pipeline import Pipeline
from trainer.progress import Display
from trainer.runs.start import Start
from trainer.settings.data_defaults import left_to_the_data
from trainer.settings.layers import Resolved
from trainer.settings.records import trusts_remote_code
from trainer.settings.training import TrainSettings
from trainer.storage import volumes

if TYPE_CHECKING:
    from trainer.launch.final_export import FinalExport
    from trainer.planning.arithmetic import Choice
    from trainer.planning.time_budget import Fitted


@dataclass(frozen=True)
class Expected:
    """The inputs that a replay must find, and where it stops if that is before the end."""

    inputs: Mapping[str, Any]
    last_step: int | None


@dataclass(frozen=True)
class OpenRun:
    """A run whose inputs have been read and checked. Nothing has been written to --out."""

    given: Resolved[TrainSettings]
    resolved: Resolved[TrainSettings]  # with what the run being resumed has recorded
    found: FoundRun
    rules: ResumeRules
    group: ProcessGroup
    context: Context
    task: Task
    start: Start
    export: "FinalExport | None"
    needs_timing: bool  # for a time budget; until then the steps and the size are provisional
    fitted: "Fitted | None" = None

    def choose_arithmetic(self, ceiling: int | None) -> "Choice":
        """Choose the arithmetic. After a plan ran out of memory, `ceiling` limits the next."""
        from trainer.planning.arithmetic import choose_arithmetic

        device, before = self.context.device, self.context.settings_before
        return choose_arithmetic(self.resolved, self.task, device, before, self.group, ceiling)


@contextmanager
def open_run(
    pipeline: Pipeline,
    given: Resolved[TrainSettings],
    found: FoundRun,
    group: ProcessGroup,
    display: Display,
    expected: Expected | None = None,
) -> Iterator[OpenRun]:
    """Read the inputs, and refuse a command that conflicts with the run in --out."""
    rules = ResumeRules(found, pipeline.name, given.settings)
    resolved, needs_timing = with_recorded_settings(given, rules)
    rules.check_settings(resolved.settings, left_to_the_data(resolved))
    if expected is None:  # a replay gives every setting
        warn_of_unused(resolved, group)
    before, settings, parent = rules.settings_before, resolved.settings, rules.parent
    if settings.extend and rules.run_before:  # its arithmetic is kept in a new --out too
        before = rules.run_before.settings
    if group.size == 1:
        share_cores_if_short(settings.threads or before.get("threads"))
    with volumes.cache_folder(None if settings.dry_run else found.folder.path) as cache:
        from trainer.planning.arithmetic import choose_device

        device, trusted = choose_device(resolved, before), trusts_remote_code(settings)
        saved = ModelSource(parent.path, parent.manifest, None, trusted) if parent else None
        if parent and saved:
            saved.hashed.update({file.path: file for file in parent.files})
        context = Context(device, cache, saved, before, rules.inputs_before, display)
        if expected:
            context = dataclasses.replace(context, inputs_before=expected.inputs, is_replay=True)
            task = _replayed_task(pipeline, resolved, context)
        else:
            task = make_task(pipeline, resolved, context)
        start, export = find_start(rules, task, resolved), None
        if settings.export != "none":
            from trainer.launch.final_export import plan_export

            export = plan_export(task, start)
        yield OpenRun(
            given, resolved, found, rules, group, context, task, start, export, needs_timing
        )


def find_start(rules: ResumeRules, task: Task, resolved: Resolved[TrainSettings]) -> Start:
    """Where the run starts, now that the task knows its inputs and its steps.

    Under --extend this also settles the task's schedule, which follows from where it starts.
    """
    fixed = {name: value for name, value in task.inputs.items() if name not in task.grown_inputs}
    run = rules.source.manifest if rules.source else rules.run_before
    if not (run and task.settings.extend):
        return rules.decide(task.settings, fixed, task.steps)
    extension.keep_schedule(task, resolved, run)
    start = rules.decide(task.settings, fixed, task.steps)
    if not extension.needs_new_schedule(task, start):
        return start
    extension.begin_schedule(task, resolved, start.step)
    return rules.decide(task.settings, fixed, task.steps)


def _replayed_task(pipeline: Pipeline, resolved: Resolved[TrainSettings], context: Context) -> Task:
    """The task of a replay, which must find the inputs that the run recorded."""
    try:
        task = make_task(pipeline, resolved, context)
    except ChangedDataError as error:
        raise MismatchError(f"data: {first_line(error)}") from None
    if changes := changed_inputs(context.inputs_before, task.inputs):
        raise MismatchError("\n".join(changes))
    return task
